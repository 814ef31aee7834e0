//! Connection parameters from a URL, a service file and `PG*` variables, as libpq reads them.
//! Errors quote no value, since a malformed URL can put a password in any position.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use crate::environment::read_variable;
use crate::error::{Error, Result};

/// libpq's parameters, each with its environment variable.
const PARAMETERS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("fallback_application_name", ""),
    ("client_encoding", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("keepalives", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("keepalives_count", ""),
    ("tcp_user_timeout", ""),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslpassword", ""),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcompression", ""),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("gssencmode", "PGGSSENCMODE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION"),
    ("sslkeylogfile", ""),
    ("scram_client_key", ""),
    ("scram_server_key", ""),
    ("replication", ""),
];

/// Parameters that do not affect the connection.
const IGNORED_PARAMETERS: &[&str] = &[
    // libpq uses these only if the server asks for GSSAPI or OAuth, which then fails here.
    "krbsrvname",
    "gsslib",
    "gssdelegation",
    "oauth_issuer",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_scope",
    // Supabase, Prisma and asyncpg
    "pgbouncer",
    "supa",
    "workaround",
    "schema",
    "connection_limit",
    "pool_timeout",
    "statement_cache_size",
    "prepared_statement_cache_size",
    "async_fallback",
];

/// The resolved parameters, by their libpq names.
pub(crate) struct Parameters(HashMap<String, String>);

pub(crate) fn to_url_error(cause: impl std::fmt::Display) -> Error {
    Error::InvalidUrl(format!("the database URL is not valid: {cause}"))
}

impl Parameters {
    pub(crate) fn parse_url(url: &str) -> Result<Self> {
        if url.is_empty() {
            let message = "the database URL is missing: give one, or set DATABASE_URL";
            return Err(Error::InvalidUrl(message.into()));
        }
        // SQLAlchemy's schemes name a driver, as in `postgresql+asyncpg://`.
        let (_, rest) = (url.trim().split_once("://"))
            .filter(|(scheme, _)| scheme.starts_with("postgres"))
            .ok_or_else(|| to_url_error("it must start with postgres://"))?;
        let mut parameters = Self(HashMap::new());

        // A password may contain `?` and `@`.
        let authority_end = rest.find('/').unwrap_or(rest.len());
        let (login, rest) = match rest[..authority_end].rfind('@') {
            Some(index) => (&rest[..index], &rest[index + 1..]),
            None => ("", rest),
        };
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        // After an unescaped `/` or `&` in a password, a part of it is parsed as a parameter name.
        let mut may_be_password = rest.contains('@');
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (addresses, dbname) = rest.split_once('/').unwrap_or((rest, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = addresses.split(',').map(split_port).unzip();
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        let parts = [
            ("user", user),
            ("password", password),
            ("host", &hosts),
            ("port", &ports),
            ("dbname", dbname),
        ];
        for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
            parameters.set_parameter(name, decode_component(value)?)?;
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) =
                pair.split_once('=').ok_or_else(|| to_url_error("a parameter lacks `=`"))?;
            let name = decode_component(name)?;
            if may_be_password && !is_known_parameter(&name) {
                return Err(to_url_error(
                    "it has an unknown parameter; in a password, write `/` as %2F and `&` as %26",
                ));
            }
            may_be_password |= is_secret_parameter(&name);
            parameters.set_parameter(&name, decode_component(value)?)?;
        }

        parameters.add_service()?;
        for (name, variable) in PARAMETERS.iter().filter(|(_, variable)| !variable.is_empty()) {
            if let Some(value) = read_variable(variable) {
                parameters.0.entry((*name).into()).or_insert(value);
            }
        }
        if read_variable("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
            parameters.0.entry("sslmode".into()).or_insert("require".into());
        }
        Ok(parameters)
    }

    fn set_parameter(&mut self, name: &str, value: String) -> Result<()> {
        let (name, value) = match (name, value.to_ascii_lowercase().as_str()) {
            ("ssl" | "requiressl", "true" | "1") => ("sslmode", "require".into()),
            ("ssl", "false" | "0") => ("sslmode", "disable".into()),
            ("requiressl", _) => ("sslmode", "prefer".into()),
            ("ssl", _) => ("sslmode", value),
            _ => (name, value),
        };
        if !is_known_parameter(name) {
            return Err(to_url_error(format!("it has the unknown parameter {name:?}")));
        }
        // The server would quote the value in its error and in its log.
        if !is_secret_parameter(name) && value.to_ascii_lowercase().contains("password=") {
            return Err(to_url_error(format!(
                "{name} contains `password=`: write `?` before the first parameter and `&` before each other"
            )));
        }
        self.0.insert(name.into(), value);
        Ok(())
    }

    /// Adds the parameters of the `service` that the URL does not set.
    fn add_service(&mut self) -> Result<()> {
        let service = self.get_text("service").map(str::to_owned).or(read_variable("PGSERVICE"));
        let Some(service) = service.filter(|service| !service.is_empty()) else { return Ok(()) };
        let user_file = read_variable("PGSERVICEFILE").map(PathBuf::from);
        let system_directory =
            read_variable("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
        let paths = [
            user_file.or(get_home_path(".pg_service.conf")),
            Some(PathBuf::from(system_directory).join("pg_service.conf")),
        ];
        let literal = || ini::ParseOption {
            enabled_quote: false,
            enabled_escape: false,
            ..Default::default()
        };
        let section = (paths.into_iter().flatten())
            .find_map(|path| {
                ini::Ini::load_from_file_opt(path, literal()).ok()?.delete(Some(&service))
            })
            .ok_or_else(|| to_url_error(format!("no service file defines service={service:?}")))?;
        let explicit = std::mem::take(&mut self.0);
        section.iter().try_for_each(|(name, value)| self.set_parameter(name, value.into()))?;
        self.0.extend(explicit);
        Ok(())
    }

    /// Whether `user` or `dbname` looks as if a misplaced delimiter had put a password into it.
    pub(crate) fn has_suspicious_name(&self) -> bool {
        let contains_any = |name, delimiters: &[char]| {
            self.get_text(name).is_some_and(|value| value.contains(delimiters))
        };
        contains_any("user", &[':', '=']) || contains_any("dbname", &[':', '=', '@'])
    }

    /// `None` for a parameter that is unset or empty.
    pub(crate) fn get_text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(crate) fn get_list(&self, name: &str) -> Vec<&str> {
        self.get_text(name).map_or_default(|list| list.split(',').collect())
    }

    pub(crate) fn get_integer(&self, name: &str) -> Result<Option<i32>> {
        let number = self.get_text(name).map(|value| value.trim().parse()).transpose();
        number.map_err(|_| to_url_error(format!("{name} must be an integer")))
    }

    /// The value that the parameter names among `choices`.
    pub(crate) fn get_choice<T: Copy>(
        &self,
        name: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>> {
        let Some(value) = self.get_text(name) else { return Ok(None) };
        let choice = choices.iter().find(|(choice_name, _)| *choice_name == value);
        choice.map(|(_, choice)| Some(*choice)).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(choice_name, _)| *choice_name).collect();
            to_url_error(format!("{name} must be one of {}", names.join(", ")))
        })
    }

    /// The path in a parameter, or else `default` under the home directory.
    pub(crate) fn get_path(&self, name: &str, default: &str) -> Option<PathBuf> {
        self.get_text(name).map(PathBuf::from).or_else(|| get_home_path(default))
    }

    /// The `password` parameter, or else the password of the first line in the password file that
    /// matches host, port, database and user. A file that others can read is ignored.
    pub(crate) fn find_password(&self, target: [&str; 4]) -> Option<String> {
        if let Some(password) = self.get_text("password") {
            return Some(password.into());
        }
        let path = self.get_path("passfile", ".pgpass")?;
        if path.metadata().ok()?.permissions().mode() & 0o077 != 0 {
            tracing::warn!("ignoring the password file {path:?}, whose mode is not 0600");
            return None;
        }
        let text = std::fs::read_to_string(path).ok()?;
        text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
            let fields = split_password_line(line);
            let is_match =
                fields.iter().zip(target).all(|(field, value)| field == "*" || field == value);
            fields.get(4).filter(|_| is_match).cloned()
        })
    }
}

fn is_known_parameter(name: &str) -> bool {
    PARAMETERS.iter().any(|(known_name, _)| *known_name == name)
        || IGNORED_PARAMETERS.contains(&name)
        || matches!(name, "ssl" | "requiressl")
}

fn is_secret_parameter(name: &str) -> bool {
    matches!(name, "password" | "sslpassword" | "oauth_client_secret")
}

fn get_home_path(relative_path: &str) -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(relative_path))
}

fn split_port(address: &str) -> (&str, &str) {
    match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((ipv6_host, port)) => (ipv6_host, port.trim_start_matches(':')),
        None => address.split_once(':').unwrap_or((address, "")),
    }
}

fn decode_component(component: &str) -> Result<String> {
    let decoded =
        percent_decode_str(component).decode_utf8().ok().filter(|text| !text.contains('\0'));
    decoded.map(Into::into).ok_or_else(|| to_url_error("a percent escape is NUL or not UTF-8"))
}

/// Splits at each `:` that no backslash escapes.
fn split_password_line(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
