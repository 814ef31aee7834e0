//! Context windows: loading as much of a history as the core's selection requires.

use std::cell::Cell;
use std::sync::Arc;

use agemem_core::cursor::PinCounts;
use agemem_core::window::{self, Budget, EntryRef, History, Pin, Selection};

use super::read::TailReader;
use super::{Level, Session};
use crate::local::PinnedEntries;
use crate::metrics::Operation;
use crate::model::{EntryBody, Tail};
use crate::store::EntrySelection;
use crate::{Cursor, Error, Result};

/// A longer run of leading instructions, or a longer summary, is not pinned beyond this or at all.
const MAX_PINNED_PREFIX: u64 = 1000;
/// A call that a binding polls on its event loop moves to the runtime's thread when it yields.
const MAX_PARSED_BYTES_WITHOUT_YIELD: usize = 512 << 10;

/// The part of a history to send to a model.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// The history that it ends.
    pub cursor: Cursor,
    /// Its entries' exact bytes, oldest first.
    pub entries: Vec<EntryBody>,
    /// Their tokens, as given or estimated.
    pub tokens: u64,
    /// Whether it exceeds the budget, because no smaller window is valid.
    pub over_budget: bool,
    /// The lowest seq of the tail that was loaded to select it.
    pub(crate) first_loaded_seq: u64,
    /// The seq of each entry.
    seqs: Vec<u64>,
    /// The indexes of the entries that hold signed reasoning from under another prefix.
    stale_reasoning_indexes: Vec<usize>,
}

impl Window {
    /// The entries to send: `entries` without the signed reasoning that the provider would reject.
    pub fn get_model_input(&self) -> Vec<EntryBody> {
        (0..self.entries.len()).filter_map(|index| self.get_input(index)).collect()
    }

    fn get_input(&self, index: usize) -> Option<EntryBody> {
        let entry = &self.entries[index];
        match self.stale_reasoning_indexes.binary_search(&index) {
            Ok(_) => window::remove_signed_reasoning(entry).map(|body| EntryBody::new(&body)),
            Err(_) => Some(entry.clone()),
        }
    }

    /// The seqs from the last `input_count` entries of the model input on, newest first.
    pub(super) fn list_newest_seqs(&self, input_count: usize) -> Vec<u64> {
        let inputs = (0..self.entries.len()).rev().filter(|index| self.get_input(*index).is_some());
        let first_index = inputs.take(input_count).last().unwrap_or(self.entries.len());
        self.seqs[first_index..].iter().rev().copied().collect()
    }
}

struct LoadedHistory<'a> {
    tail: &'a Tail,
    pinned: &'a PinnedEntries,
    pin_counts: PinCounts,
    /// Whether an entry was parsed, which the local cache must count.
    has_parsed: Cell<bool>,
    /// The lowest seq that the selection has asked for, apart from those of `pinned`.
    first_read_seq: Cell<u64>,
}

impl LoadedHistory<'_> {
    fn find_pinned(&self, seq: u64) -> Option<&(u64, bool, EntryBody)> {
        let entries = &self.pinned.entries;
        entries.binary_search_by_key(&seq, |(seq, ..)| *seq).ok().map(|index| &entries[index])
    }

    fn get_body(&self, seq: u64) -> &EntryBody {
        match seq.checked_sub(self.tail.get_first_seq()) {
            Some(index) => &self.tail.entries[index as usize],
            None => &self.find_pinned(seq).expect("an entry before the tail is pinned").2,
        }
    }

    fn to_window(&self, selection: Selection) -> Window {
        let find_index = |seq| selection.seqs.binary_search(seq).ok();
        let mut stale_reasoning_indexes: Vec<_> =
            selection.stale_reasoning_seqs.iter().filter_map(find_index).collect();
        stale_reasoning_indexes.sort_unstable();
        Window {
            cursor: self.tail.cursor.clone(),
            entries: selection.seqs.iter().map(|seq| self.get_body(*seq).clone()).collect(),
            tokens: selection.tokens,
            over_budget: selection.over_budget,
            first_loaded_seq: self.tail.get_first_seq(),
            stale_reasoning_indexes,
            seqs: selection.seqs,
        }
    }
}

impl History for LoadedHistory<'_> {
    fn len(&self) -> u64 {
        self.tail.cursor.seq()
    }

    fn first_loaded_seq(&self) -> u64 {
        self.tail.get_first_seq()
    }

    fn get_entry(&self, seq: u64) -> EntryRef<'_> {
        let (body, pin) = (
            self.get_body(seq),
            match self.find_pinned(seq) {
                Some((_, true, _)) => Pin::Pinned,
                Some(_) if seq <= self.pin_counts.summary => Pin::Summary,
                Some(_) => Pin::None,
                None => {
                    self.first_read_seq.update(|first_seq| first_seq.min(seq));
                    Pin::None
                }
            },
        );
        self.has_parsed.set(self.has_parsed.get() || !body.has_info());
        let info = body.get_info();
        EntryRef {
            seq,
            tokens: body.get_token_count().flatten().unwrap_or_else(|| info.estimated_tokens()),
            pin,
            info,
        }
    }

    fn get_pinned_entries(&self) -> Vec<EntryRef<'_>> {
        self.pinned.entries.iter().map(|(seq, ..)| self.get_entry(*seq)).collect()
    }

    fn last_rewritten_seq(&self) -> u64 {
        self.pin_counts.rewritten
    }
}

fn count_leading_instructions<'a>(entries: impl Iterator<Item = &'a EntryBody>) -> u64 {
    entries
        .take(MAX_PINNED_PREFIX as usize)
        .take_while(|entry| entry.get_info().is_instruction())
        .count() as u64
}

/// How many entries a window of `budget` usually requires.
fn estimate_entry_count(budget: Budget) -> usize {
    let by_entries = budget.max_entries.map(|max_entries| max_entries.saturating_add(16));
    let by_tokens = budget.max_tokens.map(|max_tokens| (max_tokens / 128).clamp(32, 512));
    by_entries.into_iter().chain(by_tokens).min().map_or(usize::MAX, |count| count as usize)
}

impl Session {
    /// Valid model input within `budget`: the pinned entries, the user message that opened the turn
    /// in which the window starts, and the newest entries that fit. Its start moves in steps.
    pub async fn window(&self, budget: Budget, mut level: Level) -> Result<Window> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Window);
        loop {
            match self.read_window(budget, &level).await {
                // The history was rewritten between two statements of this read.
                Err(Error::HistoryGone) if !matches!(level, Level::At(_)) => level = Level::Strict,
                result => return result,
            }
        }
    }

    async fn read_window(&self, budget: Budget, level: &Level) -> Result<Window> {
        let predicted_count = self.get_shared().local.predict_window_entry_count(&self.target.key);
        let mut limit = estimate_entry_count(budget).max(predicted_count);
        let (mut reader, mut tail) = TailReader::read_tail(self, limit, level).await?;
        let mut pin_counts = tail.cursor.get_pin_counts();
        if pin_counts.summary > MAX_PINNED_PREFIX {
            pin_counts.summary = 0;
        }
        let pinned = self.load_pinned_entries(&tail, pin_counts).await?;
        loop {
            self.load_token_counts(&tail).await?;
            let unparsed_entries = tail.entries.iter().filter(|entry| !entry.has_info());
            if unparsed_entries.map(|entry| entry.len()).sum::<usize>()
                > MAX_PARSED_BYTES_WITHOUT_YIELD
            {
                tokio::task::yield_now().await;
            }
            if let Some(window) = self.select_window(&tail, &pinned, pin_counts, budget) {
                reader.record_tier();
                return Ok(window);
            }
            limit = limit.saturating_mul(2);
            tail = Box::pin(reader.add_older_entries(tail, limit)).await?;
        }
    }

    /// `None` if the window requires entries that precede `tail`.
    fn select_window(
        &self,
        tail: &Tail,
        pinned: &PinnedEntries,
        pin_counts: PinCounts,
        budget: Budget,
    ) -> Option<Window> {
        let end_seq = tail.cursor.seq() + 1;
        let history = LoadedHistory {
            tail,
            pinned,
            pin_counts,
            has_parsed: Cell::new(false),
            first_read_seq: Cell::new(end_seq),
        };
        let selection = window::select_window(&history, budget);
        if history.has_parsed.get() {
            self.record_decoded(tail.get_first_seq());
        }
        let window = history.to_window(selection?);
        let entry_count = (end_seq - history.first_read_seq.get()) as usize;
        self.get_shared().local.set_window_entry_count(&self.target.key, entry_count);
        Some(window)
    }

    /// Counts that writers gave are not in Redis. The cursor says whether there are any.
    async fn load_token_counts(&self, tail: &Tail) -> Result<()> {
        if !tail.cursor.has_token_counts() {
            return Ok(());
        }
        let unknown = (tail.get_first_seq() as i64..)
            .zip(&tail.entries)
            .filter(|(_, entry)| entry.get_token_count().is_none());
        let (seqs, entries): (Vec<_>, Vec<_>) = unknown.unzip();
        if !seqs.is_empty() {
            let counts = Box::pin(self.get_shared().store.read_entries(
                &self.target,
                &tail.cursor,
                &seqs,
                EntrySelection::TokenCounts,
            ))
            .await?;
            entries.into_iter().zip(counts).for_each(|(entry, count)| {
                entry.set_token_count(count.body.get_token_count().flatten())
            });
        }
        Ok(())
    }

    /// The leading instructions, the summary and the pinned entries of the history that `tail` ends.
    async fn load_pinned_entries(
        &self,
        tail: &Tail,
        pin_counts: PinCounts,
    ) -> Result<Arc<PinnedEntries>> {
        let (shared, cursor) = (self.get_shared(), &tail.cursor);
        let count_pinned = |pinned: &PinnedEntries| {
            pinned.entries.iter().filter(|(_, is_pinned, _)| *is_pinned).count() as u64
        };
        if let Some(pinned) = shared
            .local
            .get_pinned(&self.target.key, cursor)
            .filter(|pinned| count_pinned(pinned) == pin_counts.pinned)
        {
            return Ok(pinned);
        }

        let (mut entries, mut prefix_length) = (Vec::new(), pin_counts.summary + 4);
        let instruction_count = if tail.get_first_seq() == 1 && pin_counts.pinned == 0 {
            let prefix = tail.entries.iter().take(MAX_PINNED_PREFIX as usize);
            entries.extend((1..).zip(prefix).map(|(seq, body)| (seq, false, body.clone())));
            self.load_token_counts(tail).await?;
            count_leading_instructions(tail.entries.iter())
        } else {
            loop {
                let seqs: Vec<_> = (1..=prefix_length as i64).collect();
                let selected = Box::pin(shared.store.read_entries(
                    &self.target,
                    cursor,
                    &seqs,
                    EntrySelection::BodiesWithPinned,
                ))
                .await?;
                entries = selected
                    .into_iter()
                    .map(|entry| (entry.seq, entry.is_pinned, entry.body))
                    .collect();
                let prefix = entries.iter().take(prefix_length as usize).map(|(_, _, body)| body);
                match count_leading_instructions(prefix) {
                    count if count < prefix_length => break count,
                    _ => prefix_length *= 4,
                }
            }
        };
        entries.retain(|(seq, is_pinned, _)| {
            *is_pinned || *seq <= instruction_count.max(pin_counts.summary)
        });
        let pinned = Arc::new(PinnedEntries { cursor: cursor.clone(), entries });
        // While the history holds nothing but instructions, an append may extend their run.
        if instruction_count < cursor.seq() {
            shared.local.store_pinned(&self.target.key, pinned.clone());
        }
        self.record_decoded(tail.get_first_seq());
        Ok(pinned)
    }
}
