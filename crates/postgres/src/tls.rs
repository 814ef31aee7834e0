//! TLS for Postgres, with the rules of libpq and, like libpq, on OpenSSL.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::store::{X509Lookup, X509Store, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use parking_lot::Mutex;
use postgres_openssl::{TlsConnector, TlsStream};
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::TlsConnect;

use crate::error::Result;
use crate::socket::Stream;
use crate::url::{Parameters, to_url_error};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The values of `sslmode`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TlsMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

enum TrustedRoots {
    /// The server's certificate is not verified.
    None,
    System,
    File(PathBuf),
}

pub(crate) struct TlsSettings {
    mode: TlsMode,
    roots: TrustedRoots,
    crl_file: Option<PathBuf>,
    crl_directory: Option<String>,
    client_certificate: Option<PathBuf>,
    client_key: Option<PathBuf>,
    key_password: String,
    min_version: SslVersion,
    max_version: Option<SslVersion>,
    sends_sni: bool,
    key_log_file: Option<String>,
    /// Built on the first handshake, which takes tens of milliseconds, and again after a failed
    /// connection, since the certificate files may have been renewed.
    connector: Mutex<Option<SslConnector>>,
}

impl TlsSettings {
    pub(crate) fn new(parameters: &Parameters) -> Result<Self> {
        use TlsMode::*;
        let modes = [
            ("disable", Disable),
            ("allow", Allow),
            ("prefer", Prefer),
            ("require", Require),
            ("verify-ca", VerifyCa),
            ("verify-full", VerifyFull),
        ];
        let versions = [
            ("TLSv1", SslVersion::TLS1),
            ("TLSv1.1", SslVersion::TLS1_1),
            ("TLSv1.2", SslVersion::TLS1_2),
            ("TLSv1.3", SslVersion::TLS1_3),
        ];
        let find_file =
            |name, default| parameters.get_path(name, default).filter(|path| path.exists());

        let uses_system_roots = parameters.get_text("sslrootcert") == Some("system");
        let default_mode = if uses_system_roots { VerifyFull } else { Prefer };
        let mode = parameters.get_choice("sslmode", &modes)?.unwrap_or(default_mode);
        let roots = match find_file("sslrootcert", ".postgresql/root.crt") {
            _ if uses_system_roots && mode == VerifyFull => TrustedRoots::System,
            _ if uses_system_roots => {
                return Err(to_url_error("sslrootcert=system requires sslmode=verify-full"));
            }
            Some(path) => TrustedRoots::File(path),
            None if mode < VerifyCa => TrustedRoots::None,
            None => {
                let path =
                    parameters.get_path("sslrootcert", ".postgresql/root.crt").unwrap_or_default();
                return Err(to_url_error(format!(
                    "the root certificate file {path:?} does not exist: set sslrootcert to a file, \
                     or to `system` with sslmode=verify-full"
                )));
            }
        };
        let sends_certificate =
            parameters.get_choice("sslcertmode", &[("allow", true), ("disable", false)])?;
        Ok(Self {
            mode,
            roots,
            crl_file: find_file("sslcrl", ".postgresql/root.crl"),
            crl_directory: parameters.get_text("sslcrldir").map(Into::into),
            client_certificate: find_file("sslcert", ".postgresql/postgresql.crt")
                .filter(|_| sends_certificate != Some(false)),
            client_key: parameters.get_path("sslkey", ".postgresql/postgresql.key"),
            key_password: parameters.get_text("sslpassword").unwrap_or_default().into(),
            min_version: parameters
                .get_choice("ssl_min_protocol_version", &versions)?
                .unwrap_or(SslVersion::TLS1_2),
            max_version: parameters.get_choice("ssl_max_protocol_version", &versions)?,
            sends_sni: parameters.get_text("sslsni") != Some("0"),
            key_log_file: parameters.get_text("sslkeylogfile").map(Into::into),
            connector: Mutex::default(),
        })
    }

    /// How to negotiate TLS on the first attempt, and on a second if the server rejects the first.
    pub(crate) fn get_attempt_modes(&self) -> &'static [SslMode] {
        match self.mode {
            TlsMode::Disable => &[SslMode::Disable],
            TlsMode::Allow => &[SslMode::Disable, SslMode::Require],
            TlsMode::Prefer => &[SslMode::Prefer, SslMode::Disable],
            _ => &[SslMode::Require],
        }
    }

    pub(crate) fn reload_certificates(&self) {
        *self.connector.lock() = None;
    }

    fn build_root_store(&self) -> Result<X509Store, ErrorStack> {
        let mut store = X509StoreBuilder::new()?;
        let (file, directories) = match &self.roots {
            TrustedRoots::None => return Ok(store.build()),
            TrustedRoots::File(path) => (Some(path.clone()), Vec::new()),
            TrustedRoots::System => {
                let locations = openssl_probe::probe();
                (locations.cert_file, locations.cert_dir)
            }
        };
        if let Some(file) = file {
            store.add_lookup(X509Lookup::file())?.load_cert_file(file, SslFiletype::PEM)?;
        }
        let directories = directories.iter().filter_map(|directory| directory.to_str());
        for directory in directories.chain(self.crl_directory.as_deref()) {
            store.add_lookup(X509Lookup::hash_dir())?.add_dir(directory, SslFiletype::PEM)?;
        }
        if let Some(file) = &self.crl_file {
            store.add_lookup(X509Lookup::file())?.load_crl_file(file, SslFiletype::PEM)?;
        }
        if self.crl_file.is_some() || self.crl_directory.is_some() {
            store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
        }
        Ok(store.build())
    }

    fn build_connector(&self) -> Result<SslConnector, BoxError> {
        let mut builder = SslConnector::builder(SslMethod::tls_client())?;
        builder.set_cert_store(
            self.build_root_store()
                .map_err(|cause| format!("cannot load sslrootcert or sslcrl: {cause}"))?,
        );
        if matches!(self.roots, TrustedRoots::None) {
            builder.set_verify(SslVerifyMode::NONE);
        }
        builder.set_min_proto_version(Some(self.min_version))?;
        builder.set_max_proto_version(self.max_version)?;
        postgres_openssl::set_postgresql_alpn(&mut builder)?;
        if let Some(path) = self.key_log_file.clone() {
            builder.set_keylog_callback(move |_, line| {
                let file = File::options().append(true).create(true).mode(0o600).open(&path);
                if let Err(cause) =
                    file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()))
                {
                    tracing::warn!("cannot write sslkeylogfile={path:?}: {cause}");
                }
            });
        }
        if let Some(certificate) = &self.client_certificate {
            builder
                .set_certificate_chain_file(certificate)
                .map_err(|cause| format!("cannot load sslcert={certificate:?}: {cause}"))?;
            let path = self.client_key.clone().unwrap_or_default();
            let bytes = std::fs::read(&path)
                .map_err(|cause| format!("cannot read sslkey={path:?}: {cause}"))?;
            let key = PKey::private_key_from_pem_passphrase(&bytes, self.key_password.as_bytes())
                .or_else(|cause| PKey::private_key_from_der(&bytes).map_err(|_| cause))
                .map_err(|cause| format!("cannot load sslkey={path:?}: {cause}"))?;
            builder.set_private_key(&key)?;
        }
        Ok(builder.build())
    }

    fn create_host_connector(&self, host: &str) -> Result<TlsConnector, BoxError> {
        let mut cached_connector = self.connector.lock();
        let connector = match &*cached_connector {
            Some(connector) => connector,
            None => cached_connector.insert(self.build_connector()?),
        };
        let configuration = (connector.configure()?)
            .use_server_name_indication(self.sends_sni)
            .verify_hostname(self.mode == TlsMode::VerifyFull);
        Ok(TlsConnector::new(configuration, host))
    }
}

/// The TLS handshake with one host, if the server accepts TLS.
#[derive(Clone)]
pub(crate) struct TlsHandshake {
    pub(crate) settings: Arc<TlsSettings>,
    pub(crate) host: String,
}

impl TlsConnect<Stream> for TlsHandshake {
    type Stream = TlsStream<Stream>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Stream, BoxError>>;

    fn connect(self, stream: Stream) -> Self::Future {
        Box::pin(
            async move { self.settings.create_host_connector(&self.host)?.connect(stream).await },
        )
    }
}
