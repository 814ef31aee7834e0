//! Transcripts, configurations and traces, as editors and programs save them.

use agemem_client::{Client, Config, Level, NewEntry};
use agemem_testkit::data::TextGenerator;
use agemem_testkit::wait_until;

use crate::Cli;

fn list_variants(original: &str) -> [String; 5] {
    [
        original.into(),
        original.replace('\n', "\r\n"),
        format!("\u{feff}{original}"),
        format!("\n{}", original.replace('\n', "\n \n")),
        original.trim_end().into(),
    ]
}

#[test]
fn import_and_append_ignore_line_endings_and_blank_lines() {
    let (cli, original) = (Cli::new(), "{\"text\":\"שלום 你好\u{2028}\"}\n[2]\n");
    for (index, variant) in list_variants(original).iter().enumerate() {
        cli.write_file("file", variant);
        cli.run_command(&format!("import imported{index} file"));
        cli.run_with_input(&format!("append appended{index}"), variant);
        for name in ["imported", "appended"] {
            assert_eq!(cli.run_command(&format!("tail {name}{index}")), original);
        }
    }
}

#[test]
fn import_and_append_read_elements_of_json_array() {
    let cli = Cli::new();
    let expected = "{\"text\":\"a ], \\\" \\\\\"}\n{\"n\":[1.50,null]}\n";
    let arrays = [
        "[{\"text\": \"a ], \\\" \\\\\"}, {\"n\": [1.50, null]}]\n",
        "[{\"text\": \"a ], \\\" \\\\\"},\n {\"n\": [1.50, null]}]\n",
        "[\n  {\n    \"text\": \"a ], \\\" \\\\\"\n  },\n  {\"n\": [\n1.50,\nnull\n]}\n]\n",
    ];
    for (index, variant) in arrays.into_iter().flat_map(list_variants).enumerate() {
        cli.write_file("file", &variant);
        cli.run_command(&format!("import {index} file"));
        assert_eq!(cli.run_command(&format!("export {index}")), expected, "{variant}");
    }
    cli.run_with_input("append appended", arrays[0]);
    assert_eq!(cli.run_command("export appended"), expected);
    cli.write_file("file", "[]");
    assert_eq!(cli.read_json("import empty file")["seq"], 0);
}

#[tokio::test]
async fn import_restores_every_exported_entry() {
    let cli = Cli::new();
    let client = Client::connect(Config::new(&cli.database_url)).await.unwrap();
    let binary = [&b"\xff\n\0"[..], b"", b"{}"].map(NewEntry::from_binary);
    let json = [r#"{"$binary":"AA=="}"#, r#" {"$binary":"AA=="}"#, r#"{"$binary":"?"}"#];
    let histories = [
        [binary, json.map(NewEntry::new)].concat(),
        vec![NewEntry::new(r#"[{"a":1}]"#); 2],
        vec![NewEntry::new(r#"[{"a":1}]"#)],
        vec![NewEntry::new(r#" [{"a":1}]"#)],
        vec![NewEntry::new("[]")],
    ];
    for (index, entries) in histories.into_iter().enumerate() {
        let [source, copy] = ["source", "copy"].map(|name| format!("{name}{index}"));
        client.session(&source).unwrap().append(entries.clone()).await.unwrap();
        cli.write_file("file", cli.run_command(&format!("export {source}")));
        for id in [&source, &copy, &copy] {
            cli.run_command(&format!("import {id} file"));
            let tail = client.session(id).unwrap().tail(50, Level::Strict).await.unwrap();
            let bodies = tail.entries.iter().map(|body| &body[..]);
            assert!(bodies.eq(entries.iter().map(NewEntry::get_body)), "{id}");
        }
    }
}

#[test]
fn import_names_format_that_is_not_json_lines() {
    let cli = Cli::new();
    let encode_utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let gzip = b"\x1f\x8b\x08\0\0\0\0\0\0\x033\xe4\x02\0S\xfcQg\x02\0\0\0";
    let cases: [(Vec<u8>, _); _] = [
        (gzip.into(), "compressed with gzip"),
        (encode_utf16("\u{feff}{}\n"), "UTF-16"),
        (encode_utf16("{}\n"), "UTF-16"),
        ("1\r2\r".into(), "lines must end in LF or CRLF"),
    ];
    for (content, expected_cause) in cases {
        cli.write_file("file", content);
        cli.assert_fails("import s file", expected_cause);
    }
    assert_eq!(cli.run_command("sessions"), "");
}

#[test]
fn import_adds_only_missing_lines_and_rejects_different_file() {
    let (cli, lines) = (Cli::new(), TextGenerator::new(1).generate_transcript(4000));
    for line_count in [1000, 4000, 4000] {
        cli.write_file("file", lines[..line_count].join("\n"));
        assert_eq!(cli.read_json("import s file")["seq"], line_count);
    }
    cli.write_file("file", format!("{}\n\n{{}}\n", lines[0]));
    cli.assert_fails("import s file", "line 3 differs from the stored entry 2");
    cli.write_file("file", lines.join("\n") + "\n1\n{\"cut");
    cli.assert_fails("import s file", "line 4002 is not one JSON value");
    assert!(cli.run_command("export s") == lines.join("\n") + "\n");
    assert!(cli.run_with_input("import piped /dev/stdin", "1\n2\n").contains("\"seq\":2"));
}

#[test]
fn import_resumes_while_statement_of_killed_import_still_runs() {
    let cli = Cli::new();
    cli.run_command("migrate");
    // The first insertion lasts until the second import waits for its lock.
    cli.run_sql(
        "create sequence insertions;
         create function wait_for_contender() returns trigger language plpgsql as $$ begin
             if nextval('public.insertions') = 1 then
                 while not exists (select from pg_locks where not granted
                                   and pg_backend_pid() = any(pg_blocking_pids(pid))) loop
                     perform pg_sleep(0.01);
                 end loop;
             end if;
             return null;
         end $$;
         create trigger wait_for_contender after insert on agemem.entries
             execute function wait_for_contender()",
    );
    let transcript = "1\n2\n3\n4\n5\n";
    cli.write_file("file", transcript);
    let mut killed_import = cli.build_command("import s file").spawn().unwrap();
    wait_until("the insertion runs", || cli.run_sql("select is_called from insertions") == "t");
    killed_import.kill().and_then(|()| killed_import.wait()).unwrap();
    assert_eq!(cli.read_json("import s file")["seq"], 5);
    assert_eq!(cli.run_command("export s"), transcript);
}

#[test]
fn import_accepts_export_of_entry_with_line_feed() {
    let cli = Cli::new();
    cli.run_command("migrate");
    cli.run_sql(r"select agemem.append('', 's', '{a}', array[convert_to(E'[1,\n2]\n', 'UTF8')])");
    cli.write_file("file", cli.run_command("export s") + "3\n");
    assert_eq!(cli.read_json("import s file")["seq"], 2);
}

fn format_config(backend: &str, redis_url: &str, redis_fields: &str) -> String {
    format!(
        "// 設定\n{{ other: 1, session: {{ storage: {{\n\
         backend: '{backend}', databaseUrl: '${{DATABASE_URL}}', cache: 'redis',\n\
         redisUrl: '{redis_url}', redis: {{ {redis_fields} }},\n}} }} }}\n"
    )
}

#[test]
fn config_enables_cache_in_every_variant() {
    let cli = Cli::new();
    let (redis_url, fields) = (cli.redis.get_url(), "keyPrefix: 'é', ttlSeconds: 1200.0");
    let variants = list_variants(&format_config("postgres", &redis_url, fields));
    for (index, variant) in variants.iter().enumerate() {
        cli.write_file("config", variant);
        cli.run_with_input(&format!("append {index} --config config"), "1");
        assert!((1000..=1200).contains(&cli.redis.connect().get(&format!("TTL é:{index}"))));
    }
    cli.write_file("config", format_config("sqlite", &redis_url, fields));
    cli.run_with_input("append uncached --config config", "1");
    assert_eq!(cli.redis.connect().query_text("EXISTS é:uncached"), "0");
}

#[test]
fn config_reports_unknown_key_unset_variable_and_wrong_type() {
    let cli = Cli::new();
    cli.write_file("config", format_config("postgres", "${REDIS_URL}", "ttlSecond: 60"));
    let output = cli.try_command("sessions --config config", "");
    let has_warned = output.stderr.contains("session.storage.redis.ttlSecond");
    assert!(output.has_succeeded && has_warned, "{}", output.stderr);
    cli.write_file("config", format_config("postgres", "${AGEMEM_UNSET}", ""));
    cli.assert_fails("sessions --config config", "${AGEMEM_UNSET}, which is not set");
    cli.write_file("config", "{ session: { storage: { redis: 'redis://:hunter2@127.0.0.1' } } }");
    cli.assert_fails("sessions --config config", "line 1 column 32");
}

#[test]
fn simulate_reads_every_variant_of_trace() {
    let cli = Cli::new();
    let rows: String =
        (0..2000).map(|step| format!("{},ключ{},semantic,0.5\n", step * 10, step % 50)).collect();
    let with_header = format!("time,key,type,importance\n{rows}");
    for variant in list_variants(&with_header).iter().chain(&list_variants(&rows)) {
        cli.write_file("trace", variant);
        let result = cli.read_json("simulate trace --policy fixed --budget 50 --json");
        assert_eq!(result["hit_ratio"], 0.975);
        assert!(result["mean_resident"].as_f64().unwrap() <= 50.0, "{result}");
    }
    let results = cli.read_json("simulate trace --budget 60 --json");
    assert!(results["adaptive"]["hit_ratio"].as_f64().unwrap() > 0.9);
    assert_eq!(cli.run_command("simulate trace --budget 40,60").lines().count(), 7);
    cli.write_file("trace", "key,time\na,1\nb,soon\n");
    cli.assert_fails("simulate trace --budget 5", "line 3: the time must be a number");
}
