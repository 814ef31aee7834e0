//! TLS for Redis, with the URL options of redis-py and, like redis-py, on OpenSSL.

use std::io;
use std::pin::Pin;

use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode};
use openssl::x509::X509;
use openssl::x509::store::{X509Lookup, X509Store, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

/// The query parameters of a URL.
pub(super) type UrlOptions = std::collections::HashMap<String, String>;
type BoxError = Box<dyn std::error::Error>;

#[derive(Clone)]
pub(super) struct TlsConnector {
    connector: SslConnector,
    checks_hostname: bool,
}

/// As redis-py parses a boolean option.
pub(super) fn is_true(value: &str) -> bool {
    !["0", "f", "false", "n", "no"].contains(&&*value.to_ascii_lowercase())
}

/// OpenSSL's own errors would quote the path, which in a malformed URL may hold a password.
fn read_file(options: &UrlOptions, name: &str) -> Result<Option<Vec<u8>>, String> {
    let bytes = options.get(name).map(std::fs::read).transpose();
    bytes.map_err(|cause| format!("cannot read {name} ({cause})"))
}

fn parse_certificates(pem: &[u8], name: &str) -> Result<Vec<X509>, String> {
    let certificates = X509::stack_from_pem(pem).ok().filter(|stack| !stack.is_empty());
    certificates.ok_or_else(|| format!("{name} must hold certificates in PEM format"))
}

/// The authorities that the options name, or else those of the system.
fn build_root_store(options: &UrlOptions) -> Result<X509Store, BoxError> {
    let mut store = X509StoreBuilder::new()?;
    store.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    let sources = [
        ("ssl_ca_certs", read_file(options, "ssl_ca_certs")?),
        ("ssl_ca_data", options.get("ssl_ca_data").map(|pem| pem.clone().into_bytes())),
    ];
    for (name, pem) in sources {
        for certificate in pem.map_or(Ok(Vec::new()), |pem| parse_certificates(&pem, name))? {
            store.add_cert(certificate)?;
        }
    }
    let mut directories = Vec::from_iter(options.get("ssl_ca_path").map(Into::into));
    if !options.keys().any(|name| name.starts_with("ssl_ca_")) {
        // A statically linked OpenSSL does not know the system's locations.
        let locations = openssl_probe::probe();
        directories = locations.cert_dir;
        if let Some(file) = locations.cert_file {
            store.add_lookup(X509Lookup::file())?.load_cert_file(file, SslFiletype::PEM)?;
        }
    }
    for directory in directories.iter().filter_map(|directory| directory.to_str()) {
        store.add_lookup(X509Lookup::hash_dir())?.add_dir(directory, SslFiletype::PEM)?;
    }
    Ok(store.build())
}

impl TlsConnector {
    pub(super) fn new(options: &UrlOptions) -> Result<Self, BoxError> {
        let mut builder = SslConnector::builder(SslMethod::tls_client())?;
        builder.set_min_proto_version(Some(openssl::ssl::SslVersion::TLS1_2))?;
        match options.get("ssl_cert_reqs").map(String::as_str) {
            Some("none") => builder.set_verify(SslVerifyMode::NONE),
            None | Some("optional" | "required") => {
                builder.set_cert_store(build_root_store(options)?)
            }
            Some(_) => return Err("ssl_cert_reqs must be one of none, optional, required".into()),
        }
        if let Some(pem) = read_file(options, "ssl_certfile")? {
            let mut chain = parse_certificates(&pem, "ssl_certfile")?;
            builder.set_certificate(&chain.remove(0))?;
            chain.into_iter().try_for_each(|issuer| builder.add_extra_chain_cert(issuer))?;
            let pem = read_file(options, "ssl_keyfile")?.unwrap_or(pem);
            let password = options.get("ssl_password").map_or("", String::as_str);
            let key = PKey::private_key_from_pem_passphrase(&pem, password.as_bytes());
            key.and_then(|key| builder.set_private_key(&key))
                .map_err(|cause| format!("cannot load ssl_keyfile: {cause}"))?;
        }
        let checks_hostname = options.get("ssl_check_hostname").is_none_or(|value| is_true(value));
        Ok(Self { connector: builder.build(), checks_hostname })
    }

    pub(super) async fn open_stream(
        &self,
        host: &str,
        port: u16,
    ) -> io::Result<SslStream<TcpStream>> {
        let socket = TcpStream::connect((host, port)).await?;
        socket.set_nodelay(true)?;
        let ssl =
            self.connector.configure()?.verify_hostname(self.checks_hostname).into_ssl(host)?;
        let mut stream = SslStream::new(ssl, socket)?;
        match Pin::new(&mut stream).connect().await {
            Ok(()) => Ok(stream),
            Err(cause) => Err(io::Error::other(format!(
                "the TLS handshake failed: {cause} (certificate verification: {})",
                stream.ssl().verify_result()
            ))),
        }
    }
}
