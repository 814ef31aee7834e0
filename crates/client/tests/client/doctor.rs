//! Broken deployments, their diagnosis, and the least privileges that a client requires.

use std::time::Duration;

use agemem_client::CheckStatus::{Failed, Warning};
use agemem_client::Level::{Cached, Strict};
use agemem_client::{CheckStatus, Client, Config, Error, Freshness, LoadPolicy, Origin};
use agemem_testkit::{Postgres, ProxyMode, Redis};

use crate::{
    Stores, build_config, build_memory, capture_log, connect_client, create_role, flush_writes,
    open_session, read_tail, wait_until,
};

const RECOMMENDED_EVICTION: &str = "maxmemory 64mb\nmaxmemory-policy volatile-lfu";
const LEAST_GRANTS: &str = "grant usage on schema agemem to {role}; \
    grant select, insert, update, delete on all tables in schema agemem to {role}; \
    revoke insert, update, delete on agemem.migrations, agemem.schema_info from {role}";
const LEAST_ACL: &str = "~ctx:* ~ctx-mem:* ~ctx-load:* -@all +@connection +info +del +unlink +scan \
    +ctx.append_cursor +ctx.cursor +ctx.tailget +ctx.tailset +ctx.projget +ctx.projset +ctx.sessionget +ctx.sessionset \
    +agemem.set +agemem.get +agemem.mget +agemem.peek +agemem.fetch +agemem.renew +agemem.release \
    +agemem.invalidate +agemem.erase +agemem.extend +agemem.ttlcalc +agemem.health";

/// Asserts that exactly this check does not pass.
async fn assert_diagnosis(config: Config, name: &str, status: CheckStatus, finding: &str) {
    let mut checks = config.diagnose_deployment().await;
    checks.retain(|check| check.status != CheckStatus::Ok);
    let [check] = &checks[..] else { panic!("expected only {name:?}: {checks:?}") };
    assert_eq!((check.name, check.status), (name, status), "{check:?}");
    assert!(check.finding.contains(finding) && !check.remedy.is_empty(), "{check:?}");
}

fn create_redis_user(redis: &Redis, rules: &str) -> String {
    redis.connect().run(&format!("ACL SETUSER agent reset on >secret {rules}"));
    redis.get_url().replace("//", "//agent:secret@")
}

#[tokio::test]
async fn least_privileges_pass_every_check_and_allow_every_call() {
    let stores = Stores::with_redis(Redis::start_with(RECOMMENDED_EVICTION));
    stores.connect_without_redis().await;
    let config = build_config(&create_role(&stores.database_url, LEAST_GRANTS))
        .with_redis(create_redis_user(&stores.redis, LEAST_ACL));
    let checks = config.diagnose_deployment().await;
    assert!(
        checks.len() >= 5 && checks.iter().all(|check| check.status == CheckStatus::Ok),
        "{checks:?}"
    );
    let log = capture_log(async {
        let client = connect_client(config).await.tenant("t").unwrap();
        let session = open_session(&client).with_owner("ada").unwrap();
        let mut follower = session.follow(None).await.unwrap();
        let cursor = session.append(["1", "2"]).await.unwrap();
        follower.receive_entry().await.unwrap();
        session.replace(&cursor, ["3", "4"]).await.unwrap();
        session.pop().await.unwrap();
        assert_eq!(
            [read_tail(&client, Strict).await, read_tail(&client, Cached).await],
            ["3", "3"]
        );
        session.set_row(b"{}", None).await.unwrap();
        session.row(Freshness::Cached).await.unwrap();
        assert!(session.set_projection("p", &session.cursor().await.unwrap(), b"x").await.unwrap());
        assert!(session.projection("p", Strict).await.unwrap().is_some());
        session.fork("fork", None).await.unwrap();
        client.session("fork").unwrap().set_owner("bob").await.unwrap();
        for id in ["a", "b"] {
            client.remember(build_memory(id, Some("ada"))).await.unwrap();
        }
        for freshness in [Freshness::Strict, Freshness::Cached] {
            client.recall_many(&["a", "b"], freshness).await.unwrap();
            client.recall("a", freshness).await.unwrap();
        }
        client.consolidate(&["a", "b"], build_memory("c", None)).await.unwrap();
        assert!(client.extend_ttl("c", &Default::default()).await.unwrap().is_some());
        let policy = LoadPolicy::new(Duration::from_secs(60));
        for expected_origin in [Origin::Loader, Origin::Fresh] {
            let loaded = client.get_or_load("key", policy, || async { Ok(Some("data")) }).await;
            assert_eq!(loaded.unwrap().origin, expected_origin);
        }
        assert!(client.invalidate("key", true).await.unwrap());
        client.health().await.unwrap();
        client.erase_owner("bob").await.unwrap();
        assert_eq!(client.erase_idle_sessions(Duration::ZERO).await.unwrap(), 1);
        client.erase_tenant("t").await.unwrap();
        flush_writes(&client).await;
    })
    .await;
    assert_eq!(
        (&*log, &*stores.query_redis("ACL LOG"), &*stores.query_redis("DBSIZE")),
        ("", "[]", "0")
    );
}

#[tokio::test]
async fn standby_is_refused_and_skipped_among_several_hosts() {
    let (mut standby, redis) = (Postgres::start(), Redis::start_with(RECOMMENDED_EVICTION));
    let running_client = connect_client(build_config(&standby.get_url())).await;
    let primary_url = Postgres::get_shared().create_database();
    let database_name = primary_url.rsplit('/').next().unwrap();
    Postgres::run_sql(&standby.get_url(), &format!("create database {database_name}"));
    standby.restart_as_standby();
    let result = open_session(&running_client).tail(9, Strict).await;
    assert!(
        matches!(&result, Err(Error::Database(cause)) if cause.contains("standby")),
        "{result:?}"
    );
    let config = build_config(&standby.get_url()).with_redis(redis.get_url());
    assert!(Client::connect(config.clone()).await.is_err());
    assert_diagnosis(config, "postgres", Failed, "standby").await;
    let both_hosts = primary_url.replace('@', &format!("@127.0.0.1:{},", standby.port));
    open_session(&connect_client(build_config(&both_hosts)).await).append(["1"]).await.unwrap();
}

#[tokio::test]
async fn database_that_is_not_utf8_is_refused() {
    let (postgres, redis) = (Postgres::get_shared(), Redis::start_with(RECOMMENDED_EVICTION));
    Postgres::run_sql(
        &postgres.get_url(),
        "create database postgres_latin1 encoding 'LATIN1' template template0",
    );
    let config =
        build_config(&format!("{}_latin1", postgres.get_url())).with_redis(redis.get_url());
    let error = Client::connect(config.clone()).await.err().unwrap();
    assert!(matches!(&error, Error::Database(cause) if cause.contains("LATIN1")), "{error}");
    assert_diagnosis(config, "postgres", Failed, "requires UTF8").await;
}

#[tokio::test]
async fn doctor_finds_roles_that_cannot_work() {
    let stores = Stores::with_redis(Redis::start_with(RECOMMENDED_EVICTION));
    let build_role_config = |setup: &str| {
        build_config(&create_role(&stores.database_url, setup)).with_redis(stores.redis.get_url())
    };
    assert_diagnosis(stores.build_config(), "schema", Warning, "not created").await;
    assert_eq!(stores.run_sql("select to_regnamespace('agemem')"), "");
    stores.connect_without_redis().await;
    assert_diagnosis(build_role_config("select"), "schema", Failed, "permission denied").await;
    for (change, name, status, finding) in [
        ("revoke insert on agemem.entries from {role}", "privileges", Failed, "insert on entries"),
        (
            "alter role {role} set default_transaction_read_only = on",
            "privileges",
            Failed,
            "read-only",
        ),
        (
            "alter role {role} set default_transaction_isolation = serializable",
            "isolation",
            Warning,
            "serializable",
        ),
        (
            "alter role {role} password 'other'",
            "postgres",
            Failed,
            "password authentication failed",
        ),
    ] {
        assert_diagnosis(
            build_role_config(&format!("{LEAST_GRANTS}; {change}")),
            name,
            status,
            finding,
        )
        .await;
    }
}

#[tokio::test]
async fn doctor_finds_redis_that_cannot_cache() {
    let stores = Stores::with_redis(Redis::start_with(RECOMMENDED_EVICTION));
    stores.connect_without_redis().await;
    for rules in [
        "~other:* +@all",
        "~ctx:* ~ctx-mem:* +@all",
        "%R~ctx* +@all",
        "~* +@all -agemem.erase",
        "~* +@all -scan",
    ] {
        let config = stores.build_config().with_redis(create_redis_user(&stores.redis, rules));
        assert_diagnosis(config, "acl", Failed, "").await;
    }
    let broad_rules =
        "~ctx:* ~ctx-mem:* ~ctx-load:* +@all -@admin -flushall -flushdb -agemem.apply -ctx.apply";
    let config = stores.build_config().with_redis(create_redis_user(&stores.redis, broad_rules));
    assert!(config.diagnose_deployment().await.iter().all(|check| check.status == CheckStatus::Ok));
    assert_diagnosis(build_config(&stores.database_url), "redis", Warning, "no URL").await;
    let plain_redis = Redis::start_without_module("");
    assert_diagnosis(
        stores.build_config().with_redis(plain_redis.get_url()),
        "module",
        Failed,
        "has not loaded",
    )
    .await;
    stores.redis_proxy.set_mode(ProxyMode::Disconnect);
    assert_diagnosis(stores.build_proxied_config(), "redis", Failed, "").await;
    stores.redis.connect().run("CONFIG SET maxmemory-policy allkeys-random");
    assert_diagnosis(stores.build_config(), "eviction", Warning, "allkeys-random").await;
    stores.redis.connect().run("CONFIG SET maxmemory 0");
    assert_diagnosis(stores.build_config(), "eviction", Warning, "no maxmemory").await;
}

#[tokio::test]
async fn doctor_finds_a_shared_prefix_and_overdue_purges() {
    let stores = Stores::with_redis(Redis::start_with(RECOMMENDED_EVICTION));
    stores.connect_without_redis().await;
    let other_database =
        build_config(&Postgres::get_shared().create_database()).with_redis(stores.redis.get_url());
    let other_client = connect_client(other_database.clone()).await;
    open_session(&other_client).append(["1"]).await.unwrap();
    other_client.remember(build_memory("m", None)).await.unwrap();
    let policy = LoadPolicy::new(Duration::from_secs(600));
    other_client.get_or_load("key", policy, || async { Ok(Some("data")) }).await.unwrap();
    wait_until("all three are cached", async || stores.query_redis("DBSIZE") == "3").await;
    assert_diagnosis(stores.build_config(), "prefix", Warning, "wrote 3 of the sampled keys").await;
    assert!(
        other_database
            .diagnose_deployment()
            .await
            .iter()
            .all(|check| check.status == CheckStatus::Ok)
    );

    let mut config = stores.build_config();
    config.key_prefix = "own".into();
    stores.run_sql("insert into agemem.purges values ('own', 'session', '', 's', 1, now())");
    assert_diagnosis(config, "purges", Warning, "1 cache deletions").await;
}
