//! Reading a log through an index that the local cache keeps.

use std::sync::{Arc, Weak};

use agemem_core::checkpoint::{
    Blob, ChannelHistory, Checkpoint, LogError, ThreadIndex, Transcript, get_segment_offset,
};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::local::AttachmentSlot;
use crate::model::{BINARY_MARKER, EntryBody};
use crate::state::{ThreadKey, ThreadRegistry};
use crate::{Attachment, Cursor, Error, Level, PageRange, Result, Session};

/// Covers the records that are appended between two reads of a tail.
const LOAD_MARGIN: usize = 8;

/// The state of a log that a call has seen.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LogPosition {
    /// The cursor of its session.
    pub cursor: Cursor,
    /// The seq before its last segment. What a caller has derived from earlier ones can be dropped.
    pub segment_seq: u64,
}

pub(super) struct LoadedIndex {
    pub(super) cursor: Cursor,
    pub(super) index: ThreadIndex,
    /// The size of the last segment below which it is not worth building the next.
    pub(super) next_segment_bytes: usize,
}

impl LoadedIndex {
    pub(super) fn get_position(&self) -> LogPosition {
        let segment_seq = self.cursor.seq() - self.index.get_segment_size().0 as u64;
        LogPosition { cursor: self.cursor.clone(), segment_seq }
    }

    /// The index after these entries, which lead to `cursor`.
    pub(super) fn apply_entries(
        mut self,
        entries: impl IntoIterator<Item = Bytes>,
        cursor: Cursor,
    ) -> Result<Self> {
        for entry in entries {
            let is_binary = entry.first() == Some(&BINARY_MARKER);
            let record = if is_binary { entry.slice(1..) } else { Bytes::new() };
            self.index.apply_record(&record).map_err(|error| convert_error(error, &cursor))?;
        }
        Ok(Self { cursor, ..self })
    }

    pub(super) fn is_complete(&self) -> bool {
        self.index.count_records() as u64 == self.cursor.seq()
    }
}

pub(super) fn convert_error(error: LogError, cursor: &Cursor) -> Error {
    match error {
        LogError::Invalid(message) => Error::Invalid(message),
        LogError::Damaged(cause) => Error::Invalid(format!(
            "the log of a thread is damaged: {cause}; its cursor is {cursor}"
        )),
        LogError::TranscriptConflict(message) => {
            Error::Conflict { message, current: cursor.clone() }
        }
        LogError::NotLoaded | LogError::MissingValues(_) => Error::Internal(format!("{error:?}")),
    }
}

/// What the concurrent calls on a thread share, also while the local cache does not hold it.
pub(super) struct ThreadState {
    /// A call takes the index out while it changes it, so no failure leaves it half updated.
    pub(super) loaded: tokio::sync::Mutex<Option<LoadedIndex>>,
    /// The appends that wait for `loaded`. Their type is that of the write queue.
    pub(super) queue: Mutex<Vec<Attachment>>,
    registration: (Arc<ThreadRegistry>, ThreadKey),
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        let (mut states, key) = (self.registration.0.lock(), &self.registration.1);
        if states.get(key).is_some_and(|state| state.strong_count() == 0) {
            states.remove(key);
        }
    }
}

/// The checkpoints of one thread. See [`Session::open_checkpoint_log`].
#[derive(Clone)]
pub struct CheckpointLog {
    pub(super) session: Session,
    pub(super) state: Arc<ThreadState>,
}

impl Session {
    /// This session as the log of a LangGraph thread. It does no I/O.
    pub fn open_checkpoint_log(&self) -> CheckpointLog {
        let shared = self.get_shared();
        let cached = shared.local.get_attachment(&self.target, AttachmentSlot::ThreadIndex);
        let state = cached.unwrap_or_else(|| {
            let key = (
                self.target.key.clone(),
                self.target.scope.owner.clone(),
                self.target.scope.kind.clone(),
            );
            let mut states = shared.thread_states.lock();
            states.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
                let registration = (shared.thread_states.clone(), key.clone());
                let state: Attachment = Arc::new(ThreadState {
                    loaded: None.into(),
                    queue: Mutex::default(),
                    registration,
                });
                states.insert(key, Arc::downgrade(&state));
                state
            })
        });
        CheckpointLog {
            session: self.clone(),
            state: state.downcast().expect("the slot holds a ThreadState"),
        }
    }
}

impl CheckpointLog {
    /// The checkpoint with this id, or without one the latest of the namespace.
    pub async fn get_checkpoint(
        &self,
        namespace: &str,
        id: Option<&str>,
    ) -> Result<(Option<Checkpoint>, LogPosition)> {
        self.query_index(|loaded| {
            Ok((loaded.index.get_checkpoint(namespace, id)?, loaded.get_position()))
        })
        .await
    }

    /// The first `head` entries of a transcript.
    pub async fn get_transcript(&self, namespace: &str, id: &str, head: u64) -> Result<Transcript> {
        self.query_index(|loaded| loaded.index.get_transcript(namespace, id, head)).await
    }

    /// The history of each channel before the checkpoint with this id, or else before the latest.
    pub async fn get_channel_histories(
        &self,
        namespace: &str,
        id: Option<&str>,
        channels: &[String],
    ) -> Result<Vec<ChannelHistory>> {
        self.query_index(|loaded| loaded.index.get_histories(namespace, id, channels)).await
    }

    /// The id and the metadata of every checkpoint, in no order.
    pub async fn list_metadata(&self) -> Result<Vec<(String, Blob)>> {
        self.query_whole_log(|loaded| Ok(loaded.index.list_metadata())).await
    }

    pub(super) async fn query_whole_log<T>(
        &self,
        query: impl Fn(&LoadedIndex) -> Result<T, LogError>,
    ) -> Result<T> {
        self.run_query(usize::MAX, |loaded| {
            if loaded.is_complete() { query(loaded) } else { Err(LogError::NotLoaded) }
        })
        .await
    }

    /// The result of `query` on the current log, of which it loads as many segments as that needs.
    pub(super) async fn query_index<T>(
        &self,
        query: impl Fn(&LoadedIndex) -> Result<T, LogError>,
    ) -> Result<T> {
        self.run_query(1, query).await
    }

    async fn run_query<T>(
        &self,
        min_record_count: usize,
        query: impl Fn(&LoadedIndex) -> Result<T, LogError>,
    ) -> Result<T> {
        // Outside the lock, so that concurrent reads share a query and fail together.
        let is_unloaded = self.state.loaded.try_lock().is_ok_and(|loaded| loaded.is_none());
        let head = if is_unloaded { None } else { Some(self.session.cursor().await?) };
        let mut slot = self.state.loaded.lock().await;
        if slot.as_ref().is_none_or(|loaded| Some(&loaded.cursor) != head.as_ref()) {
            self.refresh_index(&mut slot, min_record_count).await?;
        }
        loop {
            let loaded = slot.as_ref().expect("it has been loaded");
            match query(loaded) {
                Err(LogError::NotLoaded) => {
                    self.load_earlier_segments(&mut slot, min_record_count).await?
                }
                result => return result.map_err(|error| convert_error(error, &loaded.cursor)),
            }
        }
    }

    /// Brings the index up to date, or loads at least `min_record_count` records.
    pub(super) async fn refresh_index(
        &self,
        slot: &mut Option<LoadedIndex>,
        min_record_count: usize,
    ) -> Result<()> {
        if let Some(known) =
            slot.as_ref().map(|loaded| loaded.cursor.clone()).filter(|known| known.seq() > 0)
        {
            // The cursor of the last known entry shows whether the history before it is unchanged.
            let page = self
                .session
                .page(&PageRange { after: known.seq() - 1, ..PageRange::default() })
                .await?;
            if let [first, added @ ..] = &page.entries[..]
                && first.cursor == known
                && known.seq() + added.len() as u64 == page.cursor.seq()
                && added.iter().all(|entry| get_segment_offset(&entry.body[1..]) != Ok(0))
                && let Some(loaded) = slot.take()
            {
                let entries = added.iter().map(|entry| entry.body.clone());
                self.store_index(slot, loaded.apply_entries(entries, page.cursor.clone())?);
                return Ok(());
            }
        }
        self.load_index(slot, min_record_count).await
    }

    pub(super) async fn load_earlier_segments(
        &self,
        slot: &mut Option<LoadedIndex>,
        min_record_count: usize,
    ) -> Result<()> {
        let record_count = slot.as_ref().map_or(0, |loaded| loaded.index.count_records());
        self.load_index(slot, min_record_count.max(2 * record_count + 1)).await
    }

    /// Loads the segments that hold the last `min_record_count` records.
    async fn load_index(
        &self,
        slot: &mut Option<LoadedIndex>,
        min_record_count: usize,
    ) -> Result<()> {
        *slot = None;
        let mut limit = min_record_count;
        let (tail, start_index) = loop {
            let tail = self.session.tail(limit, Level::Strict).await?;
            let Some(index) = tail.entries.len().checked_sub(min_record_count) else {
                break (tail, 0);
            };
            let record = tail.entries[index].as_binary().unwrap_or_default();
            let offset =
                get_segment_offset(record).map_err(|error| convert_error(error, &tail.cursor))?;
            if offset <= index || tail.get_first_seq() == 1 {
                break (tail, index.saturating_sub(offset));
            }
            limit = min_record_count + offset + LOAD_MARGIN;
        };
        let entries =
            tail.entries.into_iter().skip(start_index).map(Bytes::from_owner::<EntryBody>);
        let empty = LoadedIndex {
            cursor: tail.cursor.clone(),
            index: ThreadIndex::default(),
            next_segment_bytes: 0,
        };
        let mut loaded = empty.apply_entries(entries, tail.cursor)?;
        if loaded.is_complete() {
            loaded.index.mark_complete();
        }
        self.store_index(slot, loaded);
        Ok(())
    }

    /// Keeps `loaded`, and makes the local cache count it.
    pub(super) fn store_index(&self, slot: &mut Option<LoadedIndex>, loaded: LoadedIndex) {
        let (state, size_bytes): (Attachment, _) =
            (self.state.clone(), loaded.index.get_size_bytes());
        let Session { shared, target } = &self.session;
        shared.local.set_attachment(
            target,
            AttachmentSlot::ThreadIndex,
            &loaded.cursor,
            &state,
            size_bytes,
        );
        *slot = Some(loaded);
    }
}
