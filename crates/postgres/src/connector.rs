//! Opening a connection to the first host of the URL that is a usable primary.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use socket2::TcpKeepalive;
use tokio::time::timeout;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::error::SqlState;

use crate::cancel::Canceller;
use crate::connection::{Connection, QueryFailure};
use crate::error::{Error, Result, format_error_chain};
use crate::socket::{SocketAddress, TcpOptions, open_socket};
use crate::tls::{TlsHandshake, TlsSettings};
use crate::url::{Parameters, to_url_error};

/// Without `connect_timeout`, the hosts share this time, but each gets at least the minimum.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(6);
const MIN_DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Stands for `connect_timeout=0`, which is no limit.
const UNLIMITED_CONNECT_TIMEOUT: Duration = Duration::from_hours(1);

#[derive(Debug)]
pub(crate) enum ConnectError {
    /// The server is at `max_connections`.
    TooManyConnections(String),
    /// Another host may still accept the connection.
    Unreachable(String),
    /// The server is a standby or read-only. Another host may be the primary.
    NotPrimary(String),
    /// The credentials or the database are wrong.
    Rejected(String),
}

impl From<ConnectError> for Error {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::TooManyConnections(cause) | ConnectError::Unreachable(cause) => {
                Self::Unavailable(cause)
            }
            ConnectError::NotPrimary(cause) | ConnectError::Rejected(cause) => {
                Self::ConnectionRefused(cause)
            }
        }
    }
}

impl From<QueryFailure> for ConnectError {
    fn from(failure: QueryFailure) -> Self {
        Self::Unreachable(failure.to_string())
    }
}

#[derive(Clone)]
struct Host {
    /// A host name, which the certificate must match, or a socket directory.
    name: String,
    /// What to resolve: `hostaddr`, or else `name`.
    address: String,
    port: u16,
}

pub(crate) struct Connector {
    parameters: Parameters,
    hosts: Vec<Host>,
    startup: tokio_postgres::Config,
    tls: Arc<TlsSettings>,
    tcp: Arc<TcpOptions>,
    connect_timeout: Duration,
    statement_timeout: Duration,
    shuffles_hosts: bool,
    requires_writable: bool,
}

impl Connector {
    pub(crate) fn new(url: &str, statement_timeout: Duration) -> Result<Self> {
        let parameters = Parameters::parse_url(url)?;
        if let Some(name) = ["require_auth", "requirepeer", "scram_client_key", "scram_server_key"]
            .into_iter()
            .find(|name| parameters.get_text(name).is_some())
        {
            return Err(to_url_error(format!("{name} is not supported")));
        }
        parameters.get_choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
        parameters
            .get_choice("replication", &["0", "false", "no", "off"].map(|name| (name, ())))?;
        // The driver speaks version 3.0 of the protocol, which every server accepts.
        parameters.get_choice("min_protocol_version", &[("3.0", ())])?;
        parameters
            .get_choice("max_protocol_version", &["3.0", "3.2", "latest"].map(|name| (name, ())))?;
        let hosts = parse_hosts(&parameters)?;
        let connect_timeout = match parameters.get_integer("connect_timeout")? {
            None => (DEFAULT_CONNECT_TIMEOUT / hosts.len() as u32).max(MIN_DEFAULT_CONNECT_TIMEOUT),
            Some(..=0) => UNLIMITED_CONNECT_TIMEOUT,
            Some(seconds) => Duration::from_secs(seconds as u64),
        };
        // Strict reads require the primary, so no value may ask for a standby.
        let session_attributes = [("any", false), ("primary", false), ("read-write", true)];
        Ok(Self {
            hosts,
            startup: build_startup_config(&parameters)?,
            tls: Arc::new(TlsSettings::new(&parameters)?),
            tcp: Arc::new(build_tcp_options(&parameters)?),
            connect_timeout,
            statement_timeout,
            shuffles_hosts: parameters
                .get_choice("load_balance_hosts", &[("disable", false), ("random", true)])?
                .unwrap_or(false),
            requires_writable: parameters
                .get_choice("target_session_attrs", &session_attributes)?
                .unwrap_or(false),
            parameters,
        })
    }

    /// The time that trying every host may take.
    pub(crate) fn get_total_timeout(&self) -> Duration {
        self.connect_timeout * self.hosts.len() as u32
    }

    pub(crate) async fn open_connection(&self) -> Result<Connection, ConnectError> {
        let mut hosts = self.hosts.clone();
        if self.shuffles_hosts {
            fastrand::shuffle(&mut hosts);
        }
        let mut last_error = ConnectError::Unreachable("the host has no address".into());
        for host in &hosts {
            let addresses = match resolve_host(host).await {
                Ok(addresses) => addresses,
                Err(cause) => {
                    last_error =
                        ConnectError::Unreachable(format!("cannot resolve the host: {cause}"));
                    continue;
                }
            };
            for address in addresses {
                match self.connect_to_address(host, address).await {
                    Ok(connection) => return Ok(connection),
                    Err(error @ ConnectError::Rejected(_)) => return Err(error),
                    Err(error) => last_error = error,
                }
            }
        }
        Err(last_error)
    }

    async fn connect_to_address(
        &self,
        host: &Host,
        address: SocketAddress,
    ) -> Result<Connection, ConnectError> {
        let timeout_error = |_| {
            ConnectError::Unreachable(format!(
                "no response within connect_timeout={:?}",
                self.connect_timeout
            ))
        };
        let mut connection =
            timeout(self.connect_timeout, self.authenticate_session(host, address))
                .await
                .map_err(timeout_error)??;
        self.check_server(&mut connection).await?;
        Ok(connection)
    }

    async fn authenticate_session(
        &self,
        host: &Host,
        address: SocketAddress,
    ) -> Result<Connection, ConnectError> {
        let is_local = matches!(address, SocketAddress::Unix(_));
        let mut startup = self.startup.clone();
        let (user, dbname) =
            (startup.get_user().unwrap_or_default(), startup.get_dbname().unwrap_or_default());
        let password_host = if is_local { "localhost" } else { &host.name };
        if let Some(password) =
            self.parameters.find_password([password_host, &host.port.to_string(), dbname, user])
        {
            startup.password(password);
        }
        let handshake = TlsHandshake { settings: self.tls.clone(), host: host.name.clone() };
        let modes = if is_local { &[SslMode::Disable] } else { self.tls.get_attempt_modes() };
        let mut first_error = None;
        for mode in modes {
            let (stream, monitor) = (open_socket(&address, &self.tcp).await)
                .map_err(|cause| ConnectError::Unreachable(format!("cannot connect: {cause}")))?;
            match startup.ssl_mode(*mode).connect_raw(stream, handshake.clone()).await {
                Ok((client, driver)) => {
                    let canceller = Canceller {
                        token: client.cancel_token(),
                        address,
                        tcp: self.tcp.clone(),
                        handshake,
                    };
                    return Ok(Connection::new(client, driver, monitor, canceller));
                }
                Err(error) => {
                    self.tls.reload_certificates();
                    first_error.get_or_insert(self.convert_startup_error(&error));
                }
            }
        }
        Err(first_error.expect("there is at least one mode"))
    }

    fn convert_startup_error(&self, error: &tokio_postgres::Error) -> ConnectError {
        let Some(refusal) = error.as_db_error() else {
            return ConnectError::Unreachable(format_error_chain(error));
        };
        let state = refusal.code().code();
        let message = match self.parameters.has_suspicious_name() {
            true => format!(
                "SQLSTATE {state}; the message is omitted, since user or dbname may hold a password"
            ),
            false => refusal.message().to_owned(),
        };
        match &state[..2] {
            "28" | "3D" | "42" => ConnectError::Rejected(message),
            _ if *refusal.code() == SqlState::TOO_MANY_CONNECTIONS => {
                ConnectError::TooManyConnections(message)
            }
            _ => ConnectError::Unreachable(message),
        }
    }

    async fn check_server(&self, connection: &mut Connection) -> Result<(), ConnectError> {
        const SQL: &str = "select pg_is_in_recovery(), current_setting('transaction_read_only') = 'on', \
            current_setting('server_encoding'), inet_client_addr(), inet_client_port(), inet_server_port(), \
            current_setting('client_min_messages') = 'error'";
        let row = connection.run_query(SQL, &[], self.statement_timeout).await?.swap_remove(0);
        let [client_port, server_port] =
            [4, 5].map(|index| row.get::<_, Option<i32>>(index).unwrap_or(0) as u16);
        let client_ip: Option<IpAddr> = row.get(3);
        let endpoints = client_ip.map(|ip| (SocketAddr::new(ip, client_port), server_port));
        connection.configure_session(endpoints, row.get(6), self.statement_timeout).await?;
        match (row.get(0), row.get(1), row.get(2)) {
            (true, _, _) => Err(ConnectError::NotPrimary(
                "the server is a standby, and strict reads require the primary".into(),
            )),
            (_, true, _) if self.requires_writable => Err(ConnectError::NotPrimary(
                "the session is read-only, but target_session_attrs=read-write".into(),
            )),
            (_, _, "UTF8") => Ok(()),
            (_, _, encoding) => Err(ConnectError::Rejected(format!(
                "the database has the encoding {encoding}, but the client requires UTF8"
            ))),
        }
    }
}

async fn resolve_host(host: &Host) -> std::io::Result<Vec<SocketAddress>> {
    if host.address.starts_with('/') {
        let path = Path::new(&host.address).join(format!(".s.PGSQL.{}", host.port));
        return Ok(vec![SocketAddress::Unix(path)]);
    }
    Ok(tokio::net::lookup_host((&*host.address, host.port))
        .await?
        .map(SocketAddress::Tcp)
        .collect())
}

fn parse_hosts(parameters: &Parameters) -> Result<Vec<Host>> {
    const SOCKET_DIRECTORY: &str = "/var/run/postgresql";
    let [names, addresses, ports] =
        ["host", "hostaddr", "port"].map(|name| parameters.get_list(name));
    let host_count = names.len().max(addresses.len()).max(1);
    let fits_host_count = |list: &[&str]| list.is_empty() || list.len() == host_count;
    if !(fits_host_count(&names)
        && fits_host_count(&addresses)
        && (ports.len() == 1 || fits_host_count(&ports)))
    {
        return Err(to_url_error("host, hostaddr and port must have the same number of values"));
    }
    let default_host = if Path::new(SOCKET_DIRECTORY).is_dir() { SOCKET_DIRECTORY } else { "/tmp" };
    let parse_host = |index: usize| {
        let [name, address, port] =
            [names.get(index), addresses.get(index), ports.get(index % ports.len().max(1))]
                .map(|value| value.copied().filter(|value| !value.is_empty()));
        let port = port.unwrap_or("5432").parse().map_err(|_| {
            to_url_error("port must be a number up to 65535; in a password, write `/` as %2F")
        })?;
        let (name, address) =
            (name.or(address).unwrap_or(default_host), address.or(name).unwrap_or(default_host));
        Ok(Host { name: name.into(), address: address.into(), port })
    };
    (0..host_count).map(parse_host).collect()
}

fn build_startup_config(parameters: &Parameters) -> Result<tokio_postgres::Config> {
    let user = match parameters.get_text("user") {
        Some(user) => user.to_owned(),
        None => whoami::username().map_err(|_| to_url_error("it names no user"))?,
    };
    let application_name = parameters
        .get_text("application_name")
        .or(parameters.get_text("fallback_application_name"));
    let bindings = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    let negotiations = [("postgres", SslNegotiation::Postgres), ("direct", SslNegotiation::Direct)];
    let mut config = tokio_postgres::Config::new();
    config
        .dbname(parameters.get_text("dbname").unwrap_or(&user))
        .user(&user)
        .application_name(application_name.unwrap_or("agemem"))
        .channel_binding(
            parameters.get_choice("channel_binding", &bindings)?.unwrap_or(ChannelBinding::Prefer),
        )
        .ssl_negotiation(
            parameters
                .get_choice("sslnegotiation", &negotiations)?
                .unwrap_or(SslNegotiation::Postgres),
        );
    if let Some(options) = parameters.get_text("options") {
        config.options(options);
    }
    Ok(config)
}

fn build_tcp_options(parameters: &Parameters) -> Result<TcpOptions> {
    let get_positive = |name| {
        Ok::<_, Error>(
            parameters.get_integer(name)?.filter(|value| *value > 0).map(i32::unsigned_abs),
        )
    };
    let mut keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(get_positive("keepalives_idle")?.unwrap_or(10).into()));
    if let Some(seconds) = get_positive("keepalives_interval")? {
        keepalive = keepalive.with_interval(Duration::from_secs(seconds.into()));
    }
    if let Some(count) = get_positive("keepalives_count")? {
        keepalive = keepalive.with_retries(count);
    }
    Ok(TcpOptions {
        keepalive: (parameters.get_integer("keepalives")? != Some(0)).then_some(keepalive),
        user_timeout: Some(Duration::from_millis(
            get_positive("tcp_user_timeout")?.unwrap_or(15_000).into(),
        )),
    })
}
