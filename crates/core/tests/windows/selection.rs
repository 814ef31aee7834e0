//! Which entries a window holds, case by case.

use agemem_core::window::{Budget, History, Pin, Selection, select_window_of};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::conversation::{TurnEnd, generate_events};
use crate::formats::{Format, test_formats};
use crate::history::{TestHistory, limit_entries, limit_tokens};

fn make_message(role: &str, word_count: usize) -> Value {
    json!({"role": role, "content": "word ".repeat(word_count)})
}

fn make_turns(turn_count: usize) -> impl Iterator<Item = Value> {
    (0..turn_count).flat_map(|_| [make_message("user", 10), make_message("assistant", 10)])
}

fn make_tool_step(id: &str, word_count: usize) -> [Value; 2] {
    [
        json!({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}),
        json!({
            "type": "function_call_output",
            "call_id": id,
            "output": "word ".repeat(word_count),
        }),
    ]
}

#[test]
fn window_omits_result_with_its_call() {
    let mut history = TestHistory::from_iter([make_message("user", 1)]);
    history.append_items(make_tool_step("a", 1));
    history.append_items([make_message("assistant", 1)]);
    let window = history.select_window(limit_entries(2));
    assert_eq!((window.seqs, window.over_budget), (vec![1, 4], false));
}

#[test]
fn window_of_plain_turns_starts_at_turn_boundary() {
    let mut history = TestHistory::default();
    for item in make_turns(30) {
        history.append_items([item]);
        let seqs = history.select_window(limit_entries(10)).seqs;
        assert_eq!(seqs[0] % 2, 1, "{seqs:?}");
        assert_eq!(seqs, Vec::from_iter(seqs[0]..=history.len()));
        assert!(seqs.len() as u64 >= history.len().min(5), "{seqs:?}");
    }
}

#[test]
fn window_keeps_leading_instructions_only() {
    let mut history =
        TestHistory::from_iter([make_message("system", 5), make_message("developer", 5)]);
    history.append_items(make_turns(1).chain([make_message("system", 5)]).chain(make_turns(30)));
    let seqs = history.select_window(limit_entries(10)).seqs;
    assert!(seqs.starts_with(&[1, 2]) && seqs[2] > 50 && seqs.len() <= 10, "{seqs:?}");
}

#[test]
fn window_keeps_summary_unless_it_fills_the_budget() {
    let mut history = TestHistory::default();
    history.append_entry(make_message("user", 100), Pin::Summary);
    history.append_items(make_turns(30));
    let summary_tokens = u64::from(history.get_entry(1).tokens);
    let turn_tokens = 2 * u64::from(history.get_entry(2).tokens);
    for spare_tokens in 1..3 * summary_tokens {
        let window = history.select_window(limit_tokens(summary_tokens + spare_tokens));
        assert!(window.seqs.starts_with(&[1]) && window.seqs.ends_with(&[60, 61]), "{window:?}");
        assert_eq!(window.over_budget, spare_tokens < turn_tokens, "{window:?}");
    }
    assert!(history.select_window(limit_tokens(summary_tokens)).seqs[0] > 1);
}

#[test]
fn pinned_result_keeps_its_call_and_user_message() {
    let mut history = TestHistory::from_iter(make_turns(1).chain([make_message("user", 1)]));
    let [call, result] = make_tool_step("a", 1);
    history.append_entry(call, Pin::None);
    history.append_entry(result, Pin::Pinned);
    history.append_items([make_message("assistant", 1)].into_iter().chain(make_turns(30)));
    let seqs = history.select_window(limit_entries(10)).seqs;
    assert!(seqs.starts_with(&[3, 4, 5]) && seqs[3] > 50, "{seqs:?}");
}

#[test]
fn oversized_entry_keeps_current_question() {
    let unknown = json!({"type": "future_item", "text": "word ".repeat(20_000)});
    for (items, expected_seqs) in
        [(make_tool_step("a", 20_000).to_vec(), &[5, 6, 7][..]), (vec![unknown], &[5, 6])]
    {
        let history: TestHistory =
            make_turns(2).chain([make_message("user", 5)]).chain(items).collect();
        let window = history.select_window(limit_tokens(8000));
        assert_eq!((&*window.seqs, window.over_budget), (expected_seqs, true));
    }
}

#[test]
fn trailing_instruction_never_displaces_newest_result() {
    let mut history =
        TestHistory::from_iter([make_message("system", 500), make_message("user", 1)]);
    history.append_items(make_tool_step("a", 1).into_iter().chain(make_tool_step("b", 1)));
    history.append_items([make_message("developer", 5)]);
    assert_eq!(history.select_window(limit_tokens(100)).seqs, [1, 2, 5, 6, 7]);
}

#[test]
fn large_image_keeps_history() {
    let url = format!("data:image/png;base64,{}", "iVBORw0K".repeat(25_000));
    let image = json!({"role": "user", "content": [{"type": "input_image", "image_url": url}]});
    let history: TestHistory = make_turns(20).chain([image]).collect();
    assert_eq!(history.select_window(limit_tokens(8000)).seqs.len(), 41);
}

#[test]
fn unmatched_results_and_unknown_items_never_shrink_window() {
    let [_, orphan] = make_tool_step("missing", 1);
    for items in [
        vec![orphan],
        vec![json!({"role": "function", "name": "f", "content": "x"})],
        vec![
            json!({
                "type": "tool_search_call",
                "call_id": null,
                "execution": "server",
                "arguments": {},
            }),
            json!({
                "type": "tool_search_output",
                "call_id": null,
                "execution": "server",
                "tools": [],
            }),
        ],
        vec![
            json!({"type": "program", "call_id": "p", "code": "1"}),
            json!({"type": "program_output", "call_id": "p", "result": "1"}),
        ],
        vec![json!({"type": "future_output", "call_id": "missing"})],
        vec![json!({"type": "future_item"}), json!(42)],
    ] {
        for later_turn_count in 0..12 {
            let build_history = |items: Vec<Value>| -> TestHistory {
                let question = [make_message("user", 1)];
                make_turns(20)
                    .chain(question)
                    .chain(items)
                    .chain(make_turns(later_turn_count))
                    .collect()
            };
            let history = build_history(items.clone());
            let baseline = build_history(vec![make_message("assistant", 1); items.len()]);
            assert_eq!(history.select_window(limit_entries(100)).seqs.len(), history.items.len());
            for budget in [10, 20, 41].map(limit_entries) {
                let [window, expected] =
                    [&history, &baseline].map(|history| history.select_window(budget));
                assert!(
                    window.seqs.len() + 1 >= expected.seqs.len(),
                    "{items:?} {window:?} {expected:?}"
                );
            }
        }
    }
}

#[test]
fn application_data_fills_half_to_all_of_the_budget() {
    let mut history = TestHistory::default();
    for index in 0..200 {
        history.append_items([json!({"index": index})]);
        let entry_count = history.select_window(limit_entries(20)).seqs.len() as u64;
        assert!((history.len().min(10)..=20).contains(&entry_count), "index={index}");
    }
}

#[test]
fn budget_without_limits_selects_all_and_zero_selects_nothing() {
    let history: TestHistory = make_turns(3).collect();
    assert_eq!(history.select_window(Budget::default()).seqs, [1, 2, 3, 4, 5, 6]);
    assert_eq!(history.select_window(limit_tokens(u64::MAX)).seqs.len(), 6);
    assert_eq!(history.select_window(limit_entries(0)), Selection::default());
    assert_eq!(history.select_window(limit_tokens(0)), Selection::default());
    assert_eq!(TestHistory::default().select_window(limit_entries(5)), Selection::default());
}

#[test]
fn select_window_of_prefers_given_token_counts() {
    let bodies: Vec<_> = make_turns(2).map(|item| item.to_string()).collect();
    let bodies: Vec<_> = bodies.iter().map(String::as_bytes).collect();
    assert_eq!(select_window_of(&bodies, None, limit_tokens(100)).seqs, [1, 2, 3, 4]);
    let window = select_window_of(&bodies, Some(&[90, 90, 40, 30]), limit_tokens(100));
    assert_eq!((window.seqs, window.tokens), (vec![3, 4], 70));
}

#[test]
fn read_count_is_independent_of_history_length() {
    let count_reads = |turn_count| {
        let mut history = TestHistory::from_iter([make_message("system", 5)]);
        history.append_entry(make_message("user", 5), Pin::Summary);
        history.append_entry(make_message("user", 5), Pin::Pinned);
        history.append_items(make_turns(turn_count));
        history.unloaded_count = history.len() - 60;
        assert!(history.select_window(limit_entries(43)).seqs.starts_with(&[1, 2, 3]));
        history.read_count.get()
    };
    assert_eq!(count_reads(100), count_reads(5100));
}

fn check_start_stability(format: &Format) {
    let events = generate_events(&mut Rng::with_seed(7), 150, TurnEnd::Any);
    for budget in [limit_entries(50), limit_tokens(3000)] {
        let (mut history, mut previous_seqs, mut move_count) = (TestHistory::default(), vec![], 0);
        for item in events.iter().flat_map(format.encode_event) {
            history.append_items([item]);
            let seqs = history.select_window(budget).seqs;
            move_count += u64::from(!seqs.starts_with(&previous_seqs));
            previous_seqs = seqs;
        }
        let append_count = history.len();
        assert!(
            (1..=append_count / 20).contains(&move_count),
            "{budget:?}: {move_count} of {append_count}"
        );
    }
}

test_formats!(start_holds_on_95_percent_of_appends, check_start_stability, all);
