//! Exporting an owner, and restoring the archive.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use agemem_client::Level::Strict;
use agemem_client::{ArchiveCounts, Client, Error, Freshness, NewEntry, NewMemory};
use agemem_testkit::{Postgres, ProxyMode};

use crate::{Stores, build_memory, connect_to_new_database, open_session, read_tail, wait_until};

const EXPORTED_COUNTS: ArchiveCounts = ArchiveCounts { sessions: 4, entries: 1107, memories: 2 };

/// Stores data of every kind for `ada`, and some for `bob`, in the tenant `source`, and exports hers.
async fn export_sample(client: &Client, path: &Path) {
    let client = client.tenant("source").unwrap();
    let open_as = |id, owner| client.session(id).unwrap().with_owner(owner).unwrap();
    let session = open_as("s", "ada");
    session.replace(&session.append(["0"]).await.unwrap(), ["\"summary\""]).await.unwrap();
    let entries = [
        NewEntry::new(" {\"z\":\n\"\\ud800🦀\", \"a\":1}\r\n").with_id("named").with_tokens(5),
        NewEntry::from_binary(b"\xff\0\n").with_pin(),
        NewEntry::from_binary(b""),
        NewEntry::new("1e999"),
    ];
    session.append(entries).await.unwrap();
    session.set_row(b"{ \"title\":\n1}", None).await.unwrap();
    // It precedes its parent in the archive.
    open_as("child", "ada").with_parent("s").unwrap().append(["1", "2"]).await.unwrap();
    open_as("long", "ada").append((0..1100).map(|number| number.to_string())).await.unwrap();
    open_as("row only", "ada").set_row(b"[]", None).await.unwrap();
    open_as("foreign", "bob").append(["\"of bob\""]).await.unwrap();
    let memory = NewMemory {
        content: "nul \0 é".into(),
        importance: 0.1 + 0.2,
        age_days: 400.5,
        sensitive: true,
        metadata: Some(r#"{"topic": "diet"}"#.into()),
        expires_in: Some(Duration::from_hours(1)),
        ..build_memory("full", Some("ada"))
    };
    for memory in [memory, build_memory("plain", Some("ada")), build_memory("of bob", Some("bob"))]
    {
        client.remember(memory).await.unwrap();
    }
    client.recall("plain", Freshness::Strict).await.unwrap();
    assert_eq!(client.export_owner("ada", path).await.unwrap(), EXPORTED_COUNTS);
}

/// Every column of `ada`'s rows in a tenant, except keys, versions and hashes.
fn dump_owner(database_url: &str, tenant: &str) -> String {
    let query = format!(
        "select to_jsonb(s) - '{{sid,tenant,epoch,chain,cursor,row_version}}'::text[] \
                - '{{previous_epoch,previous_chain,unchanged_count}}'::text[], to_jsonb(e) - 'sid' - 'chain' \
           from agemem.sessions s left join agemem.entries e using (sid) \
          where tenant = '{tenant}' and owner = 'ada' order by s.id, e.seq; \
         select id, content, type, importance, half_life_days, sensitive, accesses, formed_at, expires_at, metadata \
           from agemem.memories where tenant = '{tenant}' and owner = 'ada' order by id"
    );
    Postgres::run_sql(database_url, &query)
}

#[track_caller]
fn assert_restored(database_url: &str, tenant: &str) {
    let (original, restored) =
        (dump_owner(database_url, "source"), dump_owner(database_url, tenant));
    assert_eq!(original.lines().count(), restored.lines().count());
    original
        .lines()
        .zip(restored.lines())
        .for_each(|(original, restored)| assert_eq!(original, restored));
}

#[tokio::test]
async fn restore_is_lossless_and_idempotent() {
    let ((client, database_url), directory) =
        (connect_to_new_database().await, tempfile::tempdir().unwrap());
    let (path, target) = (directory.path().join("archive"), client.tenant("target").unwrap());
    export_sample(&client, &path).await;
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!std::fs::read_to_string(&path).unwrap().contains("bob"));
    assert_eq!(target.import_archive(&path).await.unwrap(), EXPORTED_COUNTS);
    assert_restored(&database_url, "target");

    open_session(&target).append(["9"]).await.unwrap();
    let list_cursors =
        || Postgres::run_sql(&database_url, "select cursor from agemem.sessions order by sid");
    let cursors = list_cursors();
    for client in [&target, &client.tenant("source").unwrap()] {
        assert_eq!(client.import_archive(&path).await.unwrap(), ArchiveCounts::default());
    }
    assert_eq!(list_cursors(), cursors);
}

#[tokio::test]
async fn entry_beyond_the_depth_limit_is_exported_and_restored() {
    let ((client, database_url), directory) =
        (connect_to_new_database().await, tempfile::tempdir().unwrap());
    let (path, target) = (directory.path().join("archive"), client.tenant("target").unwrap());
    let body = "[".repeat(1000) + &"]".repeat(1000);
    let append = format!(
        "select agemem.append_entries('', 's', '{{a}}', array['{body}'::bytea], null, 'ada', null, true)"
    );
    Postgres::run_sql(&database_url, &append);
    client.export_owner("ada", &path).await.unwrap();
    target.import_archive(&path).await.unwrap();
    assert_eq!(open_session(&target).tail(2, Strict).await.unwrap().entries, [body]);
}

#[tokio::test]
async fn interrupted_restore_is_completed_by_a_second_run() {
    let (stores, directory) = (Stores::new(), tempfile::tempdir().unwrap());
    let (client, path) = (stores.connect_through_proxies().await, directory.path().join("archive"));
    export_sample(&client, &path).await;
    for (tenant, fault) in [
        ("a", ProxyMode::DropRequest("finish_restore")),
        ("b", ProxyMode::DropReplyTo("finish_restore")),
        ("c", ProxyMode::DropRequest("title")),
    ] {
        let target = client.tenant(tenant).unwrap();
        stores.postgres_proxy.set_mode(fault);
        assert!(matches!(target.import_archive(&path).await, Err(Error::OutcomeUnknown(_))));
        target.import_archive(&path).await.unwrap();
        assert_restored(&stores.database_url, tenant);
    }
}

#[tokio::test]
async fn export_starts_again_after_a_concurrent_rewrite() {
    let (stores, directory) = (Stores::new(), tempfile::tempdir().unwrap());
    let (client, path) = (stores.connect_through_proxies().await, directory.path().join("archive"));
    open_session(&client).with_owner("ada").unwrap().append(["1", "2"]).await.unwrap();
    stores.postgres_proxy.set_mode(ProxyMode::PauseAt("read_page"));
    let pop = async {
        wait_until("the session is listed", async || {
            stores.postgres_proxy.get_mode() == ProxyMode::Pause
        })
        .await;
        stores.run_sql("select agemem.pop('', 's')");
        stores.postgres_proxy.set_mode(ProxyMode::Forward);
    };
    assert_eq!(tokio::join!(client.export_owner("ada", &path), pop).0.unwrap().entries, 1);
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 1);
}

#[tokio::test]
async fn invalid_or_conflicting_archive_stores_nothing() {
    let ((client, database_url), directory) =
        (connect_to_new_database().await, tempfile::tempdir().unwrap());
    let (path, changed_path) = (directory.path().join("archive"), directory.path().join("changed"));
    export_sample(&client, &path).await;
    let archive = std::fs::read_to_string(&path).unwrap();
    let lines: Vec<_> = archive.lines().collect();
    let last_entry = lines.iter().rfind(|line| line.starts_with(r#"{"entry""#)).unwrap();
    for (text, expected_cause) in [
        (String::new(), "truncated"),
        (lines[..lines.len() - 1].join("\n"), "truncated"),
        (archive[..archive.len() - 20].into(), "is not valid"),
        (r#"{"role":"user"}"#.into(), "not an agemem archive"),
        (archive.replace(r#""version":1"#, r#""version":2"#), "not an agemem archive of version 1"),
        (archive.replace(last_entry, ""), "more or fewer entries"),
        (archive.replace("1e999", "{"), "not one JSON value"),
        (
            archive.replace(r#"\"seq\":5"#, r#"\"seq\":18446744073709551615"#),
            "more or fewer entries",
        ),
        (archive.replace("episodic", "unknown"), "unknown"),
        (archive.clone() + &archive, "after its end"),
    ] {
        std::fs::write(&changed_path, text).unwrap();
        let result = client.import_archive(&changed_path).await;
        assert!(
            matches!(&result, Err(Error::Invalid(cause)) if cause.contains(expected_cause)),
            "{expected_cause}: {result:?}"
        );
    }
    assert!(matches!(
        client.import_archive(&directory.path().join("missing")).await,
        Err(Error::Invalid(_))
    ));
    assert!(matches!(
        client.export_owner("ada", &directory.path().join("missing/archive")).await,
        Err(Error::Invalid(_))
    ));

    open_session(&client).with_owner("ada").unwrap().append(["7"]).await.unwrap();
    assert!(matches!(client.import_archive(&path).await, Err(Error::Conflict { .. })));
    assert_eq!(read_tail(&client, Strict).await, "7");
    open_session(&client).set_owner("bob").await.unwrap();
    assert!(matches!(client.import_archive(&path).await, Err(Error::OwnerMismatch(_))));
    open_session(&client).erase().await.unwrap();
    client.remember(build_memory("plain", Some("bob"))).await.unwrap();
    assert!(matches!(client.import_archive(&path).await, Err(Error::OwnerMismatch(_))));
    assert_eq!(dump_owner(&database_url, ""), "");
}
