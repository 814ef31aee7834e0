//! The changes that append to a log. Applying one twice has the effect of applying it once.

use rustc_hash::{FxHashMap, FxHashSet};

use super::index::IndexedCheckpoint;
use super::record::{CheckpointRecord, find_value};
use super::transcript::TranscriptWrite;
use super::value::{Checkpoint, Node, Write};
use super::writer::RecordWriter;
use super::{Key, LogError, Result, to_key};

/// A checkpoint to store. It needs only the values that have changed since its parent.
#[derive(Debug, Clone, PartialEq)]
pub struct NewCheckpoint {
    /// It and those values.
    pub checkpoint: Checkpoint,
    /// The channels that have a new version, with or without a value.
    pub changed_channels: Vec<String>,
    /// The other channels that have a value, which the caller has left out.
    pub omitted_channels: Vec<String>,
    /// The values of its transcript channels.
    pub transcripts: Vec<TranscriptWrite>,
}

/// What one call appends.
#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    /// A checkpoint, which replaces one with its id.
    Checkpoint(Box<NewCheckpoint>),
    /// The writes of a task, for the checkpoint with this namespace and id.
    Writes(Key, Vec<Write>),
    /// Checkpoints of another saver, oldest first. Of one that is stored, it adds missing writes.
    Import(Vec<Checkpoint>),
    /// A whole transcript of another saver, in this namespace.
    ImportTranscript(String, TranscriptWrite),
}

impl Change {
    /// Whether one writer can take both. A writer does not see the records that it has added.
    pub fn is_independent_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Writes(..), Self::Writes(..) | Self::Checkpoint(_))
            | (Self::Checkpoint(_), Self::Writes(..)) => true,
            (Self::Checkpoint(a), Self::Checkpoint(b)) => {
                a.checkpoint.namespace != b.checkpoint.namespace
            }
            _ => false,
        }
    }
}

/// A key that sorts directly after `sort_key`, and so before any higher id of that length.
fn get_next_sort_key(sort_key: &str) -> String {
    let parts =
        sort_key.rsplit_once(' ').and_then(|(id, count)| Some((id, count.parse::<u32>().ok()?)));
    let (id, count) = parts.unwrap_or((sort_key, 0));
    format!("{id} {:010}", count.saturating_add(1))
}

fn build_record(checkpoint: &Checkpoint) -> CheckpointRecord {
    CheckpointRecord {
        parent_id: checkpoint.parent_id.clone(),
        body: checkpoint.body.clone(),
        metadata: checkpoint.metadata.clone(),
        versions: checkpoint.versions.clone(),
        values: Vec::new(),
        inherited: None,
        sort_key: None,
        run_ids: checkpoint.run_ids.clone(),
    }
}

impl RecordWriter<'_> {
    /// Adds the records of `change`, and returns the number of checkpoints that are new. After an
    /// error the writer must be discarded.
    pub fn add_change(&mut self, change: &Change) -> Result<usize> {
        match change {
            Change::Checkpoint(new) => self.put_checkpoint(new),
            Change::Writes(key, writes) => self.put_writes(key, writes).map(|()| 0),
            Change::Import(checkpoints) => {
                let mut previous_keys = FxHashMap::default();
                checkpoints
                    .iter()
                    .map(|checkpoint| {
                        self.import_checkpoint(
                            checkpoint,
                            previous_keys.entry(&checkpoint.namespace).or_default(),
                        )
                    })
                    .sum()
            }
            Change::ImportTranscript(namespace, write) => {
                self.import_transcript(namespace, write).map(|()| 0)
            }
        }
    }

    fn put_writes(&mut self, key: &Key, writes: &[Write]) -> Result<()> {
        let writes: Vec<_> = writes.iter().collect();
        self.add_writes(key, &writes, |writer, value| writer.define_node(value, None))
    }

    /// `previous_key` is the sort key of the one before it in its namespace, which it must follow.
    fn import_checkpoint(
        &mut self,
        checkpoint: &Checkpoint,
        previous_key: &mut String,
    ) -> Result<usize> {
        let key = to_key(&checkpoint.namespace, &checkpoint.id);
        let stored = self.index.find_checkpoint(&key.0, Some(&key.1))?;
        if let Some(stored) = stored {
            *previous_key = stored.get_sort_key().into();
        } else {
            let mut record = build_record(checkpoint);
            let parent = self.index.find_checkpoint(&key.0, checkpoint.parent_id.as_deref())?;
            let lower_key = parent.map_or("", IndexedCheckpoint::get_sort_key).max(previous_key);
            record.sort_key = (*checkpoint.id < *lower_key).then(|| get_next_sort_key(lower_key));
            *previous_key = record.sort_key.clone().unwrap_or_else(|| checkpoint.id.clone());
            for (channel, node) in &checkpoint.values {
                record.values.push((channel.clone(), self.define_node(node, None)?));
            }
            self.add_checkpoint(&key, record)?;
        }
        if checkpoint.writes.len() > self.index.select_writes(&key, |_| true).len() {
            self.put_writes(&key, &checkpoint.writes)?;
        }
        Ok(stored.is_none().into())
    }

    fn put_checkpoint(&mut self, new: &NewCheckpoint) -> Result<usize> {
        let (index, NewCheckpoint { checkpoint, transcripts, .. }) = (self.index, new);
        let (namespace, key) =
            (&checkpoint.namespace, to_key(&checkpoint.namespace, &checkpoint.id));
        let parent = index.find_checkpoint(namespace, checkpoint.parent_id.as_deref())?;
        let stored = index.find_checkpoint(namespace, Some(&checkpoint.id))?;
        let changed_channels: FxHashSet<_> = new.changed_channels.iter().collect();
        if transcripts.iter().map(|write| &write.id).collect::<FxHashSet<_>>().len()
            < transcripts.len()
        {
            return Err(LogError::Invalid(
                "two channels of one checkpoint write the same transcript".into(),
            ));
        }
        for write in transcripts {
            match stored {
                Some(stored) => index.check_replay(stored, write)?,
                None => self.apply_transcript_write(
                    namespace,
                    parent,
                    write,
                    changed_channels.contains(&write.channel),
                )?,
            }
        }

        let pointers: Vec<_> = (transcripts.iter())
            .map(|write| (write.channel.clone(), Node::Pointer(write.id.clone(), write.get_head())))
            .collect();
        let nodes: FxHashMap<_, _> =
            checkpoint.values.iter().chain(&pointers).map(|(name, node)| (name, node)).collect();
        let (mut record, mut missing_channels) = (build_record(checkpoint), Vec::new());
        for (channel, version) in &checkpoint.versions {
            let get_value =
                |source: &IndexedCheckpoint| find_value(&source.record.values, channel).copied();
            let mut sources = parent.into_iter().chain(stored);
            let value = if let Some(node) = nodes.get(channel) {
                Some(self.define_node(node, parent.and_then(get_value))?)
            } else if changed_channels.contains(channel) {
                None
            } else if let Some(source) =
                sources.find(|source| find_value(&source.record.versions, channel) == Some(version))
            {
                get_value(source)
            } else {
                missing_channels
                    .extend(new.omitted_channels.contains(channel).then(|| channel.clone()));
                None
            };
            record.values.extend(value.map(|value| (channel.clone(), value)));
        }
        if !missing_channels.is_empty() {
            return Err(LogError::MissingValues(missing_channels));
        }

        if let Some(stored) = stored {
            (record.inherited, record.sort_key) =
                (stored.record.inherited.clone(), stored.record.sort_key.clone());
        } else if parent.is_some()
            && let Some(latest) = index.find_target(namespace, None)?
        {
            // Ids come from the clocks of workers, but this checkpoint is the newest whatever its id.
            let latest_key = latest.get_sort_key();
            record.sort_key =
                (checkpoint.id.as_str() < latest_key).then(|| get_next_sort_key(latest_key));
        }
        self.add_checkpoint(&key, record)?;
        // A segment that holds a checkpoint must hold its writes.
        if index
            .pre_segment_keys
            .get(namespace)
            .is_some_and(|earlier_key| checkpoint.id <= *earlier_key)
        {
            self.copy_writes(&key, |_| true)?;
        }
        self.put_writes(&key, &checkpoint.writes)?;
        Ok(stored.is_none().into())
    }
}
