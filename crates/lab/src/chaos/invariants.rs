//! The two invariants that hold at every read level: nothing crosses owners, and nothing erased
//! returns. Values are unique, so each one that a call returns identifies the write that stored it.

use std::collections::HashMap;
use std::fmt;

use anyhow::{Result, anyhow};

use super::model::Owner;
use super::protocol::CallName::{self, *};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ViolationKind {
    CrossedOwners,
    ErasedDataReturned,
    NotLinearizable,
    /// A result that is wrong in every state, or no result.
    InvalidResult,
}

impl ViolationKind {
    pub(super) fn from_error(error: &anyhow::Error) -> Self {
        error.downcast_ref().copied().unwrap_or(Self::InvalidResult)
    }
}

impl fmt::Display for ViolationKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// How a call ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CallStatus {
    #[default]
    Succeeded,
    /// It was cancelled, or its process was killed.
    Aborted,
    OutcomeUnknown,
    Failed,
}

#[derive(Debug, Clone, Default)]
pub(super) struct CallRecord {
    pub(super) call: CallName,
    pub(super) caller: Option<Owner>,
    pub(super) new_owner: Option<Owner>,
    pub(super) status: CallStatus,
    pub(super) start_micros: u64,
    pub(super) end_micros: u64,
    /// Entries, or a memory's content.
    pub(super) written_values: Vec<u64>,
    pub(super) written_row: Option<u64>,
    pub(super) returned_values: Vec<u64>,
    /// Whether an erasure found something to erase.
    pub(super) has_existed: bool,
    /// A non-strict read may return erased data whose write started before this time.
    pub(super) excused_before_micros: u64,
    #[expect(dead_code, reason = "it is only printed")]
    pub(super) worker_index: Option<usize>,
}

impl CallRecord {
    /// Whether this call guarantees that `value`, which `write` stores, is never returned again.
    fn erases_value(&self, write: &Self, value: u64, has_transfer: bool) -> bool {
        let has_same_scope = self.caller == write.caller;
        let is_in_scope = self.caller.is_none()
            || (has_same_scope && !has_transfer)
            || (self.has_existed
                && (has_same_scope
                    || write.caller.is_none()
                    || write.status == CallStatus::Succeeded));
        is_in_scope
            && write.status != CallStatus::OutcomeUnknown
            && write.end_micros < self.start_micros
            && (self.call != Clear || write.written_row != Some(value))
    }
}

pub(super) fn check_invariants(records: &[CallRecord]) -> Result<()> {
    let changes = records.iter().filter(|record| record.status != CallStatus::Failed);
    let transfers: Vec<_> = changes.clone().filter(|record| record.new_owner.is_some()).collect();
    let erasures: Vec<_> = (changes.clone())
        .filter(|record| record.call.is_erasure() && record.status == CallStatus::Succeeded)
        .collect();
    let mut origins = HashMap::new();
    for write in records {
        for value in write.written_values.iter().copied().chain(write.written_row) {
            let first_erasure = (erasures.iter())
                .filter(|erasure| erasure.erases_value(write, value, !transfers.is_empty()))
                .min_by_key(|erasure| erasure.end_micros);
            origins.insert(value, (write, first_erasure));
        }
    }

    for read in records {
        let is_earlier = |other: &&CallRecord| other.start_micros <= read.end_micros;
        let is_recipient =
            transfers.iter().copied().filter(is_earlier).any(|call| call.new_owner == read.caller);
        // A write without a scope adds to the data of whichever owner created the key.
        let may_be_creator = changes.clone().filter(is_earlier).any(|other| {
            other.caller == read.caller
                && matches!(other.call, Append | SetRow | Remember | Replace)
        });
        for value in &read.returned_values {
            let Some((write, erasure)) = origins.get(value) else {
                return Err(anyhow!("no call wrote {value}, which {read:?} returned"));
            };
            let describe_read = || anyhow!("{read:?}\n  returned {value} of {write:?}");
            let may_own_value = read.caller.is_none()
                || read.caller == write.caller
                || is_recipient
                || (write.caller.is_none() && may_be_creator);
            if !may_own_value {
                return Err(describe_read().context(ViolationKind::CrossedOwners));
            }
            if let Some(erasure) = erasure
                && erasure.end_micros < read.start_micros
                && read.excused_before_micros <= write.start_micros
            {
                let error = anyhow!("{}\n  after {erasure:?}", describe_read());
                return Err(error.context(ViolationKind::ErasedDataReturned));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::CallStatus::*;
    use super::ViolationKind::*;
    use super::*;

    const ADA: Option<Owner> = Some(Owner::Ada);
    const BOB: Option<Owner> = Some(Owner::Bob);

    /// An `Append` writes the value 7, and a `Tail` returns it.
    fn make_record(call: CallName, caller: Option<Owner>, start_micros: u64) -> CallRecord {
        let get_values = |expected_call| if call == expected_call { vec![7] } else { Vec::new() };
        CallRecord {
            call,
            caller,
            start_micros,
            end_micros: start_micros + 5,
            written_values: get_values(Append),
            returned_values: get_values(Tail),
            ..CallRecord::default()
        }
    }

    fn find_violation_kind(records: &[CallRecord]) -> Option<ViolationKind> {
        check_invariants(records).err().as_ref().map(ViolationKind::from_error)
    }

    #[test]
    fn scoped_read_returns_only_own_or_transferred_values() {
        for (writer, new_owner, reader, expected) in [
            (ADA, None, ADA, None),
            (ADA, None, None, None),
            (ADA, None, BOB, Some(CrossedOwners)),
            (None, None, BOB, Some(CrossedOwners)),
            (ADA, BOB, BOB, None),
            (None, ADA, BOB, Some(CrossedOwners)),
        ] {
            let transfer = CallRecord { new_owner, ..make_record(SetOwner, None, 10) };
            let records = [make_record(Append, writer, 0), transfer, make_record(Tail, reader, 20)];
            assert_eq!(find_violation_kind(&records), expected, "{records:?}");
        }
    }

    #[test]
    fn erasure_covers_writes_that_ended_before_it_started() {
        for (status, erasure_start_micros, eraser, excused_before_micros, expected) in [
            (Succeeded, 10, None, 0, Some(ErasedDataReturned)),
            (Aborted, 10, ADA, 0, Some(ErasedDataReturned)),
            (Aborted, 10, BOB, 0, None),
            (OutcomeUnknown, 10, None, 0, None),
            (Aborted, 3, None, 0, None),
            (Succeeded, 18, None, 0, None),
            (Succeeded, 10, None, 16, None),
        ] {
            let records = [
                CallRecord { status, ..make_record(Append, ADA, 0) },
                make_record(Erase, eraser, erasure_start_micros),
                CallRecord { excused_before_micros, ..make_record(Tail, None, 20) },
            ];
            assert_eq!(find_violation_kind(&records), expected, "{records:?}");
        }
    }
}
