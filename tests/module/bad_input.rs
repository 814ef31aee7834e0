//! Bad arguments and corrupt payloads. Dropping a server asserts that it logged no crash or panic.

use agemem_testkit::Redis;
use agemem_testkit::data::make_cursor;
use redis::Value;

use crate::{append_entries, populate_keys, take_snapshot};

#[test]
fn invalid_argument_error_names_parameter_and_value_and_changes_nothing() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    populate_keys(&mut connection);
    connection.run("SET plain value");
    let (before, valid_cursor) = (take_snapshot(&mut connection), make_cursor("a", 9, 9));
    let large = format!("AGEMEM.SET computed {}", "x".repeat((1 << 20) + 1));
    for (command, error) in [
        (
            "AGEMEM.SET computed new IMPORTANCE nan",
            "ERR IMPORTANCE must be a number from 0 to 1, got 'nan'",
        ),
        (
            "AGEMEM.SET computed new EX 604801",
            "ERR EX must be an integer from 1 to 604800, got '604801'",
        ),
        (
            "AGEMEM.SET computed new EX 5 KEEPTTL",
            "ERR EX or PX or KEEPTTL or TTL may be given only once",
        ),
        (
            "AGEMEM.SET computed new TYPE %s%n",
            "ERR TYPE must be working, episodic, semantic, procedural or archival, got '%s%n'",
        ),
        ("AGEMEM.SET computed new VERSION", "ERR VERSION needs a value"),
        ("AGEMEM.SET computed new Ā%n", r"ERR syntax error: unknown option '\xc4\x80%n'"),
        (&large, "ERR value must be at most 1048576 bytes (agemem.max-value-bytes), got 1048577"),
        ("AGEMEM.SET plain new", "WRONGTYPE"),
        ("AGEMEM.GET session", "WRONGTYPE"),
        ("CTX.TAILGET computed 5", "WRONGTYPE"),
        ("CTX.TAILGET session 5 BLOCK 10", "ERR BLOCK 10 requires SINCE"),
        ("CTX.TAILGET session -1", "ERR limit must be an integer"),
        (r#"CTX.APPEND_CURSOR session {"seq":1}"#, "ERR cursor must be a JSON object"),
        (
            &format!("CTX.APPEND_CURSOR session {valid_cursor} PREV [] ENTRIES 1"),
            "ERR cursor must be a JSON object",
        ),
        (&format!("CTX.APPEND_CURSOR session {valid_cursor} EX 0"), "ERR EX must be an integer"),
        ("CTX.SESSIONSET session 9 {", "ERR json is not one JSON value"),
    ] {
        let reply = connection.query_text(command);
        assert!(reply.starts_with(error), "{reply}");
    }
    assert!(take_snapshot(&mut connection) == before);
}

#[test]
fn random_commands_get_replies_and_leave_every_key_a_deadline() {
    let redis = Redis::start();
    let (mut connection, mut rng) = (redis.connect(), fastrand::Rng::with_seed(5));
    let mut commands: Vec<String> = connection.get("COMMAND LIST FILTERBY MODULE agemem");
    commands.sort();
    let options = "IMPORTANCE TYPE ACCESSES AGE HALFLIFE EX PX KEEPTTL JITTER NX XX SLIDING MAXLIFE STALE VERSION LEASE REFILL \
        SOFT PREV ENTRIES CURSOR SINCE PACKED COMPRESSED WITHVERSION";
    let values = "0 1 2 0.5 -1 1e308 1e-6 inf 604800 4294967295 9223372036854775807 18446744073709551616 working archival {} \0 %n \r\n";
    let mut values: Vec<String> = values.split(' ').map(Into::into).collect();
    values.extend([
        String::new(),
        "[".repeat(5000),
        make_cursor("a", 1, 1),
        make_cursor("a", 1, 2),
        make_cursor("b", 1, 2),
        make_cursor("a", 0, 0),
    ]);
    values.push(r#"{"backend":"","sessionId":"","seq":18446744073709551615,"rawSha256":"","epoch":18446744073709551615}"#.into());
    let (options, mut accepted): (Vec<_>, _) = (options.split(' ').collect(), 0);
    for step in 0..40_000 {
        let key = format!("{}", step / 200 * 4 + rng.u32(..4));
        let mut words = vec![rng.choice(&commands).unwrap().as_str(), &key];
        words.extend((0..rng.usize(..4)).map(|_| rng.choice(&values).unwrap().as_str()));
        for _ in 0..rng.usize(..3) {
            words.extend([*rng.choice(&options).unwrap(), rng.choice(&values).unwrap()]);
        }
        match connection.send::<Value>(&words) {
            Ok(_) => accepted += 1,
            Err(error) => {
                assert!(matches!(error.code(), Some("ERR" | "WRONGTYPE")), "{words:?}: {error}")
            }
        }
    }
    assert!(accepted > 1000);
    assert!(take_snapshot(&mut connection).iter().all(|(_, _, deadline)| *deadline != -1));
    connection.run("DEBUG RELOAD");
}

#[test]
fn restore_rejects_a_corrupt_payload_or_creates_a_usable_key() {
    let redis = Redis::start_with("rdbcompression no");
    let (mut connection, mut rng) = (redis.connect(), fastrand::Rng::with_seed(6));
    connection.run("DEBUG SET-SKIP-CHECKSUM-VALIDATION 1");
    connection.run("AGEMEM.SET memory value EX 60 SLIDING STALE 5");
    connection.run("AGEMEM.FETCH leased");
    append_entries(&mut connection, "session", 0, &["1".into(), "22".into()]);
    connection.run(&format!("CTX.PROJSET session summary {} text", make_cursor("a", 1, 2)));
    let dumps = ["memory", "leased", "session"]
        .map(|key| connection.get::<Vec<u8>>(&format!("DUMP {key}")));
    let commands = [
        "AGEMEM.INFO k",
        "AGEMEM.FETCH k",
        "AGEMEM.EXTEND k",
        "AGEMEM.SET k v KEEPTTL",
        "CTX.TAILGET k 2",
        "AGEMEM.HEALTH",
        "DUMP k",
    ];
    let mut restored = 0;
    for _ in 0..6000 {
        let mut payload = rng.choice(&dumps).unwrap().clone();
        // The server's own framing stays: the type and its id before, the version and checksum after.
        let at = rng.usize(10..payload.len() - 10);
        match rng.u8(..4) {
            0 => drop(payload.drain(at..payload.len() - 10)),
            1 => payload[at] = 0xFF,
            _ => payload[at] = rng.u8(..),
        }
        match connection.send::<()>(&[&b"RESTORE"[..], b"k", b"0", &payload, b"REPLACE"]) {
            Ok(()) => {
                restored += 1;
                commands.into_iter().for_each(|command| _ = connection.try_query::<Value>(command));
            }
            Err(error) => assert_eq!(error.code(), Some("ERR"), "{error}"),
        }
    }
    assert!((500..5500).contains(&restored));
    assert!(connection.get_info_number("memory", "used_memory_peak") < 32e6);
}
