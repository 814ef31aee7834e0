//! Properties of every window, checked on seeded histories in every format.

use agemem_core::window::{Budget, History, Pin, Selection, select_window};
use fastrand::Rng;

use crate::conversation::{Event, TurnEnd, generate_events};
use crate::formats::{self, Format, test_formats};
use crate::history::{TestHistory, limit_entries, limit_tokens};

const SEED_COUNT: u64 = 6;

/// Calls `check` after each event of seeded histories, once they have a user message. An entry is
/// pinned with `pin_probability`, unless it is a reminder or of an unknown type: those are pinned
/// without the neighbours that a provider may require.
fn visit_histories(
    format: &Format,
    pin_probability: f64,
    mut check: impl FnMut(&mut TestHistory, &mut Rng),
) {
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let (mut history, mut has_user_message) = (TestHistory::default(), false);
        for event in generate_events(&mut rng, 6, TurnEnd::Any) {
            for item in (format.encode_event)(&event) {
                let is_pinned = rng.f64() < pin_probability
                    && !matches!(event, Event::Reminder(_))
                    && item["type"] != "future_item";
                history.append_entry(item, if is_pinned { Pin::Pinned } else { Pin::None });
            }
            has_user_message |= matches!(event, Event::User(_));
            if has_user_message {
                let items: Vec<_> = history.items.iter().collect();
                assert_eq!((format.validate_input)(&items), Ok(()), "seed={seed}");
                check(&mut history, &mut rng);
            }
        }
    }
}

/// Every limit on entries that cuts the history, and a sample of limits on tokens and on both.
fn generate_budgets(history: &TestHistory, rng: &mut Rng) -> Vec<Budget> {
    let mut budgets: Vec<_> = (1..=history.len()).map(limit_entries).collect();
    for max_tokens in [20, 100, 300, 600, 1200, 3000].map(|bound| rng.u64(1..bound)) {
        budgets.push(limit_tokens(max_tokens));
        budgets.push(Budget { max_entries: Some(rng.u64(1..30)), ..limit_tokens(max_tokens) });
    }
    budgets
}

fn format_failure(history: &TestHistory, budget: Budget, window: &Selection) -> String {
    let pinned_seqs: Vec<_> = history.get_pinned_entries().iter().map(|entry| entry.seq).collect();
    let lines: String = (history.items.iter().zip(1..))
        .map(|(item, seq)| format!("{seq} {}\n", item.to_string().replace("word ", "")))
        .collect();
    format!("{budget:?}\n{window:?}\npinned_seqs={pinned_seqs:?}\n{lines}")
}

fn check_windows(format: &Format, pin_probability: f64) {
    visit_histories(format, pin_probability, |history, rng| {
        let smallest = history.select_window(limit_entries(1));
        let mut valid_seqs = Vec::new();
        for budget in generate_budgets(history, rng) {
            let window = history.select_window(budget);
            let describe = || format_failure(history, budget, &window);
            let seqs = &window.seqs;
            if *seqs != valid_seqs {
                let validation = (format.validate_input)(&history.get_items(seqs));
                assert_eq!(validation, Ok(()), "{}", describe());
                valid_seqs.clone_from(seqs);
            }
            assert!(seqs.is_sorted_by(|seq, next| seq < next), "{}", describe());
            assert_eq!(seqs.last(), Some(&history.len()), "{}", describe());
            let pinned = history.get_pinned_entries();
            assert!(pinned.iter().all(|entry| seqs.contains(&entry.seq)), "{}", describe());

            let tokens = seqs.iter().map(|seq| u64::from(history.get_entry(*seq).tokens)).sum();
            let fits = fits_budget(&window, budget);
            assert_eq!((window.tokens, window.over_budget), (tokens, !fits), "{}", describe());
            assert!(fits || !fits_budget(&smallest, budget), "{}", describe());
            if budget == limit_entries(history.len()) {
                assert_eq!(seqs.len(), history.items.len(), "{}", describe());
            }
        }
    });
}

fn fits_budget(window: &Selection, budget: Budget) -> bool {
    budget.max_tokens.is_none_or(|limit| window.tokens <= limit)
        && budget.max_entries.is_none_or(|limit| window.seqs.len() as u64 <= limit)
}

fn check_partial_loads(format: &Format) {
    let mut partial_selection_count = 0;
    visit_histories(format, 0.02, |history, rng| {
        for budget in [limit_entries(rng.u64(1..16)), limit_tokens(rng.u64(1..500))] {
            let expected = history.select_window(budget);
            for unloaded_count in 1..=history.len() {
                history.unloaded_count = unloaded_count;
                if let Some(window) = select_window(history, budget) {
                    assert_eq!(window, expected, "unloaded_count={unloaded_count}");
                    partial_selection_count += 1;
                }
            }
            history.unloaded_count = 0;
        }
    });
    assert!(partial_selection_count > 100, "only {partial_selection_count} partial loads sufficed");
}

/// Without this, a validator that accepts everything would pass the other tests.
fn check_validator(format: &Format) {
    let mut rng = Rng::with_seed(1);
    let events = generate_events(&mut rng, 12, TurnEnd::FinalResponse);
    let encode_events =
        |events: &[Event]| -> Vec<_> { events.iter().flat_map(format.encode_event).collect() };
    for (index, event) in events.iter().enumerate() {
        let has_later_turn = events[index..].iter().any(|event| matches!(event, Event::User(_)));
        let items = match event {
            Event::Response(_) => encode_events(&events[index..]),
            Event::Results(..) if has_later_turn => {
                [encode_events(&events[..index]), encode_events(&events[index + 1..])].concat()
            }
            _ => continue,
        };
        assert!((format.validate_input)(&items.iter().collect::<Vec<_>>()).is_err(), "{event:?}");
    }
}

test_formats!(every_window_is_valid, |format| check_windows(format, 0.0), all);
test_formats!(every_window_with_pins_is_valid, |format| check_windows(format, 0.06), all);
test_formats!(window_is_independent_of_loaded_range, check_partial_loads, all);
test_formats!(validator_rejects_arbitrary_cuts, check_validator, all);

#[test]
fn window_preserves_alternating_roles() {
    for (seed, pin_probability) in (0..SEED_COUNT * 3).zip([0.0, 0.1, 0.3].into_iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let mut history = TestHistory::default();
        let events = generate_events(&mut rng, 8, TurnEnd::FinalResponse);
        for item in events.iter().flat_map(formats::bedrock::FORMAT.encode_event) {
            let pin = if rng.f64() < pin_probability { Pin::Pinned } else { Pin::None };
            let is_summary = history.is_empty() && seed % 2 == 1;
            history.append_entry(item, if is_summary { Pin::Summary } else { pin });
            for budget in generate_budgets(&history, &mut rng) {
                let window = history.select_window(budget);
                let roles = ["user", "assistant"].into_iter().cycle();
                let mut items = history.get_items(&window.seqs).into_iter().zip(roles);
                let is_alternating = items.all(|(item, role)| item["role"] == role);
                assert!(is_alternating, "{}", format_failure(&history, budget, &window));
            }
        }
    }
}
