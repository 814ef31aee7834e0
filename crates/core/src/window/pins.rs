//! The entries that a window keeps wherever it starts.

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;

use super::budget::Size;
use super::history::get_loaded_entry;
use super::{Budget, EntryRef, History, MAX_LOOKBACK_ENTRIES, Pin};
use crate::formats::{ANONYMOUS_CALL_ID, Role};

pub(super) struct PinnedEntries<'a> {
    /// In ascending order of seq.
    pub(super) entries: Vec<EntryRef<'a>>,
    /// The size of `entries[..index]` at each index.
    prefix_sizes: Vec<Size>,
    /// The last seq of the newest group that was pinned through one of its entries, or 0.
    pub(super) last_extension_seq: u64,
}

impl<'a> PinnedEntries<'a> {
    /// Returns `None` if a pinned entry requires entries that are not loaded.
    pub(super) fn from_history(history: &'a impl History, budget: Budget) -> Option<Self> {
        let mut entries = history.get_pinned_entries();
        let summaries = entries.iter().filter(|entry| entry.pin == Pin::Summary);
        let summary_size = summaries.fold(Size::default(), |size, entry| size + (*entry).into());
        if budget.is_reached_by(summary_size) {
            let leading_count = (entries.iter().zip(1..))
                .take_while(|(entry, seq)| entry.seq == *seq && entry.info.is_instruction())
                .count();
            entries.retain(|entry| entry.pin != Pin::Summary || entry.seq <= leading_count as u64);
        }

        let mut required_seqs = Vec::new();
        let mut last_extension_seq = 0;
        for run in entries.chunk_by(|entry, next| entry.seq + 1 == next.seq) {
            if !is_self_contained(run) {
                let (first_seq, last_seq) = (run[0].seq, run[run.len() - 1].seq);
                let (turn_user_seq, seqs) = find_required_seqs(history, first_seq..=last_seq)?;
                last_extension_seq = *seqs.end();
                required_seqs.extend(turn_user_seq.into_iter().chain(seqs));
            }
        }
        insert_entries(&mut entries, history, required_seqs);

        let mut response_seqs = Vec::new();
        for run in entries.chunk_by(|entry, next| entry.seq + 1 == next.seq) {
            if let Some(last) = run.iter().rfind(|entry| entry.info.role != Role::Other)
                && last.info.requires_alternation
                && last.info.role != Role::Model
            {
                response_seqs.extend(find_final_response(history, run[run.len() - 1].seq)?);
            }
        }
        insert_entries(&mut entries, history, response_seqs);

        let mut prefix_sizes = Vec::with_capacity(entries.len() + 1);
        prefix_sizes.push(Size::default());
        for (index, entry) in entries.iter().enumerate() {
            prefix_sizes.push(prefix_sizes[index] + (*entry).into());
        }
        Some(Self { entries, prefix_sizes, last_extension_seq })
    }

    pub(super) fn contains_seq(&self, seq: u64) -> bool {
        self.entries.last().is_some_and(|last| seq <= last.seq)
            && self.entries.binary_search_by_key(&seq, |entry| entry.seq).is_ok()
    }

    /// The size of the pinned entries among the first `len` of the history.
    pub(super) fn get_size(&self, len: u64) -> Size {
        self.prefix_sizes[self.entries.partition_point(|entry| entry.seq <= len)]
    }
}

fn insert_entries<'a>(entries: &mut Vec<EntryRef<'a>>, history: &'a impl History, seqs: Vec<u64>) {
    entries.extend(seqs.into_iter().map(|seq| history.get_entry(seq)));
    entries.sort_by_key(|entry| entry.seq);
    entries.dedup_by_key(|entry| entry.seq);
}

/// The response that ends the turn of the entry at `seq`. It separates a pinned user-role message
/// from the next one in a window.
fn find_final_response(history: &impl History, seq: u64) -> Option<Option<u64>> {
    for next_seq in seq + 1..=history.len().min(seq + MAX_LOOKBACK_ENTRIES) {
        let info = get_loaded_entry(history, next_seq)?.info;
        match info.role {
            Role::User => break,
            Role::Model if !info.has_calls && info.result_ids.is_empty() => {
                return Some(Some(next_seq));
            }
            _ => {}
        }
    }
    Some(None)
}

/// Whether a run of consecutive entries is valid input without its neighbours.
fn is_self_contained(run: &[EntryRef]) -> bool {
    let mut messages = run.iter().filter(|entry| entry.info.role != Role::Other);
    let starts_turn = messages.clone().next().is_none_or(|first| first.info.role == Role::User);
    // Another entry with the id of the last response may follow.
    let last_response = messages.clone().rfind(|entry| entry.info.role != Role::Tool);
    let ends_response = last_response.is_none_or(|last| last.info.response_id.is_none())
        && messages
            .next_back()
            .is_none_or(|last| !last.info.has_calls && !last.info.is_reasoning_item);
    let refs = ToolCallRefs::from_entries(run.iter().copied());
    (starts_turn || run[0].seq == 1)
        && ends_response
        && refs.has_all_calls()
        && refs.has_all_results()
}

/// The call ids that a set of entries defines and uses.
#[derive(Default)]
struct ToolCallRefs {
    call_ids: FxHashSet<u64>,
    /// Those that a result answers or another call refers to.
    required_ids: FxHashSet<u64>,
    answered_ids: FxHashSet<u64>,
}

impl ToolCallRefs {
    fn from_entries<'a>(entries: impl Iterator<Item = EntryRef<'a>>) -> Self {
        let mut refs = Self::default();
        for EntryRef { info, .. } in entries {
            let result_ids = info.result_ids.iter().filter(|id| **id != ANONYMOUS_CALL_ID);
            refs.call_ids.extend(&info.call_ids);
            refs.required_ids.extend(result_ids.clone());
            refs.answered_ids.extend(result_ids.filter(|_| !info.has_calls));
        }
        refs
    }

    fn has_all_calls(&self) -> bool {
        self.required_ids.is_subset(&self.call_ids)
    }

    fn has_all_results(&self) -> bool {
        self.call_ids.is_subset(&self.answered_ids)
    }
}

/// Extends `seqs` to whole model responses with their tool results, and finds the user message
/// that opened the turn. If calls or results still lie outside, extends `seqs` to whole turns.
fn find_required_seqs(
    history: &impl History,
    seqs: RangeInclusive<u64>,
) -> Option<(Option<u64>, RangeInclusive<u64>)> {
    let get_info = |seq| Some(get_loaded_entry(history, seq)?.info);
    let (first_seq, last_seq) = seqs.into_inner();

    let (mut group_start, mut turn_user_seq) = (first_seq, None);
    let (mut response, mut is_group_complete) = (None, false);
    for seq in (first_seq.saturating_sub(MAX_LOOKBACK_ENTRIES).max(1)..=first_seq).rev() {
        let info = get_info(seq)?;
        match info.role {
            Role::User => {
                turn_user_seq = Some(seq);
                break;
            }
            Role::Model
                if !is_group_complete
                    || response.is_some_and(|next| info.shares_response_id(next)) =>
            {
                (group_start, response, is_group_complete) = (seq, Some(info), false);
            }
            Role::Tool => is_group_complete = response.is_some(),
            Role::Model | Role::Other => {}
        }
    }

    let (mut group_end, mut turn_end) = (last_seq, last_seq);
    let (mut has_results, mut is_group_complete) = (false, false);
    for seq in first_seq..=history.len().min(last_seq + MAX_LOOKBACK_ENTRIES) {
        let info = get_info(seq)?;
        match info.role {
            Role::User if seq > last_seq => break,
            Role::User => has_results = false,
            Role::Model => {
                let is_continued = !info.result_ids.is_empty()
                    || response.is_some_and(|previous| info.shares_response_id(previous));
                is_group_complete |= seq > last_seq && has_results && !is_continued;
                (response, has_results) = (Some(info), false);
            }
            Role::Tool => has_results = true,
            Role::Other => continue,
        }
        turn_end = turn_end.max(seq);
        group_end = if is_group_complete { group_end } else { turn_end };
    }

    let is_pending = group_end == history.len();
    let refs =
        ToolCallRefs::from_entries((group_start..=group_end).map(|seq| history.get_entry(seq)));
    if refs.has_all_calls() && (is_pending || refs.has_all_results()) {
        return Some((turn_user_seq, group_start..=group_end));
    }
    Some((None, turn_user_seq.unwrap_or(group_start)..=turn_end))
}
