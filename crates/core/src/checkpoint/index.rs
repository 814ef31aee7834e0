//! The index of a log's last segments, and the queries on it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use super::definitions::{DefinitionSource, Definitions, Reference};
use super::record::{
    CheckpointRecord, Histories, Payload, RecordParser, TranscriptRecord, find_value,
    get_segment_offset,
};
use super::value::{Blob, ChannelHistory, Checkpoint, Write};
use super::{Key, LogError, Result, to_key};

/// Estimates of memory use, beside the bytes of a record.
const RECORD_OVERHEAD_BYTES: usize = 1000;
const DEFINITION_OVERHEAD_BYTES: usize = 220;

pub(super) struct IndexedCheckpoint {
    pub(super) key: Key,
    pub(super) record: CheckpointRecord,
    /// The number of loaded records before its first one.
    pub(super) position: usize,
    /// The channels that its first record inherits. A copy in a later segment inherits any channel.
    pub(super) delta_channels: Vec<String>,
}

impl IndexedCheckpoint {
    pub(super) fn get_sort_key(&self) -> &str {
        self.record.sort_key.as_deref().unwrap_or(&self.key.1)
    }
}

#[derive(Default)]
pub(super) struct IndexedWrites {
    /// In the order of the log, with those that are repeated or replaced.
    pub(super) rows: Vec<Write<Reference>>,
    pub(super) last_position: usize,
}

/// Which checkpoints to list.
#[derive(Debug, Clone, Default)]
pub struct CheckpointRange {
    /// Only those of this namespace.
    pub namespace: Option<String>,
    /// Only those with this id.
    pub id: Option<String>,
    /// Only those that are older than the one with this id.
    pub before: Option<String>,
    /// The sort key and the namespace of the last one of the previous page.
    pub after: Option<(String, String)>,
}

/// What replaying a log from the start of some segment has built.
#[derive(Default)]
pub struct ThreadIndex {
    pub(super) definitions: Definitions,
    pub(super) checkpoints: FxHashMap<Key, IndexedCheckpoint>,
    pub(super) writes: BTreeMap<Key, IndexedWrites>,
    pub(super) transcripts: FxHashMap<Key, TranscriptRecord>,
    /// The sort key, namespace and id of each checkpoint.
    order: BTreeSet<(String, String, String)>,
    /// The sort key and id of the latest loaded checkpoint of each namespace.
    pub(super) latest: BTreeMap<String, (String, String)>,
    /// The highest sort key of each namespace before the loaded segments, and before the last one.
    pub(super) unloaded_keys: BTreeMap<String, String>,
    pub(super) pre_segment_keys: BTreeMap<String, String>,
    pub(super) segment_start: Reference,
    pub(super) segment_length: usize,
    segment_bytes: usize,
    record_count: usize,
    size_bytes: usize,
}

impl ThreadIndex {
    /// Applies the next record. After an error the index must be discarded.
    pub fn apply_record(&mut self, record: &Bytes) -> Result<()> {
        let (offset, first_reference) =
            (get_segment_offset(record)?, self.definitions.get_next_reference());
        if offset == 0 {
            (self.segment_start, self.segment_length, self.segment_bytes) = (first_reference, 0, 0);
            self.definitions.references.clear();
            self.definitions.lists_by_first_item.clear();
        }
        let (segment_start, definitions) = (self.segment_start, &mut self.definitions);
        let (key, payload) = RecordParser { record, segment_start, definitions }.parse_record()?;
        if offset != self.segment_length || (offset == 0) != matches!(payload, Payload::Segment(_))
        {
            return Err(LogError::Damaged("its session was rewritten outside the saver"));
        }
        match payload {
            Payload::Segment(earlier_keys) => {
                if self.record_count == 0 {
                    self.unloaded_keys = earlier_keys.clone();
                }
                self.pre_segment_keys = earlier_keys;
            }
            Payload::Checkpoint(record) => self.insert_checkpoint(key, record),
            Payload::Writes(rows) => {
                let writes = self.writes.entry(key).or_default();
                writes.rows.extend(rows);
                writes.last_position = self.record_count;
            }
            Payload::Transcript(record) => drop(self.transcripts.insert(key, record)),
            Payload::Definitions => {}
        }
        let definition_count = self.definitions.get_next_reference() - first_reference;
        self.size_bytes +=
            record.len() + RECORD_OVERHEAD_BYTES + DEFINITION_OVERHEAD_BYTES * definition_count;
        self.segment_bytes += record.len();
        self.segment_length += 1;
        self.record_count += 1;
        Ok(())
    }

    fn insert_checkpoint(&mut self, key: Key, record: CheckpointRecord) {
        if let Some(stored) = self.checkpoints.get_mut(&key) {
            stored.record = CheckpointRecord { sort_key: stored.record.sort_key.take(), ..record };
            return;
        }
        let delta_channels =
            record.inherited.iter().flatten().map(|(name, _)| name.clone()).collect();
        let checkpoint = IndexedCheckpoint {
            key: key.clone(),
            record,
            position: self.record_count,
            delta_channels,
        };
        let (sort_key, (namespace, id)) = (checkpoint.get_sort_key().to_owned(), key.clone());
        self.order.insert((sort_key.clone(), namespace.clone(), id.clone()));
        let latest = self.latest.entry(namespace).or_default();
        *latest = std::mem::take(latest).max((sort_key, id));
        self.checkpoints.insert(key, checkpoint);
    }

    /// Records that the index starts with the first record of the log.
    pub fn mark_complete(&mut self) {
        self.unloaded_keys.clear();
    }

    /// The number of records that it has applied.
    pub fn count_records(&self) -> usize {
        self.record_count
    }

    /// The number of records in the last segment, and their bytes.
    pub fn get_segment_size(&self) -> (usize, usize) {
        (self.segment_length, self.segment_bytes)
    }

    /// An estimate of its memory use.
    pub fn get_size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub(super) fn find_checkpoint(
        &self,
        namespace: &str,
        id: Option<&str>,
    ) -> Result<Option<&IndexedCheckpoint>> {
        let Some(id) = id else { return Ok(None) };
        match self.checkpoints.get(&to_key(namespace, id)) {
            None if self.unloaded_keys.get(namespace).is_some_and(|key| id <= key.as_str()) => {
                Err(LogError::NotLoaded)
            }
            found => Ok(found),
        }
    }

    /// The checkpoint with this id, or without one the latest of the namespace.
    pub(super) fn find_target(
        &self,
        namespace: &str,
        id: Option<&str>,
    ) -> Result<Option<&IndexedCheckpoint>> {
        let latest = self.latest.get(namespace);
        if id.is_none() && latest.map(|(sort_key, _)| sort_key) < self.unloaded_keys.get(namespace)
        {
            return Err(LogError::NotLoaded);
        }
        self.find_checkpoint(namespace, id.or(latest.map(|(_, id)| id.as_str())))
    }

    /// Whether this checkpoint is stored.
    pub fn has_checkpoint(&self, namespace: &str, id: Option<&str>) -> Result<bool> {
        Ok(self.find_checkpoint(namespace, id)?.is_some())
    }

    /// The writes of a checkpoint that satisfy `is_included`, in the order in which they apply.
    pub(super) fn select_writes(
        &self,
        key: &Key,
        is_included: impl Fn(&Write<Reference>) -> bool,
    ) -> Vec<&Write<Reference>> {
        let mut selected = FxHashMap::default();
        let rows = self.writes.get(key).into_iter().flat_map(|writes| &writes.rows);
        for write in rows.filter(|write| is_included(write)) {
            let stored = selected.entry((&write.task_id, write.index)).or_insert(write);
            if write.index < 0 {
                *stored = write;
            }
        }
        let mut writes: Vec<_> = selected.into_values().collect();
        writes.sort_unstable_by_key(|write| (&write.task_path, &write.task_id, write.index));
        writes
    }

    fn build_checkpoint(
        &self,
        IndexedCheckpoint { key, record, .. }: &IndexedCheckpoint,
    ) -> Result<Checkpoint> {
        let build_node = |reference| self.definitions.build_node(reference);
        let values =
            record.values.iter().map(|(name, value)| Ok((name.clone(), build_node(*value)?)));
        let writes = self.select_writes(key, |_| true).into_iter();
        let writes = writes.map(|write| Ok(write.with_value(build_node(write.value)?)));
        Ok(Checkpoint {
            namespace: key.0.clone(),
            id: key.1.clone(),
            parent_id: record.parent_id.clone(),
            body: record.body.clone(),
            metadata: record.metadata.clone(),
            versions: record.versions.clone(),
            values: values.collect::<Result<_>>()?,
            writes: writes.collect::<Result<_>>()?,
            run_ids: record.run_ids.clone(),
        })
    }

    /// The checkpoint with this id, or without one the latest of the namespace.
    pub fn get_checkpoint(&self, namespace: &str, id: Option<&str>) -> Result<Option<Checkpoint>> {
        self.find_target(namespace, id)?.map(|found| self.build_checkpoint(found)).transpose()
    }

    /// Up to `limit` checkpoints with their sort keys, newest first. Only past the last is it empty.
    pub fn list_checkpoints(
        &self,
        range: &CheckpointRange,
        limit: usize,
    ) -> Result<Vec<(String, Checkpoint)>> {
        let is_in_namespace =
            |name: &String| range.namespace.as_ref().is_none_or(|listed| listed == name);
        let end = match (&range.after, &range.before) {
            (Some((sort_key, namespace)), _) => (sort_key.as_str(), namespace.as_str()),
            (None, Some(id)) => {
                let found =
                    self.find_checkpoint(range.namespace.as_deref().unwrap_or(""), Some(id))?;
                (found.map_or(id.as_str(), IndexedCheckpoint::get_sort_key), "")
            }
            (None, None) => ("\u{10ffff}", ""),
        };
        let unloaded_key = (self.unloaded_keys.iter())
            .filter(|(name, key)| {
                is_in_namespace(name) && range.id.as_ref().is_none_or(|id| id <= *key)
            })
            .map(|(_, key)| key)
            .max();
        let page = (self.order.range(..(end.0.into(), end.1.into(), String::new())).rev())
            .take_while(|(sort_key, ..)| Some(sort_key) >= unloaded_key)
            .filter(|(_, name, id)| {
                is_in_namespace(name) && range.id.as_ref().is_none_or(|listed| listed == id)
            })
            .take(limit)
            .map(|(sort_key, name, id)| {
                Ok((sort_key.clone(), self.build_checkpoint(&self.checkpoints[&to_key(name, id)])?))
            })
            .collect::<Result<Vec<_>>>()?;
        if page.is_empty() && unloaded_key.is_some() { Err(LogError::NotLoaded) } else { Ok(page) }
    }

    /// The id and the metadata of each loaded checkpoint.
    pub fn list_metadata(&self) -> Vec<(String, Blob)> {
        let checkpoints = self.checkpoints.values();
        checkpoints.map(|found| (found.key.1.clone(), found.record.metadata.clone())).collect()
    }

    /// The stored ancestors, nearest first. A cycle of parent ids ends the iteration.
    pub(super) fn iterate_ancestors<'a>(
        &'a self,
        mut checkpoint: &'a IndexedCheckpoint,
    ) -> impl Iterator<Item = Result<&'a IndexedCheckpoint>> {
        let mut visited_ids = FxHashSet::from_iter([checkpoint.key.1.as_str()]);
        std::iter::from_fn(move || {
            let parent_id =
                checkpoint.record.parent_id.as_deref().filter(|id| visited_ids.insert(*id));
            let parent = self.find_checkpoint(&checkpoint.key.0, parent_id).transpose()?;
            Some(parent.inspect(|parent| checkpoint = parent))
        })
    }

    /// The history of each channel before `target`.
    pub(super) fn collect_histories(
        &self,
        target: &IndexedCheckpoint,
        channels: &[String],
    ) -> Result<Histories> {
        let mut histories: Histories = channels
            .iter()
            .map(|name| (name.clone(), ChannelHistory { seed: None, writes: Vec::new() }))
            .collect();
        let mut remaining: Vec<_> = histories.iter_mut().collect();
        let (mut record, mut ancestors) = (&target.record, self.iterate_ancestors(target));
        loop {
            if let Some(inherited) = &record.inherited {
                let has_no_value =
                    |(name, _): &mut &mut (String, _)| find_value(&record.values, name).is_none();
                for (name, history) in remaining.extract_if(.., has_no_value) {
                    if let Some(inherited) = find_value(inherited, name) {
                        history.seed = inherited.seed;
                        history.writes.extend(inherited.writes.iter().rev().cloned());
                    }
                }
            }
            if remaining.is_empty() {
                break;
            }
            let Some(ancestor) = ancestors.next().transpose()? else { break };
            record = &ancestor.record;
            let writes = self.select_writes(&ancestor.key, |_| true);
            remaining.retain_mut(|(name, history)| {
                let writes = writes.iter().rev().filter(|write| write.channel == *name);
                history.writes.extend(writes.map(|write| (write.task_id.clone(), write.value)));
                history.seed = find_value(&record.values, name).copied();
                history.seed.is_none()
            });
        }
        histories.iter_mut().for_each(|(_, history)| history.writes.reverse());
        Ok(histories)
    }

    /// The history of each channel before the checkpoint with this id, or else before the latest.
    pub fn get_histories(
        &self,
        namespace: &str,
        id: Option<&str>,
        channels: &[String],
    ) -> Result<Vec<ChannelHistory>> {
        let Some(target) = self.find_target(namespace, id)? else {
            return Ok(vec![ChannelHistory { seed: None, writes: Vec::new() }; channels.len()]);
        };
        let histories = self.collect_histories(target, channels)?.into_iter();
        histories
            .map(|(_, history)| history.map_values(|value| self.definitions.build_node(*value)))
            .collect()
    }
}
