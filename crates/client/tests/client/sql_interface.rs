//! The SQL functions and Redis commands as a client in another language uses them, and their plans.

use agemem_client::Level::{Cached, Strict};
use agemem_client::{NewEntry, PageRange};
use agemem_testkit::Postgres;

use crate::{
    Stores, build_config, connect_client, connect_to_new_database, flush_writes, open_session,
    read_tail, wait_until,
};

/// The SQLSTATE and message with which Postgres rejects `statement`.
#[track_caller]
fn get_rejection(database_url: &str, statement: &str) -> String {
    Postgres::try_psql(database_url, statement, &[]).expect_err(statement)
}

#[tokio::test]
async fn documented_recipe_shares_a_session_with_the_client() {
    let stores = Stores::new();
    let (client, mut redis) = (stores.connect_without_local_cache().await, stores.redis.connect());
    let mut append = |id: &str, body: &str| {
        let row = stores
            .run_sql(&format!("select * from agemem.append('', 's', '{{{id}}}', '{{{body}}}')"));
        let [_, head, previous] = row.split('|').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let added = if previous.is_empty() {
            String::new()
        } else {
            format!("PREV {previous} ENTRIES {body}")
        };
        redis.run(&format!("CTX.APPEND_CURSOR ctx:s {head} {added}"));
        previous.is_empty()
    };
    let read_cached = || {
        let head = stores.run_sql("select (agemem.heads(array[''], array['s']))[1]");
        stores.query_redis(&format!("CTX.TAILGET ctx:s 50 CURSOR {head}"))
    };
    assert!(!append("a", "1"));
    assert_eq!(read_tail(&client, Strict).await, "1");
    open_session(&client).append(["2"]).await.unwrap();
    flush_writes(&client).await;
    assert!(!append("c", "3") && append("c", "3"));
    assert!(read_cached().ends_with("[1, 2, 3]]"));
    assert_eq!(read_tail(&client, Strict).await, "1 2 3");
    assert_eq!(client.stats().tails_from_database, 0);

    stores.run_sql("select agemem.pop('', 's')");
    assert_eq!(read_cached(), "nil");
    wait_until("the client carries out the purge", async || {
        read_tail(&client, Cached).await == "1 2"
    })
    .await;
    flush_writes(&client).await;
    stores.redis.connect().run("FLUSHALL");
    let rows = stores
        .run_sql("select coalesce(head, encode(body, 'escape')) from agemem.tail('', 's', 50)");
    let (head, bodies) = rows.split_once('\n').unwrap();
    stores.redis.connect().run(&format!("CTX.TAILSET ctx:s {head} 50 ENTRIES {bodies}"));
    assert!(read_cached().ends_with("[1, 2]]"));
}

#[tokio::test]
async fn functions_raise_the_documented_sqlstates() {
    let (client, database_url) = connect_to_new_database().await;
    let session = open_session(&client).with_owner("ada").unwrap();
    let popped_cursor = session.append(["1"]).await.unwrap();
    session.pop().await.unwrap();
    let setup = "select agemem.append('', 's', '{a}', '{2}', call => 'c', retried => 0); \
        select agemem.remember('', 'm', 'x', 'ada'), agemem.remember('', 'n', 'x', 'bob')";
    Postgres::run_sql(&database_url, setup);
    let consolidate = |sources| {
        format!("consolidate('', 'c', 'x', null, 'semantic', 0.5, 7, false, 0, '{sources}')")
    };
    for (call, expected_state) in [
        (format!("append('', 's', '{{b}}', '{{3}}', expected => '{popped_cursor}')"), "AG001"),
        (format!("tail('', 's', 9, '{popped_cursor}')"), "AG002"),
        ("append('', 's', '{a}', '{3}')".into(), "AG003"),
        ("append('', 's', '{a}', '{2}', call => 'c')".into(), "AG004"),
        ("append('', 's', '{b}', '{3}', call => 'd', retried => 300)".into(), "AG004"),
        (consolidate("{missing}"), "AG005"),
        (consolidate("{m,n}"), "AG006"),
        ("append('', 's', '{b}', '{3}', owner => 'bob')".into(), "AG007"),
        ("heads(array[''], '{s}', '{bob}')".into(), "AG007"),
        ("tail('', 's', 9, as_owner => 'bob')".into(), "AG007"),
    ] {
        let rejection = get_rejection(&database_url, &format!("select * from agemem.{call}"));
        assert!(rejection.contains(expected_state), "{call}: {rejection}");
    }
    assert_eq!(read_tail(&client, Strict).await, "2");
}

#[tokio::test]
async fn functions_reject_what_the_client_rejects() {
    let (client, database_url) = connect_to_new_database().await;
    let cursor = open_session(&client).append(["1"]).await.unwrap();
    let nest_arrays = |depth| format!("(repeat('[', {depth}) || repeat(']', {depth}))::bytea");
    let mut calls: Vec<(String, &str)> = [
        ("append('', '', '{a}', '{1}')", "id must be 1 to 512"),
        ("append(null, 's', '{a}', '{1}')", "tenant must be"),
        ("append('', repeat('x', 513), '{a}', '{1}')", "but has 513"),
        ("append('', 's', '{a}', '{1}', owner => '')", "owner must be"),
        ("append('', 'new', '{a}', '{1}', parent => '')", "must be 1 to 512"),
        ("append('', 's', '{\"\"}', '{1}')", "ids[1] must be"),
        ("append('', 's', '{null}', '{1}')", "ids[1] must be"),
        ("append('', 's', '{a,b}', '{1}')", "same length"),
        ("append('', 's', '[0:0]={a}', '{1}')", "indexed from 1"),
        ("append('', 's', '{}', '{}')", "at least one entry"),
        ("append('', 's', '{a}', '{1}', '{-1}')", "tokens[1]=-1"),
        ("set_row('', '', '{}')", "id must be"),
    ]
    .map(|(call, cause)| (call.to_owned(), cause))
    .into();
    for (body, cause) in [
        ("''::bytea".into(), "1 byte to 64 MiB"),
        ("null::bytea".into(), "1 byte to 64 MiB"),
        ("'{'::bytea".into(), "not one JSON value"),
        ("'1 2'::bytea".into(), "not one JSON value"),
        (r"'\x22ff22'::bytea".into(), "not one JSON value"),
        (nest_arrays(201), "nested deeper than 200"),
        (nest_arrays(200_000), ""),
        ("repeat('7', 4301)::bytea".into(), "4300 digits"),
    ] {
        calls.push((format!("append('', 's', '{{a}}', array[{body}])"), cause));
        calls.push((format!("replace('', 's', '{cursor}', '{{a}}', array[{body}])"), cause));
        calls.push((
            format!("truncate('', 's', '{cursor}', ids => '{{a}}', bodies => array[{body}])"),
            cause,
        ));
        calls.push((format!("set_row('', 's', {body})"), cause));
    }
    for (call, cause) in calls {
        let rejection = get_rejection(&database_url, &format!("select * from agemem.{call}"));
        assert!(rejection.contains("22023") && rejection.contains(cause), "{call}: {rejection}");
    }
    assert_eq!(open_session(&client).cursor().await.unwrap(), cursor);

    let brackets_in_string = format!(r#""\"{}{}\\""#, "[".repeat(300), "7".repeat(5000));
    let deepest = "[".repeat(200) + &"]".repeat(200);
    let accepted =
        [r#""\u0000\ud800""#, &brackets_in_string, &deepest, &"7".repeat(4300), "1e999999"];
    for (index, body) in accepted.iter().enumerate() {
        let statement = format!(
            "select agemem.append('', 's', '{{{index}}}', array[convert_to($${body}$$, 'UTF8')])"
        );
        Postgres::run_sql(&database_url, &statement);
    }
    assert_eq!(open_session(&client).tail(5, Strict).await.unwrap().entries, accepted);
}

/// A function keeps the plan that it made while the tables were small. A plan that scans would touch
/// hundreds of pages after they have grown, and would make a bulk operation quadratic.
#[tokio::test]
async fn plans_made_on_small_tables_do_not_scan_large_ones() {
    const CALLS: &[&str] = &[
        "append('', 's', array[gen_random_uuid()::text], '{1}', call => 'c')",
        "append('', gen_random_uuid()::text, '{a}', '{1}', owner => 'ada')",
        "pop('', 's')",
        "read_heads(array[''], '{s}', '{null}', agemem.heads(array[''], '{s}'))",
        "tail('', 's', 2)",
        "read_entries('', 's', null, null, '{1,2}', true, true)",
        "read_page('', 's', null, null, 0, 1000000, 2)",
        "read_page('', 's', null, null, 1, null, 2)",
        "set_row('', 's', '{}')",
        "erase_sessions('', '{missing,4000}')",
        "forget('', '{missing,4000}')",
        "erase_all('', 'nobody')",
        "erase_idle_sessions('', '2019-01-01', 2)",
        "claim_purges('ctx', true, 2)",
        "confirm_purges('ctx', '{session}', array[''], '{missing}', '{1}')",
        "list_tenants()",
        "list_sessions('', null, null, '', null, true, null, null, 5)",
        "list_sessions('', 'bob', null, '', null, true, '2019-12-31 23:00', 'x', 5)",
        "list_sessions('', 'bob', null, '', null, false, null, '3', 5)",
    ];
    const GROW_TABLES: &str = "
        insert into agemem.sessions (tenant, id, owner, epoch, chain, cursor, appended_at, activity_bucket)
        select '', n, 'bob', 1, '', repeat('x', 300), t, agemem.to_activity_bucket(t)
          from generate_series(1, 6000) n, lateral (select timestamptz '2020-01-01' - make_interval(secs => n) t) times;
        select from agemem.append_entries('', 's', array(select generate_series(1, 6000)::text),
            array_fill(repeat('7', 300)::bytea, '{6000}'), null, null, null, true);
        select from agemem.record_purges('session', '', array(select lpad(generate_series(1, 6000)::text, 300)), array_fill(1::bigint, '{6000}'));
        insert into agemem.memories (tenant, id, owner, type, importance, half_life_days, sensitive, version, formed_at, content)
        select '', n, 'bob', 'episodic', 0.5, 7, false, 1, now(), repeat(' ', 300)::bytea from generate_series(1, 6000) n";
    let run_calls: String =
        CALLS.iter().map(|call| format!("select from agemem.{call};")).collect();
    let explain_calls: String = CALLS
        .iter()
        .map(|call| format!("explain (analyze, buffers) select from agemem.{call};"))
        .collect();
    let mut scanning_calls = Vec::new();
    for statistics in ["", "analyze;", &format!("{run_calls} analyze;")] {
        let (_, database_url) = connect_to_new_database().await;
        // A function changes to a generic plan after five runs.
        let statements = format!(
            "insert into agemem.prefixes values ('ctx', now()); {statistics} {} {GROW_TABLES}; {run_calls} {explain_calls}",
            run_calls.repeat(7)
        );
        let output = Postgres::run_sql(&database_url, &statements);
        let plans: Vec<_> = output.split_terminator("Execution Time").take(CALLS.len()).collect();
        let page_counts = CALLS.iter().zip(plans.into_iter().map(Postgres::parse_page_count));
        scanning_calls.extend(page_counts.filter(|(_, page_count)| *page_count > 150));
    }
    assert_eq!(scanning_calls, []);
}

/// A direct connection prepares the statements of a turn without their functions' planner settings.
#[tokio::test]
async fn turn_prepared_on_a_small_table_does_not_scan_a_large_one() {
    let (_, database_url) = connect_to_new_database().await;
    let mut config = build_config(&format!("{database_url}?application_name=turn"));
    config.pool_size = 1;
    let session = open_session(&connect_client(config).await);
    let run_turns = async || {
        for _ in 0..10 {
            session.append(["1"]).await.unwrap();
            session.tail(50, Strict).await.unwrap();
        }
    };
    run_turns().await;
    Postgres::run_sql(
        &database_url,
        "alter table agemem.sessions set (autovacuum_enabled = off); analyze agemem.sessions",
    );
    run_turns().await;
    Postgres::run_sql(
        &database_url,
        "insert into agemem.sessions (tenant, id, epoch, chain, cursor, appended_at, activity_bucket)
         select '', n, 1, '', '', now(), 0 from generate_series(1, 6000) n",
    );
    run_turns().await;
    // A backend reports its statistics when it exits.
    let scanned_row_count = Postgres::run_sql(
        &database_url,
        "do $$ begin perform pg_terminate_backend(pid, 60000) from pg_stat_activity
             where datname = current_database() and application_name = 'turn'; end $$;
         select seq_tup_read from pg_stat_user_tables where relid = 'agemem.sessions'::regclass",
    );
    assert!(scanned_row_count.parse::<u64>().unwrap() < 6000, "{scanned_row_count}");
}

/// The direct client prepares the statement of `append_at_known_cursor`, and the proxied one calls it.
#[tokio::test]
async fn append_at_a_known_cursor_gives_the_cursor_that_the_stored_entry_has() {
    let stores = Stores::new();
    for client in [stores.connect_client().await, stores.connect_through_proxies().await] {
        let session = client.session("a \"quoted\" é").unwrap().with_owner("ada").unwrap();
        let first = session.append(["0"]).await.unwrap();
        session.replace(&first, [NewEntry::from("1").with_pin()]).await.unwrap();
        session.tail(50, Strict).await.unwrap();
        for entry in [NewEntry::from("2"), NewEntry::from("3").with_tokens(7), NewEntry::from("4")]
        {
            let (tokens, cursor) = (entry.tokens, session.append([entry]).await.unwrap());
            let stored = session.page(&PageRange::default()).await.unwrap().entries.pop().unwrap();
            assert_eq!((stored.cursor.as_str(), stored.tokens), (cursor.as_str(), tokens));
        }
        session.erase().await.unwrap();
    }
}
