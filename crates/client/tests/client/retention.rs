//! `erase_idle_sessions`.

use std::time::Duration;

use agemem_client::Level::{Cached, Strict};
use agemem_testkit::Postgres;

use crate::{
    Stores, begin_transaction, connect_to_new_database, flush_writes, open_session, read_tail,
};

const DAY: Duration = Duration::from_hours(24);
const AGE_SESSIONS: &str = "update agemem.sessions set updated_at = updated_at - interval '2 days', \
    appended_at = appended_at - interval '2 days', activity_bucket = activity_bucket - 43200";
const LIST_SESSIONS: &str =
    "select string_agg(tenant || id, ' ' order by tenant, id) from agemem.sessions";

#[tokio::test]
async fn only_idle_sessions_of_the_tenant_are_erased_in_batches_from_every_tier() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    for id in ["s", "appended", "row", "parent", "idle parent"] {
        client.session(id).unwrap().append(["1"]).await.unwrap();
    }
    let open_child = |id, parent| client.session(id).unwrap().with_parent(parent).unwrap();
    open_child("idle child", "idle parent").append(["1"]).await.unwrap();
    open_session(&client.tenant("t/").unwrap()).append(["1"]).await.unwrap();
    stores.run_sql(&format!("select agemem.lock_session('', n::text, null) from generate_series(1, 1100) n; {AGE_SESSIONS}"));
    client.session("appended").unwrap().append(["2"]).await.unwrap();
    client.session("row").unwrap().set_row(b"{}", None).await.unwrap();
    open_child("child", "parent").append(["1"]).await.unwrap();
    read_tail(&client, Strict).await;
    flush_writes(&client).await;

    assert_eq!(client.erase_idle_sessions(Duration::MAX).await.unwrap(), 0);
    assert_eq!(client.erase_idle_sessions(DAY).await.unwrap(), 1103);
    assert_eq!(stores.run_sql(LIST_SESSIONS), "appended child parent row t/s");
    assert_eq!(
        (client.stats().local_cache_sessions, &*stores.query_redis("EXISTS ctx:s")),
        (0, "0")
    );
    assert_eq!(read_tail(&client, Cached).await, "");
}

#[tokio::test]
async fn family_with_a_locked_session_is_skipped_without_waiting() {
    let (client, database_url) = connect_to_new_database().await;
    for id in ["a-parent", "b-locked", "d-idle"] {
        client.session(id).unwrap().append(["1"]).await.unwrap();
    }
    let child = client.session("child").unwrap().with_parent("a-parent").unwrap();
    child.append(["1"]).await.unwrap();
    Postgres::run_sql(&database_url, AGE_SESSIONS);
    let begin_append = async |id| {
        begin_transaction(
            &database_url,
            &format!("select agemem.append('', '{id}', '{{b}}', '{{2}}')"),
        )
        .await
    };
    let (child_writer, open_writer) = (begin_append("child").await, begin_append("b-locked").await);
    assert_eq!(client.erase_idle_sessions(DAY).await.unwrap(), 1);
    child_writer.batch_execute("commit").await.unwrap();
    open_writer.batch_execute("commit").await.unwrap();
    assert_eq!(Postgres::run_sql(&database_url, LIST_SESSIONS), "a-parent b-locked child");
    assert_eq!(Postgres::run_sql(&database_url, "select count(*) from agemem.entries"), "5");
}
