//! The random calls on one key.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;

use super::model::{Owner, Prefix};
use super::protocol::CallName::{self, *};
use super::protocol::Request;

/// The most entries that one `follow` call waits for.
pub(super) const MAX_FOLLOWED_ENTRIES: usize = 4;
/// More entries than one round trip adds to a local cache.
const LARGE_APPEND_ENTRIES: usize = 270;

/// A number that is unique in the run, for an id or a value.
pub(super) fn generate_number() -> u64 {
    static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
    NEXT_NUMBER.fetch_add(1, Ordering::Relaxed)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyKind {
    /// A session that gets every call, from any owner.
    Session,
    /// A session that is never rewritten, so that retries of appends succeed and it grows long.
    AppendOnly,
    Memory,
}

impl KeyKind {
    fn choose_random(rng: &mut Rng) -> Self {
        choose_weighted(&[(Self::Session, 5), (Self::AppendOnly, 2), (Self::Memory, 3)], rng)
    }

    pub(super) fn get_erasure(self) -> CallName {
        if self == Self::Memory { Forget } else { Erase }
    }

    fn get_call_weights(self) -> &'static [(CallName, u32)] {
        match self {
            Self::Session => &[
                (Tail, 130),
                (Append, 36),
                (Row, 8),
                (SetRow, 5),
                (ListSessions, 4),
                (Follow, 3),
                (Pop, 3),
                (Truncate, 3),
                (Replace, 3),
                (Clear, 1),
                (Erase, 1),
                (EraseOwner, 1),
                (SetOwner, 1),
            ],
            Self::AppendOnly => &[(Tail, 150), (Append, 40), (Row, 4), (SetRow, 2), (Follow, 4)],
            Self::Memory => &[
                (Recall, 64),
                (Remember, 10),
                (ListMemories, 3),
                (Search, 3),
                (Update, 3),
                (Forget, 3),
                (EraseOwner, 1),
                (SetMemoryOwner, 1),
            ],
        }
    }
}

fn choose_weighted<T: Copy>(weights: &[(T, u32)], rng: &mut Rng) -> T {
    let mut remaining = rng.u32(..weights.iter().map(|(_, weight)| weight).sum::<u32>());
    for (choice, weight) in weights {
        let Some(rest) = remaining.checked_sub(*weight) else { return *choice };
        remaining = rest;
    }
    unreachable!("the random number is below the sum of the weights")
}

/// A whole history that a read returned.
#[derive(Debug)]
pub(super) struct Snapshot {
    pub(super) cursor: String,
    pub(super) values: Prefix,
    pub(super) read_start_micros: u64,
}

/// A request, with what its cursor and version stand for.
#[derive(Debug, Default)]
pub(super) struct PlannedCall {
    pub(super) request: Request,
    pub(super) caller: Option<Owner>,
    pub(super) new_owner: Option<Owner>,
    pub(super) snapshot: Option<Rc<Snapshot>>,
    pub(super) expected_row: Option<u64>,
    /// `None` for the reference client.
    pub(super) worker_index: Option<usize>,
}

impl PlannedCall {
    pub(super) fn new(call: CallName, key: &str) -> Self {
        let request =
            Request { id: generate_number(), call, key: key.into(), ..Request::default() };
        Self { request, ..Self::default() }
    }

    pub(super) fn with_values(mut self, value_count: usize) -> Self {
        self.request.values = (0..value_count).map(|_| generate_number()).collect();
        self
    }
}

pub(super) struct Workload {
    pub(super) key: String,
    pub(super) kind: KeyKind,
    pub(super) rng: Rng,
    /// Whether every read uses the cached level, and is checked as if it were strict.
    pub(super) reads_cached: bool,
    /// The scope of most calls.
    main_caller: Option<Owner>,
    /// Whether only `main_caller` writes, so that no other owner may ever get a value.
    is_private: bool,
    /// Whether a write was just aborted, which an erasure then often follows.
    pub(super) has_aborted_write: bool,
    /// What the latest read of the whole history returned, to any worker.
    pub(super) snapshot: Option<Rc<Snapshot>>,
    /// The version and the value of the row that was read last.
    pub(super) row: Option<(u64, u64)>,
}

impl Workload {
    pub(super) fn new(mut rng: Rng, reads_cached: bool) -> Self {
        let kind = KeyKind::choose_random(&mut rng);
        Self {
            // With the final dot, no key is a prefix of another.
            key: format!("{kind:?}-{}.", generate_number()),
            kind,
            reads_cached,
            main_caller: rng.bool().then_some(Owner::Ada),
            is_private: rng.u8(..3) == 0,
            has_aborted_write: false,
            snapshot: None,
            row: None,
            rng,
        }
    }

    pub(super) fn plan_call(&mut self) -> PlannedCall {
        let rng = &mut self.rng;
        let has_entries = self.snapshot.as_ref().is_some_and(|read| !read.values.is_empty());
        let mut weights = self.kind.get_call_weights().to_vec();
        if std::mem::take(&mut self.has_aborted_write) && self.kind != KeyKind::AppendOnly {
            weights.retain(|(call, _)| call.is_erasure());
        }
        let call = match choose_weighted(&weights, rng) {
            Follow | Truncate if self.snapshot.is_none() => Tail,
            Replace if !has_entries => Tail,
            SetOwner if self.is_private => Tail,
            SetMemoryOwner if self.is_private => Recall,
            call => call,
        };
        let value_count = match call {
            Append if rng.u32(..400) == 0 => LARGE_APPEND_ENTRIES,
            Append => [1, 1, 1, 2, 3, 4][rng.usize(..6)],
            Replace => rng.usize(..=2),
            Remember | Update => 1,
            _ => 0,
        };
        let mut planned = PlannedCall::new(call, &self.key).with_values(value_count);
        let (ada, bob) = (Some(Owner::Ada), Some(Owner::Bob));
        let is_listing = matches!(call, ListSessions | ListMemories | Search);
        planned.caller = match call {
            EraseOwner => choose_weighted(&[(ada, 5), (bob, 1)], rng),
            SetOwner | SetMemoryOwner => choose_weighted(&[(None, 7), (ada, 1)], rng),
            _ if self.is_private && !is_listing && !call.has_read_level() => self.main_caller,
            _ => choose_weighted(&[(self.main_caller, 13), (None, 3), (ada, 2), (bob, 2)], rng),
        };
        let uses_snapshot = match call {
            Follow | Truncate | Replace => true,
            Append | Tail => rng.u32(..6) == 0,
            _ => false,
        };
        planned.snapshot = self.snapshot.clone().filter(|_| uses_snapshot);
        let request = &mut planned.request;
        match call {
            Append => request.row = (rng.u32(..8) == 0).then(generate_number),
            Tail => request.limit = [Some(1), Some(8), None][rng.usize(..3)],
            Follow => request.limit = Some(rng.usize(1..=MAX_FOLLOWED_ENTRIES)),
            SetOwner | SetMemoryOwner => {
                planned.new_owner = choose_weighted(&[(ada, 3), (bob, 1)], rng)
            }
            SetRow => {
                request.row = Some(generate_number());
                (request.version, planned.expected_row) = self.row.filter(|_| rng.bool()).unzip();
            }
            _ => {}
        }
        request.cached = call.has_read_level() && (self.reads_cached || rng.u8(..5) == 0);
        request.prefix = (is_listing && planned.caller.is_none()).then(|| self.key.clone());
        request.cursor = planned.snapshot.as_ref().map(|snapshot| snapshot.cursor.clone());
        request.owner = planned.caller.map(|owner| owner.format_name(&self.key));
        request.new_owner = planned.new_owner.map(|owner| owner.format_name(&self.key));
        planned
    }
}
