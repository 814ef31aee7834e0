//! The commands on memories.

use std::fs::File;
use std::io::Read;

use agemem_testkit::{Redis, wait_until};
use rustix::pty::{self, OpenptFlags};
use serde_json::json;

use crate::Cli;

#[test]
fn memories_are_remembered_warmed_archived_and_forgotten() {
    let cli = Cli::new();
    let id = cli.run_command("remember tea --type semantic --owner ada");
    cli.run_with_input("remember --id old --age 99", "from stdin");
    assert_eq!(cli.run_command(&format!("recall {id} old")), "tea\nfrom stdin\n");
    cli.redis.connect().run("FLUSHALL");
    assert_eq!([cli.run_command("archive"), cli.run_command("warm --budget 1MB")], ["1\n", "1\n"]);
    assert_eq!(cli.read_json("memories --owner ada")["accesses"], 1);
    cli.run_command("forget old");
    cli.assert_fails("recall old", "there is no memory with the id \"old\"");
}

#[test]
fn search_ranks_and_filters_by_metadata() {
    let cli = Cli::new();
    cli.run_with_input(r#"remember --id short --metadata {"topic":"drinks"}"#, "Likes tea");
    cli.run_with_input("remember --id long", "Bought a blue tea pot in Kyoto last spring");
    cli.run_with_input("remember --id other", "Uses Vim");
    assert_eq!(cli.read_column("search tea?", "id"), ["short", "long"]);
    assert_eq!(cli.read_column("search tea -n 1", "metadata"), [json!({"topic": "drinks"})]);
    for command in ["search tea", "memories"] {
        let line = format!(r#"{command} --metadata {{"topic":"drinks"}}"#);
        assert_eq!(cli.read_column(&line, "id"), ["short"]);
    }
    cli.assert_fails("remember x --metadata [1]", "metadata must be a JSON object");
}

#[test]
fn remember_with_expires_in_expires() {
    let cli = Cli::new();
    cli.run_command("remember a --id kept --expires-in 30d");
    cli.run_command("remember b --id brief --expires-in 200ms");
    wait_until("the memory has expired", || !cli.try_command("recall brief", "").has_succeeded);
    assert!(cli.read_json("memories")["expires_at"].is_string());
}

#[test]
fn ttl_uses_server_settings() {
    let cli = Cli::with_redis(Redis::start_with("agemem.base-ttl 1000"));
    assert_eq!(cli.run_command("ttl --importance 1 --type semantic"), "5000\n");
    cli.assert_fails("ttl --importance 7", "from 0 to 1");
}

/// What a command prints on a pseudoterminal.
fn run_on_terminal(cli: &Cli, line: &str) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = pty::openpt(flags).unwrap();
    pty::unlockpt(&controller).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&controller, flags).unwrap();
    assert!(cli.build_command(line).stdout(terminal).output().unwrap().status.success());
    let mut output = Vec::new();
    // The read ends with EIO, because the terminal is closed.
    let _ = File::from(controller).read_to_end(&mut output);
    String::from_utf8(output).unwrap().replace("\r\n", "\n")
}

#[test]
fn control_characters_are_escaped_only_on_terminal() {
    let (cli, text) = (Cli::new(), "\x1b[2J\u{9b}\x7f\r£À\t\n");
    cli.run_with_input("remember --id m --owner ada", text);
    cli.run_with_input("append s", "\"\u{9b}2J\"");
    assert_eq!(cli.run_command("recall m"), format!("{text}\n"));
    assert_eq!(run_on_terminal(&cli, "recall m"), "\\u001b[2J\\u009b\\u007f\\u000d£À\t\n\n");
    for line in ["memories", "tail s", "page s", "export --owner ada"] {
        let output = run_on_terminal(&cli, line);
        assert!(output.contains(r"\u009b") && !output.contains('\u{9b}'), "{line}: {output}");
    }
}
