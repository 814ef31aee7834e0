//! Writes while the synchronous standby is down.

use std::time::Duration;

use agemem_client::Level::Strict;
use agemem_client::{Client, Error, NewEntry};
use agemem_testkit::{PgBouncer, Postgres, SynchronousPair};

use crate::{
    build_config, build_memory, connect_client, count_backends, open_session, read_tail, wait_until,
};

async fn connect_with_short_timeout(database_url: &str) -> Client {
    let mut config = build_config(database_url);
    config.statement_timeout = Duration::from_secs(1);
    connect_client(config).await
}

/// Calls the SQL function `signal` on each backend that waits for the standby, until `write` ends.
async fn interrupt_commits<T>(url: &str, signal: &str, write: impl Future<Output = T>) -> T {
    let statement =
        format!("select {signal}(pid) from pg_stat_activity where wait_event = 'SyncRep'");
    let interrupt = async {
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Postgres::run_sql(url, &statement);
        }
    };
    tokio::select! {
        result = write => result,
        never = interrupt => never,
    }
}

#[track_caller]
fn assert_outcome_unknown<T>(result: Result<T, Error>, description: &str) {
    let error = result.err();
    assert!(matches!(error, Some(Error::OutcomeUnknown(_))), "{description}: {error:?}");
}

#[tokio::test]
async fn write_that_times_out_waiting_for_the_standby_has_an_unknown_outcome() {
    let mut servers = SynchronousPair::start();
    let (url, pgbouncer) = (servers.primary.create_database(), PgBouncer::start(&servers.primary));
    open_session(&connect_client(build_config(&url)).await).append(["1"]).await.unwrap();
    let direct = connect_with_short_timeout(&url).await;
    let pooled = connect_with_short_timeout(&pgbouncer.rewrite_url(&url)).await;
    servers.primary.set_parameter("client_min_messages", "error");
    servers.stop_standby();
    for (client, name) in [(&direct, "direct"), (&pooled, "pooled")] {
        assert_outcome_unknown(client.remember(build_memory(name, None)).await, name);
        assert_outcome_unknown(open_session(client).append(["2"]).await, name);
    }
    servers.promote_standby();
    let client = connect_client(build_config(&servers.to_standby_url(&url))).await;
    assert_eq!(read_tail(&client, Strict).await, "1");
}

#[tokio::test]
async fn write_whose_wait_for_the_standby_is_interrupted_has_an_unknown_outcome() {
    let mut servers = SynchronousPair::start();
    let pgbouncer = PgBouncer::start(&servers.primary);
    let mut cases = Vec::new();
    for level in ["notice", "error"] {
        for signal in ["pg_cancel_backend", "pg_terminate_backend"] {
            for is_pooled in [false, true] {
                let url = servers.primary.create_database();
                let database = url.rsplit('/').next().unwrap();
                let setting =
                    format!("alter database {database} set client_min_messages = {level}");
                Postgres::run_sql(&url, &setting);
                let url = if is_pooled { pgbouncer.rewrite_url(&url) } else { url };
                let client = connect_client(build_config(&url)).await;
                open_session(&client).append(["1"]).await.unwrap();
                cases.push((client, signal, format!("{level} {signal} is_pooled={is_pooled}")));
            }
        }
    }
    servers.stop_standby();
    for (client, signal, case) in &cases {
        let session = open_session(client);
        let run_writes = async {
            assert_outcome_unknown(session.append(["2"]).await, case);
            assert_outcome_unknown(session.pop().await, case);
            assert_outcome_unknown(session.clear().await, case);
            assert_outcome_unknown(session.erase().await, case);
            assert_outcome_unknown(client.remember(build_memory("m", Some("ada"))).await, case);
            assert_outcome_unknown(client.erase_owner("ada").await, case);
        };
        interrupt_commits(&servers.primary.get_url(), signal, run_writes).await;
    }
    servers.restart_standby();
    for (client, ..) in &cases {
        open_session(client).append(["3"]).await.unwrap();
        assert_eq!(read_tail(client, Strict).await, "3");
    }
}

/// The lock on the session's row writes to the WAL, so the commit waits although it stores nothing.
#[tokio::test]
async fn append_that_finds_its_ids_stored_waits_for_the_standby() {
    let mut servers = SynchronousPair::start();
    let url = servers.primary.create_database();
    let client = connect_client(build_config(&url)).await;
    let append = async || open_session(&client).append([NewEntry::new("1").with_id("a")]).await;
    servers.stop_standby();
    assert_outcome_unknown(interrupt_commits(&url, "pg_cancel_backend", append()).await, "first");
    assert_eq!(read_tail(&client, Strict).await, "1");
    // The statement of a retry whose fence is already stored.
    const RETRY: &str = "select agemem.append(tenant, id, '{a}', '{1}', retried => 1, \
        call => (select call from agemem.retries)) from agemem.sessions";
    let retry_url = url.clone();
    let retry = tokio::task::spawn_blocking(move || Postgres::run_sql(&retry_url, RETRY));
    wait_until("the retry waits for the standby", async || {
        assert!(!retry.is_finished());
        count_backends(&url, "wait_event = 'SyncRep'") == 1
    })
    .await;
    interrupt_commits(&url, "pg_cancel_backend", retry).await.unwrap();
    assert_outcome_unknown(interrupt_commits(&url, "pg_cancel_backend", append()).await, "second");

    servers.restart_standby();
    append().await.unwrap();
    servers.promote_standby();
    let client = connect_client(build_config(&servers.to_standby_url(&url))).await;
    assert_eq!(read_tail(&client, Strict).await, "1");
}

/// The first call has deleted the rows on the primary, so the second finds nothing to delete.
#[tokio::test]
async fn repeated_erasure_waits_for_the_standby() {
    let mut servers = SynchronousPair::start();
    let url = servers.primary.create_database();
    let client = connect_client(build_config(&url)).await.tenant("t").unwrap();
    let session = open_session(&client);
    servers.stop_standby();
    let run_erasures = async {
        for attempt in ["first", "second"] {
            assert_outcome_unknown(session.erase().await, attempt);
            assert_outcome_unknown(session.clear().await, attempt);
            assert_outcome_unknown(client.forget("m").await, attempt);
            assert_outcome_unknown(client.erase_owner("ada").await, attempt);
            assert_outcome_unknown(client.erase_tenant("t").await, attempt);
        }
    };
    interrupt_commits(&url, "pg_cancel_backend", run_erasures).await;
}
