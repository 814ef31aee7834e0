//! A backward scan of a history that goes only as far as its queries require.
//!
//! A query's answer does not depend on how far earlier queries have scanned. A query that takes
//! `len` answers for the history as it was at that length. A query returns `None` if it reaches an
//! entry that is not loaded.

use super::budget::Size;
use super::history::get_loaded_entry;
use super::pins::PinnedEntries;
use super::{EntryInfo, History, MAX_LOOKBACK_ENTRIES};
use crate::formats::{ANONYMOUS_CALL_ID, Role};

/// A result is matched with its call across at most this many user messages.
const MAX_LOOKBACK_TURNS: usize = 16;

/// The farthest that a search for a reasoning item, or across unknown entries, goes.
const MAX_RUN_ENTRIES: u64 = 64;

const NO_SEQ: u64 = u64::MAX;

struct ScannedEntry<'a> {
    info: &'a EntryInfo,
    /// The size of the unpinned entries from this one to the end of the history.
    suffix_size: Size,
    /// The first user or model entry at or after this one.
    next_message_seq: u64,
    /// The first result at or after this entry whose call is before this entry.
    first_crossing_result_seq: u64,
    /// The number of user messages at or after this entry.
    user_count: usize,
}

/// A result whose call has not been reached.
struct OpenResult {
    call_id: u64,
    seq: u64,
    /// The result has no call once the scan has passed this many user messages.
    max_user_count: usize,
}

pub(super) struct Scan<'a, H> {
    history: &'a H,
    pub(super) pins: &'a PinnedEntries<'a>,
    len: u64,
    /// Newest first, as are `user_seqs`, `compaction_seqs` and `open_results`.
    entries: Vec<ScannedEntry<'a>>,
    user_seqs: Vec<u64>,
    compaction_seqs: Vec<u64>,
    open_results: Vec<OpenResult>,
}

impl<'a, H: History> Scan<'a, H> {
    pub(super) fn new(history: &'a H, pins: &'a PinnedEntries<'a>) -> Self {
        let (entries, user_seqs) = (Vec::with_capacity(128), Vec::with_capacity(32));
        let (compaction_seqs, open_results) = (Vec::new(), Vec::new());
        Self {
            history,
            pins,
            len: history.len(),
            entries,
            user_seqs,
            compaction_seqs,
            open_results,
        }
    }

    pub(super) fn get_first_scanned_seq(&self) -> u64 {
        self.len + 1 - self.entries.len() as u64
    }

    fn scan_previous_entry(&mut self) -> Option<()> {
        let seq = self.get_first_scanned_seq() - 1;
        let entry = get_loaded_entry(self.history, seq)?;
        let info = entry.info;
        if info.role == Role::User {
            self.user_seqs.push(seq);
        }
        self.compaction_seqs.extend(info.is_compaction.then_some(seq));
        let user_count = self.user_seqs.len();
        if info.has_calls || info.role == Role::User || self.has_expired_result(seq) {
            self.open_results.retain(|result| {
                if user_count > result.max_user_count || result.seq - seq > MAX_LOOKBACK_ENTRIES {
                    return false;
                }
                let is_match = info.call_ids.binary_search(&result.call_id).is_ok()
                    || (info.has_calls && result.call_id == ANONYMOUS_CALL_ID);
                if is_match {
                    for crossed in &mut self.entries[(self.len - result.seq) as usize..] {
                        crossed.first_crossing_result_seq =
                            crossed.first_crossing_result_seq.min(result.seq);
                    }
                }
                !is_match
            });
        }
        self.open_results.extend(info.result_ids.iter().map(|&call_id| {
            let turn_count = if call_id == ANONYMOUS_CALL_ID { 0 } else { MAX_LOOKBACK_TURNS };
            OpenResult { call_id, seq, max_user_count: user_count + turn_count }
        }));
        let next = self.entries.last();
        let size = if self.pins.contains_seq(seq) { Size::default() } else { entry.into() };
        self.entries.push(ScannedEntry {
            info,
            suffix_size: next.map_or(size, |next| next.suffix_size + size),
            next_message_seq: match info.role {
                Role::User | Role::Model => seq,
                Role::Tool | Role::Other => next.map_or(NO_SEQ, |next| next.next_message_seq),
            },
            first_crossing_result_seq: NO_SEQ,
            user_count,
        });
        Some(())
    }

    fn has_expired_result(&self, seq: u64) -> bool {
        self.open_results.first().is_some_and(|result| result.seq - seq > MAX_LOOKBACK_ENTRIES)
    }

    #[inline]
    fn get_entry(&mut self, seq: u64) -> Option<&ScannedEntry<'a>> {
        let index = (self.len - seq) as usize;
        while self.entries.len() <= index {
            self.scan_previous_entry()?;
        }
        Some(&self.entries[index])
    }

    pub(super) fn get_info(&mut self, seq: u64) -> Option<&'a EntryInfo> {
        Some(self.get_entry(seq)?.info)
    }

    /// The size of the unpinned entries in `first_seq..=last_seq`.
    pub(super) fn get_size(&mut self, first_seq: u64, last_seq: u64) -> Option<Size> {
        let mut get_suffix_size = |seq| match seq > self.len {
            true => Some(Size::default()),
            false => Some(self.get_entry(seq)?.suffix_size),
        };
        Some(get_suffix_size(first_seq)? - get_suffix_size(last_seq + 1)?)
    }

    /// The last compaction marker in `seq..=len`.
    pub(super) fn find_last_compaction(&mut self, seq: u64, len: u64) -> Option<Option<u64>> {
        self.get_entry(seq)?;
        Some(self.compaction_seqs.iter().copied().find(|marker| (seq..=len).contains(marker)))
    }

    /// The first user message in `seq..=len`.
    pub(super) fn find_next_user(&mut self, seq: u64, len: u64) -> Option<Option<u64>> {
        let index = self.get_entry(seq)?.user_count.checked_sub(1);
        Some(index.map(|index| self.user_seqs[index]).filter(|user_seq| *user_seq <= len))
    }

    /// The last user message before `seq`.
    pub(super) fn find_previous_user(&mut self, seq: u64) -> Option<Option<u64>> {
        let index = self.get_entry(seq)?.user_count;
        let min_seq = seq.saturating_sub(MAX_LOOKBACK_ENTRIES).max(1);
        while self.user_seqs.len() <= index && self.get_first_scanned_seq() > min_seq {
            self.scan_previous_entry()?;
        }
        Some(self.user_seqs.get(index).copied().filter(|user_seq| *user_seq >= min_seq))
    }

    /// The first user or model entry in `seq..=len`.
    pub(super) fn find_next_message(&mut self, seq: u64, len: u64) -> Option<Option<u64>> {
        Some(Some(self.get_entry(seq)?.next_message_seq).filter(|next_seq| *next_seq <= len))
    }

    /// The user message that a window starting at `seq` requires, if it starts inside a turn.
    pub(super) fn find_opener(&mut self, seq: u64, len: u64) -> Option<Option<u64>> {
        let is_inside_turn = match self.find_next_message(seq, len)? {
            Some(next_seq) => self.get_info(next_seq)?.role == Role::Model,
            None => self.follows_message(seq)?,
        };
        if is_inside_turn { self.find_previous_user(seq) } else { Some(None) }
    }

    /// Whether the entry at `seq`, or one shortly before it, is part of a conversation. A history of
    /// application data has no user message, and is not searched for one.
    fn follows_message(&mut self, seq: u64) -> Option<bool> {
        for previous_seq in (seq.saturating_sub(MAX_RUN_ENTRIES).max(1)..=seq).rev() {
            if self.get_info(previous_seq)?.role != Role::Other {
                return Some(true);
            }
        }
        Some(false)
    }

    /// Whether a result in `seq..=len` has its call before `seq`.
    pub(super) fn splits_tool_call(&mut self, seq: u64, len: u64) -> Option<bool> {
        self.get_entry(seq)?;
        while self.get_entry(seq)?.first_crossing_result_seq > len
            && self.open_results.first().is_some_and(|result| result.seq >= seq)
            && self.get_first_scanned_seq() > 1
        {
            self.scan_previous_entry()?;
        }
        Some(self.get_entry(seq)?.first_crossing_result_seq <= len)
    }

    /// The first entry with the response id of the entry at `seq`, or `seq` if it has no such id.
    pub(super) fn find_response_start(&mut self, seq: u64) -> Option<u64> {
        let (info, mut start_seq) = (self.get_info(seq)?, seq);
        let max_distance = if info.response_id.is_some() { MAX_LOOKBACK_ENTRIES } else { 0 };
        for previous_seq in (seq.saturating_sub(max_distance).max(1)..seq).rev() {
            let previous = self.get_info(previous_seq)?;
            if previous.shares_response_id(info) {
                start_seq = previous_seq;
            } else if matches!(previous.role, Role::User | Role::Model) {
                break;
            }
        }
        Some(start_seq)
    }

    /// Whether the entry at `seq` requires the model entries just before it. An entry of an unknown
    /// type may be model output, which requires its reasoning item.
    pub(super) fn splits_response(&mut self, seq: u64) -> Option<bool> {
        let info = self.get_info(seq)?;
        if matches!(info.role, Role::User | Role::Tool) || info.is_instruction() {
            return Some(false);
        }
        if self.find_response_start(seq)? < seq {
            return Some(true);
        }
        for previous_seq in (seq.saturating_sub(MAX_RUN_ENTRIES).max(1)..seq).rev() {
            let previous = self.get_info(previous_seq)?;
            match previous.role {
                Role::Other => {}
                Role::Model if previous.is_reasoning_item || info.continues_response => {
                    return Some(true);
                }
                Role::Model if !info.is_reasoning_item => {}
                Role::Model | Role::User | Role::Tool => break,
            }
        }
        Some(false)
    }
}
