//! Appending to a log. The concurrent changes of a thread share a transaction.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use agemem_core::checkpoint::{Change, Checkpoint, LogError, RecordWriter, build_segment};
use futures_util::future::select_all;
use tokio_util::sync::CancellationToken;

use super::log::{CheckpointLog, LoadedIndex, LogPosition, convert_error};
use crate::{Cursor, Error, NewEntry, Result};

/// How long a deferred change waits for another, whose transaction it can share.
const COMMIT_DELAY: Duration = Duration::from_millis(5);
/// A batch takes no further change beyond this size.
const MAX_BATCH_BYTES: usize = 8 << 20;
/// A segment starts when the last one exceeds this size, and this multiple of the current state.
const MIN_SEGMENT_BYTES: usize = 2 << 20;
const SEGMENT_GROWTH_FACTOR: usize = 4;

/// How a change is appended.
#[derive(Debug, Clone, Default)]
pub struct ChangeOptions {
    /// Whether a checkpoint usually follows within milliseconds.
    pub is_deferred: bool,
    /// The first epoch that a run has seen, or 0. Its change fails with [`Error::HistoryGone`] if the
    /// thread was erased since, or the root checkpoint that it continues was removed.
    pub run_epoch: u64,
    /// Starts a segment at this size, whatever the size of the state.
    pub segment_bytes: Option<usize>,
}

impl ChangeOptions {
    fn has_other_epoch(&self, loaded: &LoadedIndex) -> bool {
        ![0, loaded.cursor.position().epoch].contains(&self.run_epoch)
    }
}

/// The result of a change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChangeOutcome {
    /// The log after it.
    pub position: LogPosition,
    /// The number of checkpoints that are new.
    pub added_count: usize,
    /// If there are any, nothing is stored: repeat the change with the values of these channels.
    pub missing_channels: Vec<String>,
}

struct PendingChange {
    change: Change,
    options: ChangeOptions,
    result: OnceLock<Result<ChangeOutcome>>,
    /// Cancelled once it has a result, or its caller is gone.
    is_over: CancellationToken,
}

impl PendingChange {
    fn set_result(&self, result: Result<ChangeOutcome>) {
        let _ = self.result.set(result);
        self.is_over.cancel();
    }
}

/// Why a batch has no records.
enum BatchFailure {
    NotLoaded,
    /// The result of the change at this index, if the index of the log is current.
    Refused(usize, Box<Result<ChangeOutcome>>),
}

pub(super) fn to_entries(records: Vec<Vec<u8>>) -> Vec<NewEntry> {
    records.into_iter().map(|record| NewEntry::from_binary(&record)).collect()
}

/// The entries of as many leading changes as fit, and the number of new checkpoints of each.
fn build_batch(
    loaded: &LoadedIndex,
    batch: &[Arc<PendingChange>],
) -> Result<(Vec<NewEntry>, Vec<usize>), BatchFailure> {
    let (mut writer, mut added_counts) = (RecordWriter::new(&loaded.index), Vec::new());
    let first_bytes = writer.count_bytes();
    for (index, PendingChange { change, options, .. }) in batch.iter().map(Arc::as_ref).enumerate()
    {
        let convert_failure = |error| match error {
            LogError::NotLoaded => BatchFailure::NotLoaded,
            LogError::MissingValues(missing_channels) => BatchFailure::Refused(
                index,
                Box::new(Ok(ChangeOutcome {
                    position: loaded.get_position(),
                    added_count: 0,
                    missing_channels,
                })),
            ),
            error => {
                BatchFailure::Refused(index, Box::new(Err(convert_error(error, &loaded.cursor))))
            }
        };
        if let Change::Checkpoint(new) = change
            && let Checkpoint { namespace, parent_id: Some(parent_id), .. } = &new.checkpoint
            && namespace.is_empty()
            && options.has_other_epoch(loaded)
            && !loaded.index.has_checkpoint("", Some(parent_id)).map_err(convert_failure)?
        {
            return Err(BatchFailure::Refused(index, Box::new(Err(Error::HistoryGone))));
        }
        added_counts.push(writer.add_change(change).map_err(convert_failure)?);
        if writer.count_bytes() > first_bytes + MAX_BATCH_BYTES {
            if index > 0 {
                // A change that exceeds a limit must fail alone.
                return build_batch(loaded, &batch[..index]);
            }
            break;
        }
    }
    Ok((to_entries(writer.into_records()), added_counts))
}

impl CheckpointLog {
    /// Appends a change, and returns once it is committed. It is stored whole or not at all.
    pub async fn append_change(
        &self,
        change: Change,
        options: ChangeOptions,
    ) -> Result<ChangeOutcome> {
        let own = Arc::new(PendingChange {
            change,
            options,
            result: OnceLock::new(),
            is_over: CancellationToken::new(),
        });
        let _guard = own.is_over.drop_guard_ref();
        self.state.queue.lock().push(own.clone());
        let _removal = QueueCleanup(self, &own);
        if own.options.is_deferred {
            let _ = tokio::time::timeout(COMMIT_DELAY, own.is_over.cancelled()).await;
        }
        if let Some(mut slot) = own.is_over.run_until_cancelled(self.state.loaded.lock()).await {
            while own.result.get().is_none() {
                let mut batch = self.select_batch();
                if let Err(error) = self.commit_batch(&mut slot, &mut batch).await {
                    batch.iter().for_each(|pending| pending.set_result(Err(error.clone())));
                }
            }
            if !matches!(own.change, Change::Writes(..)) && matches!(own.result.get(), Some(Ok(_)))
            {
                // The change is committed, and a later one tries again.
                let _ = self.start_segment_if_due(&mut slot, own.options.segment_bytes).await;
            }
        }
        own.result.get().cloned().expect("only a result ends the wait")
    }

    /// The oldest waiting changes that one writer can take.
    fn select_batch(&self) -> Vec<Arc<PendingChange>> {
        let mut batch: Vec<Arc<PendingChange>> = Vec::new();
        let queue = self
            .state
            .queue
            .lock()
            .clone()
            .into_iter()
            .filter_map(|pending| pending.downcast::<PendingChange>().ok());
        for pending in queue.filter(|pending| !pending.is_over.is_cancelled()).take(256) {
            if !batch.iter().all(|earlier| earlier.change.is_independent_of(&pending.change)) {
                break;
            }
            batch.push(pending);
        }
        batch
    }

    /// Gives a result to at least one change, unless a caller cancels. An error is that of `batch`.
    async fn commit_batch(
        &self,
        slot: &mut Option<LoadedIndex>,
        batch: &mut Vec<Arc<PendingChange>>,
    ) -> Result<()> {
        let mut is_current = false;
        while !batch.is_empty() {
            if let Some(loaded) = slot
                && batch.iter().any(|pending| pending.options.has_other_epoch(loaded))
            {
                // Epochs are times, and a rewrite keeps the time at which the session was created.
                let created_at = self
                    .session
                    .get_shared()
                    .store
                    .read_creation_time(&self.session.target)
                    .await?;
                let is_erased = |pending: &mut Arc<PendingChange>| {
                    let run_time = UNIX_EPOCH + Duration::from_micros(pending.options.run_epoch);
                    pending.options.run_epoch > 0
                        && created_at.is_none_or(|created_at| created_at > run_time)
                };
                batch
                    .extract_if(.., is_erased)
                    .for_each(|pending| pending.set_result(Err(Error::HistoryGone)));
                if batch.is_empty() {
                    break;
                }
            }
            match slot.as_ref().map(|loaded| build_batch(loaded, batch)) {
                Some(Ok((entries, added_counts))) => {
                    batch.truncate(added_counts.len());
                    // A change whose caller is gone must not be stored after a later erasure.
                    let cancellations = select_all(
                        batch.iter().map(|pending| Box::pin(pending.is_over.cancelled())),
                    );
                    let result = tokio::select! {
                        biased;
                        _ = cancellations => return Ok(()),
                        result = self.append_entries(slot, entries) => result?,
                    };
                    if let Some(position) = result {
                        for (pending, added_count) in batch.iter().zip(added_counts) {
                            pending.set_result(Ok(ChangeOutcome {
                                position: position.clone(),
                                added_count,
                                missing_channels: Vec::new(),
                            }));
                        }
                        return Ok(());
                    }
                    self.refresh_index(slot, 1).await?
                }
                Some(Err(BatchFailure::NotLoaded)) => self.load_earlier_segments(slot, 1).await?,
                Some(Err(BatchFailure::Refused(index, result))) if is_current => {
                    batch.remove(index).set_result(*result)
                }
                _ => self.refresh_index(slot, 1).await?,
            }
            is_current = true;
        }
        Ok(())
    }

    /// Appends entries that were built from the index in `slot`. `None` if that is outdated.
    pub(super) async fn append_entries(
        &self,
        slot: &mut Option<LoadedIndex>,
        entries: Vec<NewEntry>,
    ) -> Result<Option<LogPosition>> {
        let Some(expected): Option<Cursor> = slot.as_ref().map(|loaded| loaded.cursor.clone())
        else {
            return Ok(None);
        };
        let cursor = match self.session.append_at(&expected, entries.clone()).await {
            Err(Error::Conflict { .. }) => return Ok(None),
            result => result?,
        };
        let mut loaded = slot.take().expect("it was there before the append");
        if entries.first().is_some_and(|entry| {
            agemem_core::checkpoint::get_segment_offset(&entry.get_body()[1..]) == Ok(0)
        }) {
            (loaded.index, loaded.next_segment_bytes) = Default::default();
        }
        let loaded = loaded.apply_entries(entries.into_iter().map(NewEntry::into_body), cursor)?;
        let position = loaded.get_position();
        self.store_index(slot, loaded);
        Ok(Some(position))
    }

    /// Appends a copy of the current state, if that is small beside the last segment.
    async fn start_segment_if_due(
        &self,
        slot: &mut Option<LoadedIndex>,
        fixed_bytes: Option<usize>,
    ) -> Result<()> {
        while let Some(loaded) = slot {
            let (_, segment_bytes) = loaded.index.get_segment_size();
            if segment_bytes
                < fixed_bytes.unwrap_or(MIN_SEGMENT_BYTES.max(loaded.next_segment_bytes))
            {
                break;
            }
            let writer = match build_segment(&loaded.index) {
                Err(LogError::NotLoaded) => {
                    self.load_earlier_segments(slot, 1).await?;
                    continue;
                }
                result => result.map_err(|error| convert_error(error, &loaded.cursor))?,
            };
            let (min_bytes, records) =
                (SEGMENT_GROWTH_FACTOR * writer.count_bytes(), writer.into_records());
            loaded.next_segment_bytes = min_bytes.max(segment_bytes / 8 * 9);
            if fixed_bytes.is_some() || segment_bytes >= min_bytes {
                self.append_entries(slot, to_entries(records)).await?;
            }
            break;
        }
        Ok(())
    }
}

/// Removes a change from the queue when its call ends.
struct QueueCleanup<'a>(&'a CheckpointLog, &'a Arc<PendingChange>);

impl Drop for QueueCleanup<'_> {
    fn drop(&mut self) {
        self.0
            .state
            .queue
            .lock()
            .retain(|pending| !std::ptr::addr_eq(Arc::as_ptr(pending), Arc::as_ptr(self.1)));
    }
}
