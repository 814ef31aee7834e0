//! Redis URLs. Errors never quote one, since it may hold a password.

use redis::io::tcp::TcpSettings;
use redis::{ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};
use url::Url;

use super::tls::{TlsConnector, UrlOptions, is_true};
use crate::{Error, Result};

const DEFAULT_SENTINEL_PORT: u16 = 26_379;

pub(super) struct Sentinels {
    pub(super) servers: Vec<ConnectionInfo>,
    pub(super) service_name: String,
}

/// A parsed Redis URL.
pub(super) struct RedisUrl {
    /// Behind sentinels, only its credentials and settings apply.
    pub(super) server: ConnectionInfo,
    pub(super) sentinels: Option<Sentinels>,
    pub(super) tls: Option<TlsConnector>,
}

fn to_url_error(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the Redis URL is not valid: {cause}"))
}

pub(super) fn get_tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

impl RedisUrl {
    pub(super) fn parse_url(text: &str) -> Result<Self> {
        let (text, sentinel_part) = match text.split_once("+sentinel://") {
            None => (text.to_owned(), None),
            Some((scheme, rest)) => {
                let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
                let (login, hosts) =
                    authority.split_at(authority.rfind('@').map_or(0, |index| index + 1));
                let (service_name, rest) =
                    path.split_at(path.find(['/', '?']).unwrap_or(path.len()));
                if service_name.is_empty() {
                    return Err(to_url_error(
                        "it must look like redis+sentinel://host:port,host:port/name",
                    ));
                }
                (format!("{scheme}://{login}primary{rest}"), Some((hosts, service_name)))
            }
        };
        let mut url = Url::parse(&text).map_err(to_url_error)?;
        // As in redis-py, the first value that is not empty counts.
        let mut options = UrlOptions::new();
        for (name, value) in url.query_pairs().into_owned().filter(|(_, value)| !value.is_empty()) {
            options.entry(name).or_insert(value);
        }
        let uses_tls = matches!(url.scheme(), "rediss" | "valkeys");
        if uses_tls {
            let _ = url.set_scheme("redis");
        } else if options.iter().any(|(name, value)| match &**name {
            "ssl" => is_true(value),
            name => name.starts_with("ssl_ca_") || name == "ssl_certfile",
        }) {
            return Err(to_url_error("it has TLS options, so it must start with rediss://"));
        }

        let server = url.into_connection_info().map_err(to_url_error)?;
        // Redis 7.0 would count `CLIENT SETINFO` as an error.
        let mut settings = server.redis_settings().clone().set_skip_set_lib_name();
        if let Some(db) = options.get("db") {
            settings =
                settings.set_db(db.parse().map_err(|_| to_url_error("db must be an integer"))?);
        }
        if let Some(username) = options.get("username") {
            settings = settings.set_username(username);
        }
        if let Some(password) = options.get("password") {
            settings = settings.set_password(password);
        }

        let parse_sentinel = |host: &str| {
            let mut url = Url::parse(&format!("redis://{host}")).map_err(to_url_error)?;
            let _ = url.set_port(url.port().or(Some(DEFAULT_SENTINEL_PORT)));
            let mut settings = RedisConnectionInfo::default().set_skip_set_lib_name();
            if let Some(password) = options.get("sentinel_password") {
                settings = settings.set_password(password);
            }
            Ok(url.into_connection_info().map_err(to_url_error)?.set_redis_settings(settings))
        };
        let parse_sentinels = |(hosts, service_name): (&str, &str)| {
            let servers = hosts.split(',').map(parse_sentinel).collect::<Result<_>>()?;
            Ok::<_, Error>(Sentinels { servers, service_name: service_name.into() })
        };
        Ok(Self {
            server: server.set_redis_settings(settings).set_tcp_settings(get_tcp_settings()),
            sentinels: sentinel_part.map(parse_sentinels).transpose()?,
            tls: uses_tls.then(|| TlsConnector::new(&options)).transpose().map_err(to_url_error)?,
        })
    }
}
