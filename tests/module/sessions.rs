//! `CTX.*`.

use agemem_testkit::Redis;
use agemem_testkit::data::{TextGenerator, make_cursor};

use crate::append_entries;

type Tail = Option<(String, Vec<Option<String>>)>;

#[test]
fn tailget_returns_the_appended_entries_for_every_limit() {
    let redis = Redis::start();
    let (mut connection, entries) =
        (redis.connect(), TextGenerator::new(2).generate_transcript(400));
    for seq in 1..=entries.len() {
        assert_eq!(
            append_entries(&mut connection, "s", seq as u64 - 1, &entries[seq - 1..seq]),
            if seq == 1 { "reset" } else { "extended" }
        );
        for limit in [0, 1, 50, 256].into_iter().filter(|_| seq % 7 == 0) {
            let expected = entries[seq.saturating_sub(limit)..seq]
                .iter()
                .map(|entry| (entry.len() <= 65_536).then(|| entry.clone()));
            assert_eq!(
                connection.get::<Tail>(&format!("CTX.TAILGET s {limit}")),
                Some((make_cursor("a", 1, seq as u64), expected.collect()))
            );
        }
    }
    assert_eq!(connection.query_text("CTX.TAILGET s 257"), "nil");
}

#[test]
fn a_gap_a_fork_or_a_new_epoch_resets_the_tail() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    let first = make_cursor("a", 1, 1);
    let cases = [
        (format!("{} PREV {first}", make_cursor("a", 1, 2)), "extended"),
        (make_cursor("a", 1, 2), "reset"),
        (format!("{} PREV {}", make_cursor("b", 1, 2), make_cursor("b", 1, 1)), "reset"),
        (format!("{} PREV {first}", make_cursor("a", 1, 3)), "reset"),
        (format!("{} PREV {first}", make_cursor("a", 2, 2)), "reset"),
        (make_cursor("b", 1, 1), "reset"),
        (first.replace("{\"backend", "{\"extra\":1,\"backend"), "unchanged"),
        (make_cursor("a", 0, 99), "stale"),
    ];
    for (arguments, outcome) in cases {
        connection.run("DEL s");
        append_entries(&mut connection, "s", 0, &["1".into()]);
        assert_eq!(
            connection.query_text(&format!("CTX.APPEND_CURSOR s {arguments} ENTRIES 2")),
            outcome,
            "{arguments}"
        );
        let newest = if matches!(outcome, "extended" | "reset") { "2" } else { "1" };
        assert_eq!(connection.get::<Tail>("CTX.TAILGET s 1").unwrap().1, [Some(newest.into())]);
    }
}

#[test]
fn packed_encodes_large_entries_as_holes() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    let entries =
        ["x".repeat(65_537), r#"{"metadata":{"largePayloadRefs":["a"]}}"#.into(), "{}".into()];
    append_entries(&mut connection, "s", 0, &entries);
    assert_eq!(
        connection.get::<(String, Vec<u8>)>("CTX.TAILGET s 9 PACKED").1,
        b"\0\0\0\0\0\0\0\0\x02\0\0\0{}"
    );
}

#[test]
fn since_sends_everything_for_a_cursor_of_another_history() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    (0..3).for_each(|seq| _ = append_entries(&mut connection, "s", seq, &[seq.to_string()]));
    let mut since = |since: String| {
        connection
            .query_text(&format!("CTX.TAILGET s 9 SINCE {since}"))
            .split_once("}, ")
            .unwrap()
            .1
            .to_owned()
    };
    assert_eq!(since(make_cursor("a", 1, 2)), "[2], delta]");
    assert_eq!(since(make_cursor("a", 1, 3)), "[], delta]");
    assert_eq!(since(make_cursor("b", 1, 2)), "[0, 1, 2], full]");
    assert_eq!(since(make_cursor("a", 1, 4)), "[0, 1, 2], full]");
}

#[test]
fn only_an_accepted_write_renews_the_ttl() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    connection.run(&format!("CTX.APPEND_CURSOR s {} EX 50", make_cursor("a", 1, 5)));
    connection.run(&format!("CTX.APPEND_CURSOR s {}", make_cursor("a", 1, 4)));
    connection.run("CTX.TAILGET s 0");
    assert!((45..=50).contains(&connection.get("TTL s")));
    connection.run("CTX.SESSIONSET s 1 {}");
    assert!((295..=300).contains(&connection.get("TTL s")));
}

#[test]
fn an_equal_cursor_replaces_the_cached_text_and_nothing_else() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    append_entries(&mut connection, "s", 0, &["1".into(), "2".into()]);
    let with_tag = |tag| make_cursor("a", 1, 2).replace('}', &format!(r#","db":"\u0041{tag}"}}"#));
    connection.run(&format!("CTX.PROJSET s summary {} text", with_tag(0)));
    for (tag, command) in [
        (1, "CTX.APPEND_CURSOR s $ ENTRIES 2"),
        (2, "CTX.TAILSET s $ 1 ENTRIES 2"),
        (3, "CTX.TAILSET s $ 9 ENTRIES 1 2"),
    ] {
        connection.run(&command.replace('$', &with_tag(tag)));
        assert_eq!(
            connection.query_text("CTX.TAILGET s 9"),
            format!("[{}, [1, 2]]", with_tag(tag))
        );
        assert_eq!(connection.query_text("CTX.PROJGET s summary"), "text");
    }
}

#[test]
fn an_option_after_entries_is_an_error() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    let [first, eighth, ninth] = [1, 8, 9].map(|seq| make_cursor("a", 1, seq));
    for command in [
        format!("CTX.APPEND_CURSOR s {first}"),
        format!("CTX.APPEND_CURSOR s {ninth} PREV {eighth}"),
        format!("CTX.TAILSET s {first} 9"),
    ] {
        let reply = connection.query_text(&format!("{command} ENTRIES {{}} EX 600"));
        assert!(reply.starts_with("ERR ENTRIES has 3 entries, more than cursor seq="), "{reply}");
    }
    assert_eq!(connection.query_text("DBSIZE"), "0");
}

#[test]
fn reads_and_projections_match_a_cursor_without_epoch_and_chain() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    let format_cursor = |hash: &str, other_fields: &str| {
        format!(
            r#"{{"backend":"postgres","sessionId":"s","seq":1,"rawSha256":"{hash}"{other_fields}}}"#
        )
    };
    let full = format_cursor("aa", r#","epoch":7,"chain":"cc""#);
    connection.run(&format!("CTX.APPEND_CURSOR s {full} ENTRIES 1"));
    for (cursor, is_match) in [
        (format_cursor("aa", ""), true),
        (format_cursor("bb", ""), false),
        (format_cursor("aa", r#","epoch":0"#), false),
    ] {
        assert_eq!(connection.get::<bool>(&format!("CTX.PROJSET s p {cursor} text")), is_match);
        for command in ["CTX.PROJGET s p", "CTX.TAILGET s 1"] {
            let reply = connection.query_text(&format!("{command} CURSOR {cursor}"));
            assert_eq!(reply != "nil", is_match, "{command} {cursor}");
        }
        let reply = connection.query_text(&format!("CTX.TAILGET s 1 SINCE {cursor}"));
        assert_eq!(reply.contains("delta"), is_match, "{reply}");
    }
    assert_eq!(connection.query_text("CTX.CURSOR s"), full);
}
