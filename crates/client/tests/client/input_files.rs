//! Transcripts and configuration files.

use std::io::Write;

use agemem_client::Level::Strict;
use agemem_client::{ClientOptions, Config, Error, Imported, Result, Session, jsonl};

use crate::{
    begin_transaction, capture_log, connect_to_new_database, open_session, read_history,
    wait_for_lock_waiters,
};

async fn import_bytes(session: &Session, bytes: impl AsRef<[u8]>) -> Result<Imported> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    session.import_file(&file, |_| {}).await
}

/// Resolves a file with these members in `session.storage`.
fn resolve_storage(members: &str) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = format!(
        "{{ session: {{ storage: {{ backend: 'postgres', cache: 'redis', {members} }} }} }}"
    );
    std::fs::write(&file, text).unwrap();
    ClientOptions { config: Some(file.path().into()), ..ClientOptions::default() }.resolve_config()
}

#[tokio::test]
async fn import_adds_missing_lines() {
    let (client, _) = connect_to_new_database().await;
    let session = open_session(&client).with_owner("ada").unwrap();
    session.append(["{\"a\":\n1}"]).await.unwrap();
    let exported = [&*jsonl::format_entry(b"{\"a\":\n1}"), b"\r\n\n[2]\n3"].concat();
    let imported = import_bytes(&session, &exported).await.unwrap();
    assert_eq!((imported.skipped, imported.added), (1, 2));
    let imported = import_bytes(&session, &exported).await.unwrap();
    assert_eq!((imported.skipped, imported.added), (3, 0));
    assert_eq!(read_history(&session, Strict).await, "{\"a\":\n1} [2] 3");
    let result = import_bytes(&session, "7\n").await;
    assert!(
        matches!(&result, Err(Error::Invalid(cause)) if cause.contains("line 1 differs")),
        "{result:?}"
    );
    assert_eq!(client.erase_owner("ada").await.unwrap().sessions, 1);
}

#[tokio::test]
async fn import_of_invalid_file_names_the_cause_and_stores_nothing() {
    let (client, _) = connect_to_new_database().await;
    let encode_utf16 =
        |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for (bytes, expected_cause) in [
        (&b"[{}, {}"[..], "line 1 ends inside the JSON array"),
        (b"[\n{},\n{}\n]\n{}", "line 5 has text after the JSON array"),
        (b"[\n{},\n{\"a\": 1 2}\n]", "line 4 is not one JSON value"),
        (b"[{},]", "not one JSON value"),
        (b"[{}}]", "not one JSON value"),
        (b"\x1f\x8b\x08\0", "gzip"),
        (&encode_utf16("\u{feff}1\n"), "UTF-16"),
        (&encode_utf16("{}\n"), "UTF-16"),
        (b"1\r2\r", "LF or CRLF"),
        (b"1\n2\n{\"cut", "line 3 is not one JSON value"),
    ] {
        let result = import_bytes(&open_session(&client), bytes).await;
        assert!(
            matches!(&result, Err(Error::Invalid(cause)) if cause.contains(expected_cause)),
            "{result:?}"
        );
    }
    assert_eq!(open_session(&client).cursor().await.unwrap().seq(), 0);
}

#[tokio::test]
async fn import_continues_after_the_last_statement_of_a_killed_import() {
    let (client, database_url) = connect_to_new_database().await;
    let session = open_session(&client);
    // Several batches, so that the reader of the first pass is still running during the second.
    let lines: Vec<_> = (0..300)
        .map(|number| format!("[{number},\"{}\"]", "x".repeat(number.min(1) * 45_000)))
        .collect();
    let killed_import = begin_transaction(
        &database_url,
        r#"select agemem.append('', 's', '{a}', array['[0,""]'::bytea])"#,
    )
    .await;
    let commit = async {
        wait_for_lock_waiters(&database_url, 1).await;
        killed_import.batch_execute("commit").await.unwrap();
    };
    let imported = tokio::join!(import_bytes(&session, lines.join("\n")), commit).0.unwrap();
    assert_eq!((imported.skipped, imported.added), (1, 299));
    assert!(session.tail(usize::MAX, Strict).await.unwrap().entries == lines);
}

#[tokio::test]
async fn configuration_expands_variables_accepts_floats_and_warns_of_unknown_keys() {
    let log = capture_log(async {
        let members =
            "databaseUrl: 'a$b/${CARGO_PKG_NAME}', redis: { ttlSeconds: 1200.0, ttlSecond: 5 }";
        let config = resolve_storage(members).unwrap();
        assert_eq!((&*config.database_url, config.ttl_seconds), ("a$b/agemem-client", 1200));
    })
    .await;
    assert!(log.contains("session.storage.redis.ttlSecond\"") && log.lines().count() == 1, "{log}");
}

#[test]
fn invalid_options_name_their_cause() {
    let resolve_json = |json: &str| ClientOptions::from_json(json.as_bytes())?.resolve_config();
    for (result, expected_cause) in [
        (resolve_storage("databaseUrl: '${AGEMEM_UNSET_VARIABLE}'"), "AGEMEM_UNSET_VARIABLE"),
        (resolve_storage("redis: { ttlSeconds: 0.5 }"), "ttl_seconds=0.5"),
        (resolve_storage("redis: 'redis://:hunter2@host'"), "line 1"),
        (resolve_storage(&format!("other: {}", "[".repeat(200_000))), "nested deeper than 128"),
        (resolve_json(r#"{"pool_size": 1e12}"#), "pool_size=1000000000000"),
        (resolve_json(r#"{"poolSize": 0}"#), "pool_size=0"),
        (resolve_json(r#"{"statement_timeout": -1}"#), "statement_timeout=-1"),
        (resolve_json(r#"{"redis_timeout": 1e300}"#), "redis_timeout="),
        (resolve_json(r#"{"key_prefix": ""}"#), "key_prefix"),
        (resolve_json(r#"{"pool": 1}"#), "unknown field `pool`"),
        (resolve_json(&format!(r#"{{"session": {{"other": {}"#, "[".repeat(200_000))), "not valid"),
    ] {
        let error = result.err().expect(expected_cause);
        assert!(
            matches!(&error, Error::Invalid(cause) if cause.contains(expected_cause) && !cause.contains("hunter2")),
            "{error}"
        );
    }
}
