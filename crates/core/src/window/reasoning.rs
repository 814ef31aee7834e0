//! Which signed reasoning a window's prefix invalidates.
//!
//! Claude accepts a thinking block only after the messages that preceded it when it was produced,
//! and allows blocks to be removed oldest first. The cut is a function of the history, so the cuts
//! of earlier requests can be recomputed, on the assumption that they had the same budget.

use super::budget::Size;
use super::cut::{WindowBoundary, find_boundary};
use super::scan::Scan;
use super::{Budget, EntryInfo, EntryRef, History, MAX_LOOKBACK_ENTRIES, Pin};
use crate::formats::Role;

/// The seqs of the `selected` entries whose signed reasoning is invalid under `cut`.
pub(super) fn find_stale_reasoning<H: History>(
    history: &H,
    scan: &mut Scan<H>,
    budget: Budget,
    cut: WindowBoundary,
    selected: &[EntryRef],
) -> Option<Vec<u64>> {
    let signed_entries = || selected.iter().filter(|entry| entry.info.has_signed_reasoning);
    if signed_entries().next().is_none() {
        return Some(Vec::new());
    }
    let tool_loop_seq = find_open_tool_loop(selected);
    let size = selected.iter().fold(Size::default(), |size, entry| size + (*entry).into());
    // If the whole history fits, so did every shorter one.
    let was_never_cut = cut.start_seq == 1 && budget.allows(size);
    // The cut has been the same at every length from this one on.
    let mut stable_len = history.len();
    let mut last_stale_seq = 0;
    for entry in signed_entries().rev() {
        let mut is_stale = entry.pin == Pin::Summary
            || entry.seq <= history.last_rewritten_seq()
            || entry.seq < cut.start_seq;
        if !is_stale && !was_never_cut {
            let read_len = find_read_len(scan, *entry, tool_loop_seq)?;
            // Every history starts at seq 1, including the empty one.
            is_stale = read_len.max(1) < cut.start_seq.max(scan.pins.last_extension_seq);
            while !is_stale && stable_len > read_len.max(1) {
                stable_len -= 1;
                is_stale = find_boundary(scan, budget, stable_len)? != cut;
            }
        }
        if is_stale {
            last_stale_seq = entry.seq;
            break;
        }
    }
    Some(signed_entries().map(|entry| entry.seq).take_while(|seq| *seq <= last_stale_seq).collect())
}

/// The seq after which every response has ended in tool calls: that of the last user message or
/// final response.
fn find_open_tool_loop(selected: &[EntryRef]) -> u64 {
    let mut next: Option<&EntryInfo> = None;
    for entry in selected.iter().rev().filter(|entry| entry.info.role != Role::Other) {
        let is_continued = next.is_some_and(|next| {
            next.role == Role::Tool
                || next.continues_response
                || next.shares_response_id(entry.info)
        });
        let is_final = entry.info.role == Role::Model && !entry.info.has_calls && !is_continued;
        if entry.info.role == Role::User || is_final {
            return entry.seq;
        }
        next = Some(entry.info);
    }
    0
}

/// The shortest history whose window may have been the prefix of the model `entry`.
///
/// A framework reads one window before the turn's user messages and extends it itself. A caller
/// of a provider's API that reads a window inside a tool loop reads one for each request.
fn find_read_len(
    scan: &mut Scan<impl History>,
    entry: EntryRef,
    tool_loop_seq: u64,
) -> Option<u64> {
    let (mut first_seq, run_role) = if entry.seq > tool_loop_seq && !entry.info.is_from_agent_loop {
        (scan.find_response_start(entry.seq)?, Role::Model)
    } else {
        (scan.find_previous_user(entry.seq)?.unwrap_or(1), Role::User)
    };
    let min_seq = first_seq.saturating_sub(MAX_LOOKBACK_ENTRIES).max(1);
    // A framework stores the instructions of a run together with its user messages.
    let is_in_run = |info: &EntryInfo| {
        info.role == run_role || (run_role == Role::User && info.is_instruction())
    };
    while first_seq > min_seq && is_in_run(scan.get_info(first_seq - 1)?) {
        first_seq -= 1;
    }
    Some(first_seq - 1)
}
