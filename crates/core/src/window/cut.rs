//! Where the unpinned part of a window starts.
//!
//! An anchor is chosen among the starts that fill from half the budget to all of it, by a rank that
//! depends on the seq alone. It therefore holds for many appends, and a provider's prompt cache sees
//! one prefix. A group is a run of entries that must not be separated, such as a call and its result.
//! The cut is the turn boundary shortly after the anchor, or else a group boundary.

use super::budget::Size;
use super::scan::Scan;
use super::{Budget, History, MAX_LOOKBACK_ENTRIES};
use crate::formats::Role;

/// A trailing run of up to this many entries stays with the group before it at any budget.
const MAX_SHORT_RUN_ENTRIES: u64 = 4;

/// The unpinned part of a window: an optional user message, then every entry from `start_seq`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct WindowBoundary {
    pub(super) turn_user_seq: Option<u64>,
    pub(super) start_seq: u64,
}

/// Finds the cut of the history's first `len` entries, where `len` is at least 1. `None` means
/// that an entry which is not loaded is required.
pub(super) fn find_boundary(
    scan: &mut Scan<impl History>,
    budget: Budget,
    len: u64,
) -> Option<WindowBoundary> {
    let budget = budget.subtract_size(scan.pins.get_size(len));
    CutSearch { scan, budget, len }.find_boundary()
}

struct CutSearch<'s, 'a, H> {
    scan: &'s mut Scan<'a, H>,
    /// What the pinned entries leave.
    budget: Budget,
    len: u64,
}

impl<H: History> CutSearch<'_, '_, H> {
    fn find_boundary(&mut self) -> Option<WindowBoundary> {
        let min_start_seq = self.find_min_start()?;
        let is_complete = min_start_seq == 1
            || (min_start_seq <= self.len && self.scan.get_info(min_start_seq)?.is_compaction);
        let mut start_seq =
            if is_complete { min_start_seq } else { self.choose_start(min_start_seq)? };
        let mut turn_user_seq = self.scan.find_opener(start_seq, self.len)?;
        // One set of entries has one representation, so that cuts can be compared.
        turn_user_seq.take_if(|seq| self.scan.pins.contains_seq(*seq));
        while turn_user_seq.take_if(|seq| *seq + 1 == start_seq).is_some()
            || self.scan.pins.contains_seq(start_seq - 1)
        {
            start_seq -= 1;
        }
        Some(WindowBoundary { turn_user_seq, start_seq })
    }

    fn get_tail_size(&mut self, seq: u64) -> Option<Size> {
        self.scan.get_size(seq, self.len)
    }

    fn get_opener_size(&mut self, seq: u64) -> Option<Size> {
        match self.scan.find_opener(seq, self.len)? {
            Some(turn_user_seq) => self.scan.get_size(turn_user_seq, turn_user_seq),
            None => Some(Size::default()),
        }
    }

    /// The first seq in `low..high` that satisfies a monotonic `predicate`, or else `high`.
    fn bisect_seqs(
        &mut self,
        mut low: u64,
        mut high: u64,
        predicate: impl Fn(&mut Self, u64) -> Option<bool>,
    ) -> Option<u64> {
        while low < high {
            let middle = low.midpoint(high);
            if predicate(self, middle)? { high = middle } else { low = middle + 1 }
        }
        Some(low)
    }

    /// The earliest start within the budget and not before a compaction, or `len + 1` if there is none.
    fn find_min_start(&mut self) -> Option<u64> {
        let mut low = self.scan.get_first_scanned_seq().min(self.len);
        while low > 1
            && self.budget.allows(self.get_tail_size(low)?)
            && self.scan.find_last_compaction(low, self.len)?.is_none()
        {
            low -= 1;
        }
        let low = self.scan.find_last_compaction(low, self.len)?.unwrap_or(low);
        // Bisect on the tail's size first, which avoids scanning older turns for their user messages.
        let low = self.bisect_seqs(low, self.len + 1, |search, seq| {
            Some(search.budget.allows(search.get_tail_size(seq)?))
        })?;
        self.bisect_seqs(low, self.len + 1, |search, seq| {
            Some(search.budget.allows(search.get_tail_size(seq)? + search.get_opener_size(seq)?))
        })
    }

    fn choose_start(&mut self, min_start_seq: u64) -> Option<u64> {
        if min_start_seq > self.len {
            return self.find_previous_boundary(self.len, 1).map(|seq| seq.unwrap_or(self.len));
        }
        let quarter = self.budget.divide_by(4);
        // An entry of half the budget has just forced a step, so the window may grow from here.
        let excluded_size = self.scan.get_size(min_start_seq - 1, min_start_seq - 1)?;
        let follows_oversized_entry = !self.budget.divide_by(2).allows(excluded_size);
        let anchor_seq = if follows_oversized_entry {
            min_start_seq
        } else {
            self.choose_anchor(min_start_seq)?
        };

        if !follows_oversized_entry
            && let Some(user_seq) = self.scan.find_next_user(anchor_seq, self.len)?
            && quarter.allows(self.scan.get_size(anchor_seq, user_seq - 1)?)
            && quarter.is_reached_by(self.get_tail_size(user_seq)?)
            && self.is_boundary(user_seq)?
        {
            return Some(user_seq);
        }
        match self.find_next_boundary(anchor_seq)? {
            Some(seq) if quarter.is_reached_by(self.get_tail_size(seq)?) => Some(seq),
            // The anchor is inside a large group, which is kept if it fits.
            Some(seq) => {
                Some(self.find_previous_boundary(anchor_seq, min_start_seq)?.unwrap_or(seq))
            }
            None => Some(self.find_previous_boundary(anchor_seq, 1)?.unwrap_or(anchor_seq)),
        }
    }

    fn choose_anchor(&mut self, min_start_seq: u64) -> Option<u64> {
        let min_skipped = min_start_seq - 1;
        if let Budget { max_tokens: None, max_entries: Some(max_entries) } = self.budget {
            return Some(
                (min_skipped.next_multiple_of((max_entries / 2).max(1)) + 1).min(self.len),
            );
        }
        // The first start that leaves less than half of what the opener leaves of the budget.
        let end_seq = self.bisect_seqs(min_start_seq + 1, self.len + 1, |search, seq| {
            let tail_size = search.get_tail_size(seq)?;
            Some(!search.budget.is_reached_by(tail_size + tail_size + search.get_opener_size(seq)?))
        })?;
        // Of `min_skipped..=max_skipped`, the number with the most trailing zero bits.
        let max_skipped = end_seq - 2;
        let bit_index = ((min_skipped - 1) ^ max_skipped).ilog2();
        Some((max_skipped >> bit_index << bit_index) + 1)
    }

    fn find_next_boundary(&mut self, first_seq: u64) -> Option<Option<u64>> {
        for seq in first_seq..=self.len {
            if self.is_boundary(seq)? {
                return Some(Some(seq));
            }
        }
        Some(None)
    }

    fn find_previous_boundary(&mut self, last_seq: u64, min_seq: u64) -> Option<Option<u64>> {
        for seq in (last_seq.saturating_sub(MAX_LOOKBACK_ENTRIES).max(min_seq)..=last_seq).rev() {
            if self.is_boundary(seq)? {
                return Some(Some(seq));
            }
        }
        Some(None)
    }

    /// Whether a group starts at `seq`.
    fn is_boundary(&mut self, seq: u64) -> Option<bool> {
        if seq == 1 {
            return Some(true);
        }
        if self.scan.splits_tool_call(seq, self.len)? {
            return Some(false);
        }
        match self.scan.find_next_message(seq, self.len)? {
            Some(message_seq) => Some(
                !self.scan.splits_response(message_seq)?
                    && (message_seq == seq || !self.scan.splits_response(seq)?),
            ),
            None => self.is_in_large_trailing_run(seq),
        }
    }

    /// Unknown entries, instructions and results without a call at the end of the history belong to
    /// the group before them, so that they never displace it, unless they are many and exceed half
    /// the budget.
    fn is_in_large_trailing_run(&mut self, last_seq: u64) -> Option<bool> {
        for seq in (last_seq.saturating_sub(MAX_LOOKBACK_ENTRIES).max(1)..=last_seq).rev() {
            if matches!(self.scan.get_info(seq)?.role, Role::User | Role::Model)
                || self.scan.splits_tool_call(seq, self.len)?
            {
                return Some(false);
            }
            if self.len - seq >= MAX_SHORT_RUN_ENTRIES
                && !self.budget.divide_by(2).allows(self.get_tail_size(seq)?)
            {
                break;
            }
        }
        Some(true)
    }
}
