//! Windows through the client equal the core's selection over the whole history.

use agemem_client::Level::{At, Cached, Strict};
use agemem_client::{Budget, NewEntry, PageRange, Session};
use agemem_core::window::{
    EntryInfo, EntryRef, History, Pin, remove_signed_reasoning, select_window,
};
use fastrand::Rng;
use serde_json::json;

use crate::{Stores, flush_writes, open_session};

const fn limit_tokens(max_tokens: u64) -> Budget {
    Budget { max_tokens: Some(max_tokens), max_entries: None }
}

const fn limit_entries(max_entries: u64) -> Budget {
    Budget { max_tokens: None, max_entries: Some(max_entries) }
}

/// What a session should hold, kept apart from the client.
#[derive(Default)]
struct ModelHistory {
    entries: Vec<(NewEntry, Pin, EntryInfo)>,
    rewritten_seq: u64,
}

impl History for ModelHistory {
    fn len(&self) -> u64 {
        self.entries.len() as u64
    }

    fn first_loaded_seq(&self) -> u64 {
        1
    }

    fn get_entry(&self, seq: u64) -> EntryRef<'_> {
        let (entry, pin, info) = &self.entries[seq as usize - 1];
        EntryRef { seq, tokens: entry.tokens.unwrap_or(info.estimated_tokens()), pin: *pin, info }
    }

    fn get_pinned_entries(&self) -> Vec<EntryRef<'_>> {
        let leading_count =
            self.entries.iter().take_while(|(.., info)| info.is_instruction()).count();
        let entries = (1..=self.len()).map(|seq| self.get_entry(seq));
        entries
            .filter(|entry| entry.seq <= leading_count as u64 || entry.pin != Pin::None)
            .collect()
    }

    fn last_rewritten_seq(&self) -> u64 {
        self.rewritten_seq
    }
}

impl ModelHistory {
    fn splice_entries(
        &mut self,
        range: std::ops::Range<usize>,
        entries: Vec<NewEntry>,
        default_pin: Pin,
    ) {
        let parse_entry = |entry: NewEntry| {
            let (pin, info) = (
                if entry.pinned { Pin::Pinned } else { default_pin },
                EntryInfo::parse(entry.get_body()),
            );
            (entry, pin, info)
        };
        self.entries.splice(range, entries.into_iter().map(parse_entry));
    }

    async fn append_entries(&mut self, session: &Session, entries: Vec<NewEntry>) {
        session.append(entries.clone()).await.unwrap();
        self.splice_entries(self.entries.len()..self.entries.len(), entries, Pin::None);
    }
}

struct EntryGenerator {
    rng: Rng,
    has_token_counts: bool,
    has_pins: bool,
}

impl EntryGenerator {
    fn build_entry(&mut self, body: serde_json::Value) -> NewEntry {
        let mut entry = NewEntry::new(body.to_string());
        entry.tokens = (self.has_token_counts && self.rng.bool()).then(|| self.rng.u32(..200));
        entry.pinned = self.has_pins && self.rng.usize(..40) == 0;
        entry
    }

    fn generate_messages(&mut self, role: &str, count: usize) -> Vec<NewEntry> {
        let generate_message = |_| {
            // A credential makes the entry a hole in Redis.
            let credential = if self.rng.usize(..30) == 0 {
                format!("ghp_{}", "a1".repeat(18))
            } else {
                String::new()
            };
            let content = format!(
                "{} {}{credential}",
                self.rng.u32(..),
                "word ".repeat(self.rng.usize(..30))
            );
            self.build_entry(json!({"role": role, "content": content}))
        };
        (0..count).map(generate_message).collect()
    }

    fn generate_turn(&mut self) -> Vec<NewEntry> {
        let mut entries = self.generate_messages("user", 1);
        for _ in 0..[0, 0, 1, 2, 20][self.rng.usize(..5)] {
            let id = self.rng.u64(..).to_string();
            let thinking = json!({"type": "thinking", "thinking": "plan", "signature": id});
            let call = json!({"type": "tool_use", "id": id, "name": "search", "input": {}});
            let result = json!({"type": "tool_result", "tool_use_id": id, "content": "found"});
            entries
                .push(self.build_entry(json!({"role": "assistant", "content": [thinking, call]})));
            entries.push(self.build_entry(json!({"role": "user", "content": [result]})));
        }
        entries.extend(self.generate_messages("assistant", 1));
        entries
    }
}

#[tokio::test]
async fn window_equals_the_selection_over_the_whole_history_at_every_level_and_tier() {
    let stores = Stores::new();
    let clients = [
        stores.connect_client().await,
        stores.connect_client().await,
        stores.connect_without_local_cache().await,
        stores.connect_without_redis().await,
    ];
    for seed in 0..8 {
        let sessions = clients.each_ref().map(|client| client.session(&seed.to_string()).unwrap());
        let mut generator = EntryGenerator {
            rng: Rng::with_seed(seed),
            has_token_counts: seed % 2 == 1,
            has_pins: seed % 4 >= 2,
        };
        let (mut rng, mut model, writer) =
            (Rng::with_seed(seed + 100), ModelHistory::default(), &sessions[0]);
        for step in 0..20 {
            match rng.usize(..10) {
                _ if step < 2 => {
                    model
                        .append_entries(
                            writer,
                            generator.generate_messages("system", seed as usize % 5),
                        )
                        .await
                }
                0 if model.len() > 0 => {
                    let range = PageRange {
                        after: rng.u64(..model.len()),
                        limit: 1,
                        ..PageRange::default()
                    };
                    let upto = writer.page(&range).await.unwrap().entries.remove(0).cursor;
                    let summary = generator
                        .generate_messages(["user", "system"][rng.usize(..2)], rng.usize(..4));
                    writer.replace(&upto, summary.clone()).await.unwrap();
                    model.splice_entries(0..upto.seq() as usize, summary, Pin::Summary);
                    model.rewritten_seq = model.len();
                }
                1 => {
                    writer.pop().await.unwrap();
                    model.entries.pop();
                    model.rewritten_seq = model.rewritten_seq.min(model.len());
                }
                turn_count => {
                    let entries =
                        (0..turn_count / 2).flat_map(|_| generator.generate_turn()).collect();
                    model.append_entries(writer, entries).await;
                }
            }
            flush_writes(&clients[0]).await;
            if rng.usize(..6) == 0 {
                stores.redis.connect().run("FLUSHALL");
            }
            let cursor = writer.cursor().await.unwrap();
            for (index, session) in sessions.iter().enumerate() {
                let budget = match rng.usize(..5) {
                    0 | 1 => limit_tokens(rng.u64(..3000)),
                    2 | 3 => limit_entries(rng.u64(..40)),
                    _ => Budget {
                        max_tokens: rng.bool().then_some(1500),
                        max_entries: rng.bool().then_some(25),
                    },
                };
                let level = [Strict, Cached, At(cursor.clone())][rng.usize(..3)].clone();
                let context =
                    format!("seed={seed} step={step} client={index} {budget:?} {level:?}");
                let (window, expected) = (
                    session.window(budget, level).await.unwrap(),
                    select_window(&model, budget).unwrap(),
                );
                let get_body = |seq: &u64| model.entries[*seq as usize - 1].0.get_body();
                assert!(
                    window.entries.iter().eq(expected
                        .seqs
                        .iter()
                        .map(get_body)
                        .collect::<Vec<_>>()
                        .iter()),
                    "{context}"
                );
                assert_eq!(
                    (window.tokens, window.over_budget, &window.cursor),
                    (expected.tokens, expected.over_budget, &cursor),
                    "{context}"
                );
                let get_input = |seq| match expected.stale_reasoning_seqs.contains(seq) {
                    true => remove_signed_reasoning(get_body(seq)),
                    false => Some(get_body(seq).to_vec()),
                };
                assert!(
                    window.get_model_input()
                        == expected.seqs.iter().filter_map(get_input).collect::<Vec<_>>(),
                    "{context}"
                );
                flush_writes(&clients[index]).await;
            }
        }
    }
}

#[tokio::test]
async fn window_at_an_earlier_cursor_ignores_later_pins() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    let build_entry = |seq: u32| {
        if seq % 50 == 3 {
            NewEntry::from(seq.to_string()).with_pin()
        } else {
            seq.to_string().into()
        }
    };
    let cursor = session.append((1..=50).map(build_entry)).await.unwrap();
    let earlier_window = session.window(limit_entries(6), Strict).await.unwrap();
    session.append((51..=100).map(build_entry)).await.unwrap();
    assert_eq!(session.window(limit_entries(6), Strict).await.unwrap().entries[..2], ["3", "53"]);
    assert_eq!(
        session.window(limit_entries(6), At(cursor)).await.unwrap().entries,
        earlier_window.entries
    );
}

#[tokio::test]
async fn window_uses_given_token_counts_and_extends_back_to_a_tool_call() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    session
        .append((1..=100).map(|seq| NewEntry::from(seq.to_string()).with_tokens(10)))
        .await
        .unwrap();
    let window = session.window(limit_tokens(500), Strict).await.unwrap();
    assert!((25..=50).contains(&window.entries.len()) && !window.over_budget);
    assert_eq!(window.tokens, 10 * window.entries.len() as u64);
    let (call, result) = (
        r#"{"type":"function_call","call_id":"a"}"#,
        r#"{"type":"function_call_output","call_id":"a"}"#,
    );
    session.append([&[call][..], &["0"; 30], &[result]].concat()).await.unwrap();
    let window = session.window(limit_entries(4), Strict).await.unwrap();
    assert_eq!(
        (&window.entries[0][..], window.entries.len(), window.over_budget),
        (call.as_bytes(), 32, true)
    );
}

/// The local cache counts every entry that is loaded, and again once it is parsed.
#[tokio::test]
async fn window_neither_loads_nor_parses_the_whole_history() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let session = open_session(&client);
    let build_message = |role, seq: usize| {
        NewEntry::new(json!({"role": role, "content": format!("message {seq}")}).to_string())
    };
    let mut entries: Vec<_> =
        (0..10_001).map(|index| build_message(["assistant", "user"][index % 2], index)).collect();
    (entries[0], entries[501].pinned) = (build_message("system", 0), true);
    session.append(entries.clone()).await.unwrap();

    let cold_window = session.window(limit_tokens(500), Strict).await.unwrap();
    assert_eq!(cold_window.entries[..2], [entries[0].get_body(), entries[501].get_body()]);
    let window_bytes = client.stats().local_cache_bytes;
    session.tail(usize::MAX, Strict).await.unwrap();
    let history_bytes = client.stats().local_cache_bytes;
    assert!(
        window_bytes * 10 < history_bytes,
        "window_bytes={window_bytes} history_bytes={history_bytes}"
    );
    assert_eq!(
        session.window(limit_tokens(500), Strict).await.unwrap().entries,
        cold_window.entries
    );
    assert!(client.stats().local_cache_bytes <= history_bytes + window_bytes);
}

#[tokio::test]
async fn window_in_a_growing_turn_rarely_reads_beyond_the_local_cache() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let session = open_session(&client);
    let build_message = |role| json!({"role": role, "content": "text"}).to_string();
    session.append((0..1000).map(|_| build_message("user"))).await.unwrap();
    for _ in 0..200 {
        session.append([build_message("assistant")]).await.unwrap();
        let window = session.window(limit_tokens(100), Strict).await.unwrap();
        assert!(window.entries.iter().any(|entry| *entry == build_message("user")));
    }
    assert!(client.stats().tails_from_local >= 195, "{:?}", client.stats());
}
