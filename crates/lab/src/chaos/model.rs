//! The sequential specification of one session or memory. A memory is a history of one value or none.

use std::rc::Rc;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct State {
    exists: bool,
    owner: Option<Owner>,
    values: Vec<u64>,
    row: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Owner {
    Ada,
    Bob,
}

impl Owner {
    /// Each key has its own owners, so that `erase_owner` and a scoped listing involve one key.
    pub(super) fn format_name(self, key: &str) -> String {
        format!("{key}{self:?}")
    }
}

/// A whole history that an earlier read returned.
pub(super) type Prefix = Rc<[u64]>;

/// A change of the state. A result of `None` is unknown.
#[derive(Debug, Clone)]
pub(super) enum Write {
    Append { values: Vec<u64>, row: Option<u64>, expected: Option<Prefix> },
    Pop { result: Option<Option<u64>> },
    Clear,
    Truncate(Prefix),
    Replace { prefix: Prefix, values: Vec<u64> },
    Erase { result: Option<bool> },
    SetOwner(Owner),
    SetRow { row: u64, expected: Option<u64> },
    Remember(u64),
    Update(u64),
    SetMemoryOwner(Owner),
}

/// What a result says about the state.
#[derive(Debug, Clone)]
pub(super) enum Observation {
    /// The history has `length` values, and these are the last `limit`.
    Tail {
        length: usize,
        limit: usize,
        values: Vec<u64>,
    },
    /// The first `length` values end with these.
    Contains {
        length: usize,
        values: Vec<u64>,
    },
    StartsWith(Prefix),
    DoesNotStartWith(Prefix),
    DiffersFrom(Prefix),
    Row(Option<u64>),
    RowDiffersFrom(u64),
    /// The key exists, and has another owner or none.
    NotOwnedBy(Owner),
    /// The session exists, with this row.
    Listed(Option<u64>),
    /// The key does not exist in this scope.
    Unlisted(Option<Owner>),
}

impl State {
    fn permits_caller(&self, caller: Option<Owner>) -> bool {
        caller.is_none() || !self.exists || caller == self.owner
    }

    pub(super) fn satisfies(&self, observation: &Observation, caller: Option<Owner>) -> bool {
        let stored = &self.values[..];
        self.permits_caller(caller)
            && match observation {
                Observation::Tail { length, limit, values } => {
                    *length == stored.len() && stored[length.saturating_sub(*limit)..] == *values
                }
                Observation::Contains { length, values } => {
                    stored.get(..*length).is_some_and(|start| start.ends_with(values))
                }
                Observation::StartsWith(prefix) => stored.starts_with(prefix),
                Observation::DoesNotStartWith(prefix) => !stored.starts_with(prefix),
                Observation::DiffersFrom(history) => *stored != **history,
                Observation::Row(row) => self.row == *row,
                Observation::RowDiffersFrom(row) => self.row != Some(*row),
                Observation::NotOwnedBy(owner) => !self.permits_caller(Some(*owner)),
                Observation::Listed(row) => self.exists && self.row == *row,
                Observation::Unlisted(scope) => !self.exists || !self.permits_caller(*scope),
            }
    }

    /// The state after `write`, if the write can succeed in this state.
    pub(super) fn apply_write(&self, write: &Write, caller: Option<Owner>) -> Option<Self> {
        let is_possible = match write {
            Write::Append { expected: Some(history), .. } => self.values == **history,
            Write::Pop { result: Some(popped) } => *popped == self.values.last().copied(),
            Write::Truncate(prefix) | Write::Replace { prefix, .. } => {
                self.values.starts_with(prefix)
            }
            Write::Erase { result: Some(has_existed) } => *has_existed == self.exists,
            Write::SetRow { expected: Some(row), .. } => self.row == Some(*row),
            Write::Update(_) | Write::SetMemoryOwner(_) => self.exists,
            _ => true,
        };
        if !is_possible || !self.permits_caller(caller) {
            return None;
        }
        let mut next = self.clone();
        next.exists |= !matches!(write, Write::Pop { .. } | Write::Clear | Write::Truncate(_));
        next.owner = next.owner.or(caller.filter(|_| next.exists));
        match write {
            Write::Append { values, row, .. } => {
                next.values.extend(values);
                next.row = row.or(next.row);
            }
            Write::Pop { .. } => _ = next.values.pop(),
            Write::Clear => next.values.clear(),
            Write::Truncate(prefix) => next.values.truncate(prefix.len()),
            Write::Replace { prefix, values } => {
                next.values.splice(..prefix.len(), values.iter().copied());
            }
            Write::Erase { .. } => next = Self::default(),
            Write::SetOwner(owner) | Write::SetMemoryOwner(owner) => next.owner = Some(*owner),
            Write::SetRow { row, .. } => next.row = Some(*row),
            Write::Remember(value) | Write::Update(value) => next.values = vec![*value],
        }
        Some(next)
    }
}
