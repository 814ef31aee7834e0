//! The record of the calls on one key: what each result says in terms of the model.

use std::rc::Rc;

use agemem_client::Cursor;
use anyhow::{Context, Result, anyhow, bail, ensure};

use super::invariants::{CallRecord, CallStatus, ViolationKind, check_invariants};
use super::linearizability::{Effect, Operation, find_violation};
use super::model::{Observation, Prefix, Write};
use super::protocol::{CANCELLED_ERROR, CallName, Response};
use super::supervisor::Completion;
use super::workload::{PlannedCall, Snapshot, Workload};

/// The number of writes that are printed with a violation.
const REPORTED_WRITE_COUNT: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// It has a result, or an error that says something about the state.
    Checked,
    /// A write that may take effect at any later time, or never.
    Unknown,
    /// It changed nothing, and says nothing about the state.
    Failed,
}

/// When the faults that weaken a guarantee last ended; `u64::MAX` during one.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct FaultTimes {
    /// Postgres was down, or could not commit.
    pub(super) postgres_outage_micros: u64,
    /// Redis lost purges, or clients could not ask Postgres for them.
    pub(super) purge_loss_micros: u64,
    /// Postgres showed commits that it had not acknowledged, and that a failover then discarded.
    pub(super) failover_micros: u64,
}

#[derive(Default)]
pub(super) struct History {
    records: Vec<CallRecord>,
    operations: Vec<Operation>,
    /// The errors that any rewrite since a snapshot explains, even one that restored its entries: the
    /// start of that snapshot's read, the end of the call, and what must hold without a rewrite.
    outdated_cursors: Vec<(u64, u64, Operation)>,
}

impl History {
    /// Fails if the result is wrong in every order of the calls.
    pub(super) fn record_call(
        &mut self,
        planned: &PlannedCall,
        completion: &Completion,
        workload: &mut Workload,
        fault_times: FaultTimes,
    ) -> Result<Outcome> {
        let (request, response) = (&planned.request, completion.response.as_ref());
        let mut status = match response.map(|response| response.error.as_deref()) {
            Some(None) => CallStatus::Succeeded,
            None | Some(Some(CANCELLED_ERROR)) => CallStatus::Aborted,
            Some(Some("OutcomeUnknownError")) => CallStatus::OutcomeUnknown,
            Some(Some(_)) => CallStatus::Failed,
        };
        let has_existed = response.is_some_and(|response| response.existed == Some(true));
        let has_changed_data = has_existed || !request.values.is_empty() || request.row.is_some();
        // Only a call that changed data has waited for the standby. Any other result may come from
        // a state that the failover discards.
        let is_discardable = completion.start_micros < fault_times.failover_micros
            && !(status == CallStatus::Succeeded && has_changed_data);
        if is_discardable && status == CallStatus::Succeeded {
            status = CallStatus::OutcomeUnknown;
        }
        let is_strict =
            !request.cached && (request.call != CallName::Tail || request.cursor.is_none());
        self.records.push(CallRecord {
            call: request.call,
            caller: planned.caller,
            new_owner: planned.new_owner,
            status,
            start_micros: completion.start_micros,
            end_micros: completion.end_micros,
            written_values: request.values.clone(),
            written_row: request.row,
            returned_values: response.map(|response| response.values.clone()).unwrap_or_default(),
            has_existed,
            excused_before_micros: if is_strict { 0 } else { fault_times.purge_loss_micros },
            worker_index: planned.worker_index,
        });
        match (response, status) {
            (_, CallStatus::Failed) if is_discardable => Ok(Outcome::Failed),
            (Some(response), CallStatus::Succeeded | CallStatus::Failed) => self
                .interpret_result(planned, completion, response, workload)
                .with_context(|| format!("{request:?} gave {response:?}")),
            _ => {
                let Some(write) = convert_write(planned, None) else { return Ok(Outcome::Failed) };
                workload.has_aborted_write |= status == CallStatus::Aborted && has_changed_data;
                self.operations.push(Operation {
                    effect: Effect::Write(write),
                    caller: planned.caller,
                    start_micros: completion.start_micros,
                    end_micros: None,
                });
                Ok(Outcome::Unknown)
            }
        }
    }

    fn interpret_result(
        &mut self,
        planned: &PlannedCall,
        completion: &Completion,
        response: &Response,
        workload: &mut Workload,
    ) -> Result<Outcome> {
        let PlannedCall { request, caller, snapshot, .. } = planned;
        let make_operation = |effect, caller| Operation {
            effect,
            caller,
            start_micros: completion.start_micros,
            end_micros: Some(completion.end_micros),
        };
        let make_read = |observation| make_operation(Effect::Read(observation), None);
        let may_be_stale = request.cached && !workload.reads_cached;
        let is_scoped_transfer = caller.and(planned.new_owner).is_some();
        let (values, prefix) = (&response.values, get_prefix(planned));
        if request.call == CallName::Follow && !values.is_empty() {
            let followed = [&prefix[..], values].concat().into();
            self.operations.push(make_read(Observation::StartsWith(followed)));
        }

        if let Some(error) = response.error.as_deref() {
            let observation = match (error, request.call) {
                ("UnavailableError", _) => return Ok(Outcome::Failed),
                ("OwnerMismatchError" | "InvalidError", _) if is_scoped_transfer => {
                    return Ok(Outcome::Checked);
                }
                ("OwnerMismatchError", _) if may_be_stale && caller.is_some() => {
                    return Ok(Outcome::Checked);
                }
                ("NotFoundError", CallName::Update | CallName::SetMemoryOwner) => {
                    Observation::Unlisted(None)
                }
                ("OwnerMismatchError", _) => {
                    Observation::NotOwnedBy(caller.context("the call names no owner")?)
                }
                ("ConflictError", CallName::SetRow) => {
                    Observation::RowDiffersFrom(planned.expected_row.context("no version")?)
                }
                ("ConflictError", CallName::Replace)
                | ("HistoryGoneError", CallName::Tail | CallName::Truncate) => {
                    Observation::DoesNotStartWith(prefix)
                }
                ("ConflictError", CallName::Append) | ("HistoryGoneError", CallName::Follow) => {
                    let observation = match request.call {
                        CallName::Append => Observation::DiffersFrom(prefix),
                        _ => Observation::DoesNotStartWith(prefix),
                    };
                    let since_micros = snapshot.as_ref().context("no cursor")?.read_start_micros;
                    let operation = make_read(observation);
                    self.outdated_cursors.push((since_micros, completion.end_micros, operation));
                    return Ok(Outcome::Checked);
                }
                _ => bail!("unexpected error"),
            };
            self.operations.push(make_read(observation));
            return Ok(Outcome::Checked);
        }

        if is_scoped_transfer || response.ids.iter().any(|id| *id != request.key) {
            return Err(anyhow!("the call left its scope").context(ViolationKind::CrossedOwners));
        }
        let parse_cursor = || -> Result<Cursor> {
            Ok(response.cursor.as_deref().context("the response has no cursor")?.parse()?)
        };
        let limit = request.limit.unwrap_or(usize::MAX);
        let observation = match (request.call, snapshot) {
            (CallName::Tail, Some(snapshot)) => {
                let is_exact = parse_cursor()? == snapshot.cursor.parse::<Cursor>()?
                    && *values == prefix[prefix.len().saturating_sub(limit)..];
                ensure!(is_exact, "the history at this cursor is {prefix:?}");
                return Ok(Outcome::Checked);
            }
            _ if may_be_stale => return Ok(Outcome::Checked),
            (
                CallName::ListSessions
                | CallName::ListMemories
                | CallName::Search
                | CallName::EraseOwner,
                _,
            ) if response.ids.is_empty() && response.existed != Some(true) => {
                self.operations.push(make_read(Observation::Unlisted(*caller)));
                return Ok(Outcome::Checked);
            }
            (CallName::ListSessions, _) => Observation::Listed(values.first().copied()),
            (CallName::Tail, None) => {
                let (cursor, read_start_micros) = (parse_cursor()?, completion.start_micros);
                let length = cursor.seq() as usize;
                if length == values.len() {
                    let (cursor, values) = (cursor.to_string(), values[..].into());
                    let snapshot = Snapshot { cursor, values, read_start_micros };
                    workload.snapshot = Some(Rc::new(snapshot));
                }
                Observation::Tail { length, limit, values: values.clone() }
            }
            (CallName::Follow, _) => {
                ensure!(values.len() == limit, "follow ended before limit={limit}");
                return Ok(Outcome::Checked);
            }
            (CallName::Recall | CallName::ListMemories | CallName::Search, _) => {
                Observation::Tail { length: values.len(), limit, values: values.clone() }
            }
            (CallName::Row, _) => {
                workload.row = response.version.zip(values.first().copied());
                Observation::Row(values.first().copied())
            }
            _ => {
                let write = convert_write(planned, Some(response)).context("an invalid request")?;
                self.operations.push(make_operation(Effect::Write(write), *caller));
                if request.call == CallName::Append {
                    // It has its own instant: a `replace` may come between an append and its retry.
                    let (length, values) = (parse_cursor()?.seq() as usize, request.values.clone());
                    self.operations.push(make_read(Observation::Contains { length, values }));
                }
                return Ok(Outcome::Checked);
            }
        };
        self.operations.push(make_operation(Effect::Read(observation), *caller));
        Ok(Outcome::Checked)
    }

    pub(super) fn check_calls(self) -> Result<()> {
        check_invariants(&self.records)?;
        self.check_linearizability().context(ViolationKind::NotLinearizable)
    }

    /// Fails with the first operation that no order explains, and the writes before it.
    fn check_linearizability(mut self) -> Result<()> {
        for (since_micros, until_micros, operation) in self.outdated_cursors {
            let is_explained = self.operations.iter().any(|other| {
                matches!(&other.effect, Effect::Write(write) if is_rewrite(write))
                    && other.start_micros <= until_micros
                    && other.end_micros.is_none_or(|end_micros| end_micros >= since_micros)
            });
            self.operations.extend((!is_explained).then_some(operation));
        }
        self.operations.sort_by_key(|operation| operation.start_micros);
        let Some(violation) = find_violation(&self.operations) else { return Ok(()) };
        let is_earlier_write = |other: &&Operation| {
            matches!(other.effect, Effect::Write(_))
                && Some(other.start_micros) <= violation.end_micros
        };
        let writes = self.operations.iter().rev().filter(is_earlier_write);
        let lines = writes.take(REPORTED_WRITE_COUNT).map(|write| format!("\n  after {write:?}"));
        bail!("no order of the calls explains {violation:?}{}", lines.collect::<String>())
    }
}

fn is_rewrite(write: &Write) -> bool {
    !matches!(write, Write::Append { .. } | Write::SetRow { .. })
}

/// The history at the call's cursor; empty if it has none.
fn get_prefix(planned: &PlannedCall) -> Prefix {
    planned.snapshot.as_ref().map(|snapshot| snapshot.values.clone()).unwrap_or_default()
}

/// `None` for a call that cannot change the state. Without `response`, the result is unknown.
fn convert_write(planned: &PlannedCall, response: Option<&Response>) -> Option<Write> {
    let request = &planned.request;
    let (values, prefix) = (request.values.clone(), get_prefix(planned));
    Some(match request.call {
        CallName::Append => {
            let expected = planned.snapshot.is_some().then_some(prefix);
            Write::Append { values, row: request.row, expected }
        }
        CallName::Pop => Write::Pop { result: response.map(|found| found.values.first().copied()) },
        CallName::Clear => Write::Clear,
        CallName::Truncate => Write::Truncate(prefix),
        CallName::Replace => Write::Replace { prefix, values },
        CallName::Erase | CallName::Forget | CallName::EraseOwner => {
            Write::Erase { result: response.map(|found| found.existed == Some(true)) }
        }
        CallName::SetOwner | CallName::SetMemoryOwner if planned.caller.is_some() => return None,
        CallName::SetOwner => Write::SetOwner(planned.new_owner?),
        CallName::SetMemoryOwner => Write::SetMemoryOwner(planned.new_owner?),
        CallName::Update => Write::Update(*values.first()?),
        CallName::SetRow => Write::SetRow { row: request.row?, expected: planned.expected_row },
        CallName::Remember => Write::Remember(*values.first()?),
        CallName::Tail
        | CallName::Follow
        | CallName::Row
        | CallName::Recall
        | CallName::ListSessions
        | CallName::ListMemories
        | CallName::Search => return None,
    })
}
