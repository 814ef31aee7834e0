//! Runs the calls on one key after another, through random workers, and checks each key's history.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use agemem_client::Client;
use anyhow::{Context, Result};
use fastrand::Rng;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::history::{FaultTimes, History, Outcome};
use super::invariants::ViolationKind;
use super::protocol::CallName;
use super::supervisor::{Completion, WorkerHandle};
use super::worker::execute_request;
use super::workload::{KeyKind, MAX_FOLLOWED_ENTRIES, PlannedCall, Workload};
use crate::system::get_monotonic_micros;

/// The check takes exponential time in the sum of these two.
const CALLERS_PER_KEY: usize = 4;
const MAX_UNKNOWN_WRITES_PER_KEY: usize = 3;
/// A call without a response after this time is a violation.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(90);
/// How late the write of a cancelled call or a killed worker may reach Postgres.
pub(super) const MAX_WRITE_DELAY: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// What the driver shares with the thread that injects faults.
#[derive(Default)]
pub(super) struct RunState {
    pub(super) is_stopping: AtomicBool,
    /// While it is set, some calls are cancelled.
    pub(super) is_cancelling: AtomicBool,
    pub(super) fault_times: Mutex<FaultTimes>,
    pub(super) checked_call_count: AtomicU64,
    pub(super) unknown_call_count: AtomicU64,
    pub(super) failed_call_count: AtomicU64,
    pub(super) key_count: AtomicU64,
    pub(super) violation_counts: Mutex<BTreeMap<ViolationKind, u64>>,
    pub(super) slowest_read_micros: AtomicU64,
}

pub(super) struct Driver<'a> {
    pub(super) workers: &'a [WorkerHandle],
    /// It reads Postgres directly, without any cache or proxy.
    pub(super) reference_client: &'a Client,
    pub(super) state: &'a RunState,
    pub(super) reads_cached: bool,
}

/// The state of one key, which its callers share.
struct KeyRun {
    workload: Workload,
    history: History,
    /// The worker that gets most calls, as with a load balancer that has session affinity.
    preferred_worker_index: Option<usize>,
    remaining_call_count: usize,
    unknown_write_count: usize,
    followers: Vec<(PlannedCall, oneshot::Receiver<Completion>)>,
}

impl Driver<'_> {
    /// Runs until `is_stopping` is set.
    pub(super) async fn run_keys(&self, mut rng: Rng) {
        while !self.state.is_stopping.load(Relaxed) {
            let workload = Workload::new(rng.fork(), self.reads_cached);
            let (key, erasure) = (workload.key.clone(), workload.kind.get_erasure());
            if let Err(violation) = self.run_key(workload).await {
                eprintln!("violation on {key}: {violation:#}");
                let kind = ViolationKind::from_error(&violation);
                *self.state.violation_counts.lock().entry(kind).or_default() += 1;
            }
            // Each failover copies the database to a new standby, so it is kept small.
            drop(self.workers[0].send_request(PlannedCall::new(erasure, &key).request));
            self.state.key_count.fetch_add(1, Relaxed);
        }
    }

    async fn run_key(&self, mut workload: Workload) -> Result<()> {
        let run = RefCell::new(KeyRun {
            preferred_worker_index: (workload.rng.bool())
                .then(|| workload.rng.usize(..self.workers.len())),
            remaining_call_count: workload.rng.usize(20..800),
            workload,
            history: History::default(),
            unknown_write_count: 0,
            followers: Vec::new(),
        });
        try_join_all((0..CALLERS_PER_KEY).map(|_| self.run_caller(&run))).await?;
        let mut run = run.into_inner();

        // After this append, every follower has its entries or has seen a rewrite.
        if !run.followers.is_empty() {
            self.call_reference_client(&mut run, CallName::Append, MAX_FOLLOWED_ENTRIES).await?;
        }
        for (planned, receiver) in std::mem::take(&mut run.followers) {
            let completion = receive_completion(&planned, receiver).await?;
            self.record_call(&mut run, &planned, &completion)?;
        }
        if run.unknown_write_count > 0 {
            sleep(MAX_WRITE_DELAY).await;
        }
        let final_reads = match run.workload.kind {
            KeyKind::Memory => &[CallName::Recall][..],
            _ => &[CallName::Tail, CallName::Row],
        };
        for call in final_reads {
            self.call_reference_client(&mut run, *call, 0).await?;
        }
        run.history.check_calls()
    }

    async fn run_caller(&self, run: &RefCell<KeyRun>) -> Result<()> {
        loop {
            let Some((planned, receiver)) = self.start_call(&mut run.borrow_mut()) else {
                return Ok(());
            };
            if planned.request.call == CallName::Follow {
                run.borrow_mut().followers.push((planned, receiver));
                continue;
            }
            let completion = receive_completion(&planned, receiver).await?;
            let outcome = self.record_call(&mut run.borrow_mut(), &planned, &completion)?;
            if outcome != Outcome::Checked && planned.request.cancel_after_ms.is_none() {
                sleep(RETRY_DELAY).await;
            }
        }
    }

    /// `None` if the key gets no more calls.
    fn start_call(&self, run: &mut KeyRun) -> Option<(PlannedCall, oneshot::Receiver<Completion>)> {
        run.remaining_call_count = run.remaining_call_count.checked_sub(1)?;
        let is_exhausted = run.unknown_write_count
            >= MAX_UNKNOWN_WRITES_PER_KEY + usize::from(run.workload.has_aborted_write);
        if is_exhausted || self.state.is_stopping.load(Relaxed) {
            return None;
        }
        let (mut planned, rng) = (run.workload.plan_call(), &mut run.workload.rng);
        if self.state.is_cancelling.load(Relaxed)
            && rng.u8(..4) == 0
            && run.unknown_write_count < MAX_UNKNOWN_WRITES_PER_KEY
        {
            let max_delay_ms = 1 << rng.u8(..8);
            planned.request.cancel_after_ms = Some(rng.u64(..max_delay_ms));
        }
        let preferred_index = run.preferred_worker_index.filter(|_| rng.u8(..8) > 0);
        let worker_index = preferred_index.unwrap_or(rng.usize(..self.workers.len()));
        planned.worker_index = Some(worker_index);
        let receiver = self.workers[worker_index].send_request(planned.request.clone());
        Some((planned, receiver))
    }

    /// Repeats the call until it succeeds.
    async fn call_reference_client(
        &self,
        run: &mut KeyRun,
        call: CallName,
        value_count: usize,
    ) -> Result<()> {
        let repeat_call = async {
            loop {
                let planned = PlannedCall::new(call, &run.workload.key).with_values(value_count);
                let start_micros = get_monotonic_micros();
                let response = Some(execute_request(self.reference_client, &planned.request).await);
                let completion =
                    Completion { start_micros, end_micros: get_monotonic_micros(), response };
                if self.record_call(run, &planned, &completion)? == Outcome::Checked {
                    return Ok(());
                }
                sleep(RETRY_DELAY).await;
            }
        };
        timeout(RESPONSE_TIMEOUT, repeat_call).await.context("Postgres stays unavailable")?
    }

    fn record_call(
        &self,
        run: &mut KeyRun,
        planned: &PlannedCall,
        completion: &Completion,
    ) -> Result<Outcome> {
        let fault_times = *self.state.fault_times.lock();
        let outcome =
            run.history.record_call(planned, completion, &mut run.workload, fault_times)?;
        let counter = match outcome {
            Outcome::Checked => &self.state.checked_call_count,
            Outcome::Unknown => &self.state.unknown_call_count,
            Outcome::Failed => &self.state.failed_call_count,
        };
        counter.fetch_add(1, Relaxed);
        run.unknown_write_count += usize::from(outcome == Outcome::Unknown);
        if planned.request.call.has_read_level()
            && completion.start_micros > fault_times.postgres_outage_micros
        {
            let duration_micros = completion.end_micros - completion.start_micros;
            self.state.slowest_read_micros.fetch_max(duration_micros, Relaxed);
        }
        Ok(outcome)
    }
}

async fn receive_completion(
    planned: &PlannedCall,
    receiver: oneshot::Receiver<Completion>,
) -> Result<Completion> {
    let describe_timeout =
        || format!("no response within {RESPONSE_TIMEOUT:?} to {:?}", planned.request);
    Ok(timeout(RESPONSE_TIMEOUT, receiver).await.with_context(describe_timeout)??)
}
