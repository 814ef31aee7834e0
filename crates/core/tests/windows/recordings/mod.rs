//! Histories that real libraries wrote. The script beside each file records it.

use agemem_core::window::{Budget, EntryInfo, History, Pin, remove_signed_reasoning};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::formats::claude_code;
use crate::history::{TestHistory, limit_entries, limit_tokens};

fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn estimate_tokens(body: &str) -> u32 {
    EntryInfo::parse(body.as_bytes()).estimated_tokens()
}

/// Calls `check` with the windows of each prefix of `items`. Among the entries of the prefix that
/// contain one of `link_ids`, a window must hold all or none.
fn check_links(
    items: &[Value],
    pinned_index: Option<usize>,
    link_ids: &[String],
    mut check: impl FnMut(&TestHistory, &[u64]),
) {
    let (mut history, mut rng) = (TestHistory::default(), Rng::with_seed(0));
    let mut groups = vec![Vec::new(); link_ids.len()];
    for (index, item) in items.iter().enumerate() {
        let pin = if pinned_index == Some(index) { Pin::Pinned } else { Pin::None };
        history.append_entry(item.clone(), pin);
        let body = item.to_string();
        for (group, id) in groups.iter_mut().zip(link_ids) {
            group.extend(body.contains(id).then_some(history.len()));
        }
        let token_budgets = [30, 100, 300, 3000].map(|bound| limit_tokens(rng.u64(1..bound)));
        for budget in (1..=history.len().min(24)).map(limit_entries).chain(token_budgets) {
            let seqs = history.select_window(budget).seqs;
            for group in &groups {
                let count = group.iter().filter(|seq| seqs.contains(seq)).count();
                assert!(
                    count == 0 || count == group.len(),
                    "{seqs:?} splits {group:?}: {budget:?} pinned_index={pinned_index:?} {item}"
                );
            }
            check(&history, &seqs);
        }
    }
}

#[test]
fn langchain_window_keeps_calls_with_results() {
    for turn in parse_lines(include_str!("langchain.jsonl")) {
        let (mut items, mut link_ids) = (Vec::new(), Vec::new());
        for turn_index in 0..3 {
            let prefix = format!("link_{turn_index}");
            let messages = turn["messages"].to_string().replace("link_", &prefix);
            items.push(json!({"type": "human", "content": turn["name"]}));
            items.extend(serde_json::from_str::<Vec<Value>>(&messages).unwrap());
            items.push(json!({"type": "ai", "content": "Done."}));
            link_ids.extend(["a", "b", "c"].map(|letter| format!("{prefix}{letter}")));
        }
        for pinned_index in (0..items.len() / 3).map(Some).chain([None]) {
            check_links(&items, pinned_index, &link_ids, |history, seqs| {
                assert_eq!(history.get_items(seqs)[0]["content"], turn["name"], "{seqs:?}");
            });
        }
    }
}

#[test]
fn langchain_estimate_counts_each_payload_and_media_block_once() {
    for turn in parse_lines(include_str!("langchain.jsonl")) {
        // A payload costs about as much as a media block. Base64 counted as text would cost more.
        let (payload, data) = ("word ".repeat(1000), "iVBORw0K".repeat(1000));
        let bodies = turn["messages"].as_array().unwrap().iter().map(Value::to_string);
        let tokens: u32 = bodies
            .map(|body| body.replace("PAYLOAD", &payload).replace("MEDIAAAA", &data))
            .map(|body| estimate_tokens(&body))
            .sum();
        let [payload_count, media_count] =
            ["payload_count", "media_count"].map(|key| turn[key].as_u64().unwrap() as u32);
        let expected = payload_count * estimate_tokens(&json!(payload).to_string());
        assert!(tokens.abs_diff(expected + media_count * 1000) < 200, "{tokens} for {turn}");
    }
}

#[test]
fn langchain_signed_reasoning_is_removed_for_claude_only() {
    for turn in parse_lines(include_str!("langchain.jsonl")) {
        for body in turn["messages"].as_array().unwrap().iter().map(Value::to_string) {
            let output = remove_signed_reasoning(body.as_bytes()).unwrap();
            let output = serde_json::from_slice::<Value>(&output).unwrap().to_string();
            assert_eq!(output != body, body.contains("signature-"), "{body}");
            assert!(!output.contains("signature-"), "{output}");
        }
    }
}

fn read_transcript() -> Vec<Value> {
    let records = parse_lines(include_str!("claude_code.jsonl"));
    records.iter().map(|record| record["line"].clone()).collect()
}

#[test]
fn claude_code_window_holds_whole_responses() {
    let lines = read_transcript();
    let link_ids: Vec<_> = (1..20).map(|number| format!("\"id\":\"msg_{number}\"")).collect();
    let is_response = |index: &usize| lines[*index]["type"] == "assistant";
    for pinned_index in (0..lines.len()).filter(is_response).map(Some).chain([None]) {
        check_links(&lines, pinned_index, &link_ids, |history, seqs| {
            let window = history.get_items(seqs);
            if window.iter().any(|line| line["message"]["model"] == "mock") {
                assert_eq!((claude_code::FORMAT.validate_input)(&window), Ok(()), "{seqs:?}");
            }
        });
    }
}

#[test]
fn claude_code_line_costs_tokens_only_if_it_was_sent() {
    for record in parse_lines(include_str!("claude_code.jsonl")) {
        let tokens = estimate_tokens(&record["line"].to_string());
        assert_eq!(record["is_sent"], tokens > 0, "{record}");
    }
}

#[test]
fn claude_code_window_starts_at_last_compact_boundary() {
    let (mut history, mut boundary_seq) = (TestHistory::default(), 1);
    for line in [read_transcript(), read_transcript()].concat() {
        if line["subtype"] == "compact_boundary" {
            boundary_seq = history.len() + 1;
        }
        history.append_items([line]);
        history.unloaded_count = boundary_seq - 1;
        for budget in [Budget::default(), limit_entries(500), limit_tokens(100_000)] {
            let seqs = history.select_window(budget).seqs;
            assert_eq!(seqs, Vec::from_iter(boundary_seq..=history.len()));
        }
        history.unloaded_count = 0;
        for budget in (1..60).map(limit_entries).chain((1..20).map(|n| limit_tokens(n * 20))) {
            assert!(history.select_window(budget).seqs[0] >= boundary_seq, "{budget:?}");
        }
    }
    assert!(boundary_seq > 1);
}
