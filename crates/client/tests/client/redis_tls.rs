//! TLS to a single Redis, a cluster and sentinels. The options mean what they mean to redis-py.

use agemem_client::Client;
use agemem_testkit::{Certificates, Postgres, Redis, find_free_port};

use crate::deployments::{connect_to_urls, run_turn};
use crate::{build_config, wait_until};

const TRUST: &str = "ssl_ca_certs={files}/ca.crt";
const IDENTITY: &str = "ssl_certfile={files}/client.crt&ssl_keyfile={files}/client.key";

struct TlsSetup {
    certificates: Certificates,
    database_url: String,
}

impl TlsSetup {
    fn new() -> Self {
        let database_url = Postgres::get_shared().create_database();
        Self { certificates: Certificates::generate(), database_url }
    }

    fn expand_template(&self, template: &str) -> String {
        template.replace("{files}/", self.certificates.path("").to_str().unwrap())
    }

    /// The configuration of a server that requires a client certificate, and its TLS port.
    fn build_server_config(&self, certificate: &str) -> (String, u16) {
        let port = find_free_port();
        let config = format!(
            "tls-port {port}\ntls-cert-file {{files}}/{certificate}\ntls-key-file {{files}}/server.key\n\
             tls-ca-cert-file {{files}}/ca.crt\n"
        );
        (self.expand_template(&config), port)
    }

    async fn connect_client(&self, redis_url: &str) -> Client {
        connect_to_urls(&self.database_url, &self.expand_template(redis_url)).await
    }
}

#[tokio::test]
async fn options_select_how_the_server_is_verified() {
    let setup = TlsSetup::new();
    for (certificate, root) in [
        ("server.crt", "ca.crt"),
        ("self_signed.crt", "self_signed.crt"),
        ("version_1.crt", "version_1.crt"),
    ] {
        let (config, port) = setup.build_server_config(certificate);
        let _redis = Redis::start_with(&format!("{config}requirepass p@ss"));
        let trust = format!("ssl_ca_certs={{files}}/{root}");
        for (host, query, is_accepted) in [
            ("localhost", format!("{IDENTITY}&{trust}"), true),
            ("localhost", trust.clone(), false),
            ("localhost", IDENTITY.into(), false),
            ("localhost", format!("{IDENTITY}&ssl_cert_reqs=optional"), false),
            ("localhost", format!("{IDENTITY}&ssl_check_hostname=false"), false),
            ("127.0.0.1", format!("{IDENTITY}&{trust}"), false),
            ("127.0.0.1", format!("{IDENTITY}&{trust}&ssl_check_hostname="), false),
            ("127.0.0.1", format!("{IDENTITY}&{trust}&ssl_check_hostname=False"), true),
            ("127.0.0.1", format!("{IDENTITY}&ssl_cert_reqs=none"), true),
        ] {
            let url = format!("rediss://:p%40ss@{host}:{port}?{query}");
            let is_cached = run_turn(&setup.connect_client(&url).await).await;
            assert_eq!(is_cached, is_accepted, "{certificate}: {url}");
        }
    }
}

#[tokio::test]
async fn invalid_tls_option_is_rejected() {
    let setup = TlsSetup::new();
    for (url, expected) in [
        ("rediss://localhost:1?ssl_cert_reqs=CERT_NONE", "ssl_cert_reqs must be one of"),
        ("rediss://localhost:1?ssl_ca_certs={files}/client.key", "must hold certificates"),
        ("rediss://localhost:1?ssl_certfile={files}/client.crt", "cannot load ssl_keyfile"),
        ("redis://localhost:1?ssl_ca_certs={files}/ca.crt", "must start with rediss://"),
    ] {
        let config = build_config(&setup.database_url).with_redis(setup.expand_template(url));
        let error = Client::new(config).err().unwrap().to_string();
        assert!(error.contains(expected), "{url}: {error}");
    }
}

#[tokio::test]
async fn every_node_of_a_cluster_gets_the_certificates() {
    let setup = TlsSetup::new();
    let nodes = ["0 8191", "8192 16383"].map(|slots| {
        let (config, port) = setup.build_server_config("server.crt");
        let node = Redis::start_with(&format!(
            "{config}cluster-enabled yes\ntls-cluster yes\ncluster-announce-hostname localhost\n\
             cluster-preferred-endpoint-type hostname"
        ));
        node.connect().run(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        (node, port)
    });
    nodes[0].0.connect().run(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[1].1));
    let has_formed = |(node, _): &(Redis, u16)| {
        node.connect().query_text("CLUSTER INFO").contains("cluster_state:ok")
    };
    wait_until("the cluster has formed", async || nodes.iter().all(has_formed)).await;
    let url = format!("rediss://localhost:{}?{TRUST}&{IDENTITY}", nodes[0].1);
    let client = setup.connect_client(&url).await;
    assert!(run_turn(&client).await);
    for index in 0..20 {
        client.session(&index.to_string()).unwrap().append(["1"]).await.unwrap();
    }
    assert!(nodes.iter().all(|(node, _)| node.connect().get::<u64>("DBSIZE") > 0));
}

#[tokio::test]
async fn sentinel_and_its_primary_get_the_certificates() {
    let setup = TlsSetup::new();
    let [(primary_config, primary_port), (sentinel_config, sentinel_port)] =
        ["server.crt"; 2].map(|certificate| setup.build_server_config(certificate));
    let _primary = Redis::start_with(&primary_config);
    let _sentinel = Redis::start_sentinel(&format!(
        "{sentinel_config}tls-replication yes\nsentinel monitor cache 127.0.0.1 {primary_port} 1"
    ));
    // The sentinel names the primary by its IP address, which the certificate lacks.
    let url = format!("rediss+sentinel://localhost:{sentinel_port}/cache?{TRUST}&{IDENTITY}");
    assert!(!setup.connect_client(&url).await.is_caching());
    assert!(run_turn(&setup.connect_client(&format!("{url}&ssl_check_hostname=no")).await).await);
}
