//! Postgres URLs, `PG*` variables and TLS, compared with `psql`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use agemem_client::{Client, Error};
use agemem_testkit::{Certificates, Postgres, Proxy, ProxyMode};

use crate::{begin_transaction, build_config, connect_client, open_session, wait_for_lock_waiters};

const DESCRIBE_CONNECTION: &str = "select concat_ws(' ', usename, datname, case when ssl then 'tls' end) \
    from pg_stat_activity join pg_stat_ssl using (pid)";
const PROBE_TEST: &str = "connections::urls_and_variables_mean_what_they_mean_to_psql";

type Variables<'a> = &'a [(&'a str, &'a str)];

/// A server with the password user `agent`, the certificate user `certified` and the database `app`.
struct TlsServer {
    postgres: Postgres,
    certificates: Certificates,
    home: tempfile::TempDir,
}

impl TlsServer {
    /// TLS is off until `install_certificate`.
    fn start() -> Self {
        let (postgres, certificates) = (Postgres::start(), Certificates::generate());
        for statement in [
            "create user agent superuser password 'p@ss?'; create user certified superuser",
            "create database app",
            "alter system set ssl_ca_file = 'ca.crt'",
        ] {
            Postgres::run_sql(&postgres.get_url(), statement);
        }
        postgres.write("ca.crt", &std::fs::read_to_string(certificates.path("ca.crt")).unwrap());
        Self { postgres, certificates, home: tempfile::tempdir().unwrap() }
    }

    fn install_certificate(&mut self, certificate: &str) {
        self.postgres.write("server.crt", certificate);
        self.postgres.write("server.key", &self.read_file("server.key"));
        let rules = "host all postgres 127.0.0.1/32 trust\nhostssl all certified 127.0.0.1/32 cert\n\
            host all all 127.0.0.1/32 scram-sha-256\n";
        self.postgres.write("pg_hba.conf", rules);
        Postgres::run_sql(&self.postgres.get_url(), "alter system set ssl = on");
        self.postgres.restart();
    }

    fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.certificates.path(name)).unwrap()
    }

    fn expand_template(&self, template: &str) -> String {
        template
            .replace("{server}", "agent:p%40ss%3F@localhost:{port}")
            .replace("{port}", &self.postgres.port.to_string())
            .replace("{files}/", self.certificates.path("").to_str().unwrap())
            .replace("{home}", self.home.path().to_str().unwrap())
    }

    /// Checks the client in a process of its own, and with `is_libpq_url` also `psql`. `expected` is
    /// the user, the database and `tls` if it is used, or a part of the client's error.
    #[track_caller]
    fn check_url(
        &self,
        url: &str,
        variables: Variables,
        is_libpq_url: bool,
        expected: Result<&str, &str>,
    ) {
        let url = self.expand_template(url);
        let variables = variables.iter().chain(&[("HOME", "{home}")]);
        let variables: Vec<_> =
            variables.map(|(name, value)| (*name, self.expand_template(value))).collect();
        let variables: Vec<_> = variables.iter().map(|(name, value)| (*name, &**value)).collect();
        if is_libpq_url {
            let query = format!("{DESCRIBE_CONNECTION} where pid = pg_backend_pid()");
            let result = Postgres::try_psql(&url, &query, &variables);
            assert_eq!(
                result.as_deref().ok(),
                expected.ok(),
                "psql {url} {variables:?}: {result:?}"
            );
        }
        let mut probe = Command::new(std::env::current_exe().unwrap());
        probe
            .args(["--exact", PROBE_TEST, "--nocapture"])
            .env_clear()
            .envs(variables.iter().copied());
        probe.env("PROBE_URL", &url).env("PROBE_ADMIN_URL", self.postgres.get_url());
        let output = String::from_utf8(probe.output().unwrap().stderr).unwrap();
        let is_expected = match expected {
            Ok(connection) => output == format!("connected: {connection}\n"),
            Err(cause) => output.starts_with("failed: ") && output.contains(cause),
        };
        assert!(is_expected && !output.contains("hunter2"), "{url} {variables:?}: {output}");
    }

    #[track_caller]
    fn compare_with_psql(&self, url: &str, variables: Variables, expected: Result<&str, &str>) {
        self.check_url(url, variables, true, expected);
    }
}

/// The subprocess of `check_url`.
async fn run_probe(url: &str) {
    match Client::connect(build_config(url)).await {
        Ok(client) => {
            // The connection that ran a migration is closed.
            client.list_tenants().await.unwrap();
            let query = format!(
                "{DESCRIBE_CONNECTION} where application_name = 'agemem' order by backend_start desc limit 1"
            );
            let admin_url = std::env::var("PROBE_ADMIN_URL").unwrap();
            eprintln!("connected: {}", Postgres::try_psql(&admin_url, &query, &[]).unwrap());
        }
        Err(error) => eprintln!("failed: {error}"),
    }
}

fn write_private_file(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap();
}

#[tokio::test]
async fn urls_and_variables_mean_what_they_mean_to_psql() {
    if let Ok(url) = std::env::var("PROBE_URL") {
        return run_probe(&url).await;
    }
    let server = TlsServer::start();
    let (full_url, url_without_password) =
        ("postgres://{server}/app", "postgres://agent@127.0.0.1:{port}/app");
    server.compare_with_psql(full_url, &[], Ok("agent app"));
    server.compare_with_psql(full_url, &[("PGSSLMODE", "require")], Err("TLS"));
    server.compare_with_psql(full_url, &[("PGREQUIRESSL", "1")], Err("TLS"));
    let verify_full = [("PGSSLMODE", "verify-full"), ("PGSSLROOTCERT", "{files}/ca.crt")];
    server.compare_with_psql(full_url, &verify_full, Err("TLS"));
    server.compare_with_psql(
        "postgres://{server}/app?sslmode=disable",
        &verify_full,
        Ok("agent app"),
    );
    server.compare_with_psql(
        full_url,
        &[("PGPASSWORD", "hunter2"), ("PGDATABASE", "postgres")],
        Ok("agent app"),
    );
    server.compare_with_psql("postgres://{server}", &[("PGDATABASE", "app")], Ok("agent app"));
    server.compare_with_psql("postgres://{server}", &[], Err("\"agent\" does not exist"));
    server.compare_with_psql(url_without_password, &[("PGPASSWORD", "p@ss?")], Ok("agent app"));
    server.compare_with_psql(
        url_without_password,
        &[("PGPASSWORD", "hunter2")],
        Err("password authentication failed"),
    );
    server.compare_with_psql(url_without_password, &[], Err("password"));
    let login = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", "{port}"),
        ("PGUSER", "agent"),
        ("PGPASSWORD", "p@ss?"),
    ];
    server.compare_with_psql("postgresql:///app", &login, Ok("agent app"));
    server.compare_with_psql(
        "postgres://{server}/postgres?dbname=app&user=postgres",
        &[],
        Ok("postgres app"),
    );
    server.compare_with_psql(
        "postgres://{server}/app?target_session_attrs=primary",
        &[],
        Ok("agent app"),
    );
    server.compare_with_psql(
        "postgres://{server}/app?sslmode=verify",
        &[],
        Err("sslmode must be one of"),
    );
    server.compare_with_psql(
        "postgres://{server}/app?sslmod=require",
        &[],
        Err("unknown parameter \"sslmod\""),
    );
    let read_only = [
        ("PGOPTIONS", "-c default_transaction_read_only=on"),
        ("PGTARGETSESSIONATTRS", "read-write"),
    ];
    server.compare_with_psql(full_url, &read_only, Err("read-only"));

    let passwords = "127.0.0.1:*:other:agent:hunter2\n127.0.0.1:{port}:*:agent:p@ss?\n";
    write_private_file(&server.home.path().join(".pgpass"), &server.expand_template(passwords));
    server.compare_with_psql(url_without_password, &[], Ok("agent app"));
    let service = "[chat]\nuser=agent\ndbname=app\n";
    write_private_file(&server.home.path().join(".pg_service.conf"), service);
    server.compare_with_psql(
        "postgres://127.0.0.1:{port}",
        &[("PGSERVICE", "chat"), ("PGDATABASE", "postgres")],
        Ok("agent app"),
    );
}

#[test]
fn tls_parameters_mean_what_they_mean_to_psql() {
    let (mut server, other_authority) = (TlsServer::start(), Certificates::generate());
    server.install_certificate(&server.read_file("server.crt"));
    let other_root = format!("sslrootcert={}", other_authority.path("ca.crt").display());
    let (with_tls, without_tls) = (Ok("agent app tls"), Ok("agent app"));
    let compare_query = |server: &TlsServer, query: &str, expected| {
        server.compare_with_psql(&format!("postgres://{{server}}/app?{query}"), &[], expected)
    };
    for (query, expected) in [
        ("", with_tls),
        ("sslmode=allow", without_tls),
        ("sslmode=require&channel_binding=require", with_tls),
        ("sslmode=verify-ca", Err("root certificate file")),
        ("sslmode=verify-full&sslrootcert={files}/ca.crt", with_tls),
        ("sslmode=verify-full&sslrootcert={files}/ca.crt&host=127.0.0.1", Err("certificate")),
        ("sslmode=verify-ca&sslrootcert={files}/ca.crt&host=127.0.0.1", with_tls),
        (&format!("sslmode=verify-full&{other_root}"), Err("certificate")),
        (&format!("sslmode=require&{other_root}"), Err("certificate")),
        (&other_root, without_tls),
        ("user=certified&sslmode=require", Err("client certificate")),
        (
            "user=certified&sslcert={files}/client.crt&sslkey={files}/client.key",
            Ok("certified app tls"),
        ),
    ] {
        compare_query(&server, query, expected);
    }

    // `sslrootcert=system` requires libpq 16, and libpq rejects the URLs of other drivers.
    let system_url = "postgres://{server}/app?sslrootcert=system";
    server.check_url(system_url, &[], false, Err("certificate"));
    server.check_url(system_url, &[("SSL_CERT_FILE", "{files}/ca.crt")], false, with_tls);
    server.check_url(
        &format!("{system_url}&sslmode=require"),
        &[],
        false,
        Err("requires sslmode=verify-full"),
    );
    let no_tls = [("PGSSLMODE", "disable")];
    server.check_url("postgresql+asyncpg://{server}/app?ssl=require", &no_tls, false, with_tls);
    server.check_url(
        "postgres://{server}/app?pgbouncer=true&supa=base-pooler.x",
        &no_tls,
        false,
        without_tls,
    );
    server.check_url("postgres://agent:p@ss?@localhost:{port}/app", &[], false, with_tls);

    server.install_certificate(&server.read_file("self_signed.crt"));
    compare_query(&server, "sslmode=verify-full&sslrootcert={files}/self_signed.crt", with_tls);
    server.install_certificate(&server.read_file("version_1.crt"));
    compare_query(&server, "", with_tls);
    write_private_file(
        &server.home.path().join(".postgresql/root.crt"),
        &server.read_file("ca.crt"),
    );
    compare_query(&server, "sslmode=require", Err("certificate"));
}

#[test]
fn parameters_of_libpq_18_are_accepted_or_refused_by_name() {
    let mut server = TlsServer::start();
    server.install_certificate(&server.read_file("server.crt"));
    let connected = Ok("agent app tls");
    for (query, expected) in [
        ("max_protocol_version=latest", connected),
        ("min_protocol_version=3.0&max_protocol_version=3.2", connected),
        ("max_protocol_version=3.1", Err("max_protocol_version must be one of")),
        ("min_protocol_version=3.2", Err("min_protocol_version must be one of")),
        ("krbsrvname=postgres&gsslib=gssapi&gssdelegation=0&replication=false", connected),
        ("oauth_issuer=x&oauth_client_id=x&oauth_client_secret=hunter2&oauth_scope=x", connected),
        ("scram_client_key=hunter2", Err("scram_client_key is not supported")),
        ("sslkeylogfile={home}/keys", connected),
    ] {
        server.check_url(&format!("postgres://{{server}}/app?{query}"), &[], false, expected);
    }
    let keys = std::fs::read_to_string(server.home.path().join("keys")).unwrap();
    assert!(keys.contains("CLIENT_TRAFFIC_SECRET_0"));
}

#[tokio::test]
async fn misplaced_password_is_not_quoted() {
    let database_url = Postgres::get_shared().get_url();
    let suffixes = [
        "&password=hunter2",
        ";Password=hunter2",
        " password=hunter2",
        ";pwd=hunter2",
        ":hunter2",
        "/hunter2@host",
        "?user=agent?password=hunter2",
        "?options=-c%20work_mem=1?password=hunter2",
        "?sslmode=verify-full&sslrootcert=ca.crt?password=hunter2",
        "?service=chat;password=hunter2",
        "?password=a&hunter2=b",
        "?hunter2=b@host/app",
    ];
    let urls = suffixes.map(|suffix| format!("{database_url}{suffix}"));
    for url in urls.into_iter().chain([database_url.replace('@', "%3Ahunter2@")]) {
        let error = Client::connect(build_config(&url)).await.err().unwrap();
        assert!(!format!("{error:?}").contains("hunter2"), "{url}: {error}");
    }
}

#[tokio::test]
async fn cancel_request_reaches_a_server_that_requires_tls() {
    let mut server = TlsServer::start();
    server.install_certificate(&server.read_file("server.crt"));
    let url = server.expand_template(
        "postgres://{server}/postgres?sslmode=verify-full&sslrootcert={files}/ca.crt",
    );
    let (session, admin_url) =
        (open_session(&connect_client(build_config(&url)).await), server.postgres.get_url());
    session.append(["1"]).await.unwrap();
    let _blocker = begin_transaction(&admin_url, "select from agemem.sessions for update").await;
    tokio::select! {
        result = session.pop() => panic!("{result:?}"),
        () = wait_for_lock_waiters(&admin_url, 1) => {}
    }
    wait_for_lock_waiters(&admin_url, 0).await;
}

#[tokio::test]
async fn slow_handshake_and_unresponsive_first_host_connect_as_in_psql() {
    let postgres = Postgres::get_shared();
    let database_url = postgres.create_database();
    let [slow_proxy, unresponsive_proxy] = [(); 2].map(|()| Proxy::start(postgres.port));
    slow_proxy.set_mode(ProxyMode::Pause);
    unresponsive_proxy.set_mode(ProxyMode::Pause);
    let two_hosts = database_url.replace('@', &format!("@127.0.0.1:{},", unresponsive_proxy.port));
    let connect_both = async |url: String| {
        let config = build_config(&url);
        let psql = tokio::task::spawn_blocking(move || Postgres::run_sql(&url, "select 1"));
        assert_eq!(tokio::join!(psql, connect_client(config)).0.unwrap(), "1");
    };
    let resume_slow_proxy = async {
        tokio::time::sleep(Duration::from_millis(2500)).await;
        slow_proxy.set_mode(ProxyMode::Forward);
    };
    tokio::join!(
        connect_both(slow_proxy.rewrite_url(&database_url) + "?connect_timeout=15"),
        connect_both(two_hosts.clone() + "?connect_timeout=3"),
        connect_client(build_config(&two_hosts)),
        resume_slow_proxy
    );
}

#[tokio::test]
async fn malformed_url_is_invalid_and_its_password_is_not_quoted() {
    let database_url = Postgres::get_shared().get_url();
    let configs = [
        build_config(""),
        build_config(&database_url.replace("postgres://postgres", "mysql://root:hunter2")),
        build_config(&database_url.replace("postgres@", "postgres:hunter2/x@")),
        build_config(&database_url.replace("postgres@", "postgres:hunter2%00@")),
        build_config(&format!("{database_url}?hunter2")),
        build_config(&database_url).with_redis("hunter2"),
        build_config(&database_url).with_redis("redis://:hunter2@127.0.0.1:port"),
        build_config(&database_url).with_redis("redis+sentinel://:hunter2@"),
        build_config(&database_url).with_redis("redis://127.0.0.1:1/0&password=hunter2"),
        build_config(&database_url)
            .with_redis("rediss://127.0.0.1:1?ssl_ca_certs=a?password=hunter2"),
    ];
    for config in configs {
        let error = Client::new(config).err().unwrap();
        assert!(
            matches!(&error, Error::Invalid(cause) if cause.contains("URL") && !cause.contains("hunter2")),
            "{error}"
        );
    }
}
