//! Starting a segment, and rewriting a log without some of its checkpoints.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::Result;
use super::definitions::{Definition, DefinitionSource, Reference};
use super::index::{IndexedCheckpoint, ThreadIndex};
use super::record::{CheckpointRecord, Histories, find_value};
use super::value::Write;
use super::writer::RecordWriter;

/// What a rewrite removes.
#[derive(Debug, Clone)]
pub enum Removal {
    /// All but the latest checkpoint of each namespace, and the finished calls of subgraphs.
    Superseded,
    /// The checkpoints and writes of these runs, and the checkpoints with these ids.
    Runs {
        /// The ids of the runs.
        run_ids: Vec<String>,
        /// The ids of further checkpoints.
        checkpoint_ids: Vec<String>,
    },
}

impl ThreadIndex {
    /// The latest checkpoint of each namespace that a run can continue.
    fn list_active_checkpoints(&self) -> Vec<&IndexedCheckpoint> {
        let root = self.find_target("", None).ok().flatten();
        // The namespace of one subgraph call contains ":", and ends before the next root checkpoint.
        // Either order alone can mislead: clocks differ, and puts can overtake each other.
        let is_finished = |latest: &IndexedCheckpoint| {
            latest.key.0.contains(':')
                && root.is_some_and(|root| {
                    latest.key.1 < root.key.1 && latest.position < root.position
                })
        };
        let latest = self
            .latest
            .keys()
            .filter_map(|namespace| self.find_target(namespace, None).ok().flatten());
        let mut active: Vec<_> = latest.filter(|latest| !is_finished(latest)).collect();
        active.sort_by_key(|checkpoint| checkpoint.position);
        active
    }

    /// What each channel without a value needs from the ancestors, if it is a `DeltaChannel`.
    fn inherit_histories(&self, checkpoint: &IndexedCheckpoint) -> Result<Histories> {
        let CheckpointRecord { versions, values, .. } = &checkpoint.record;
        let channels =
            versions.iter().map(|(name, _)| name).filter(|name| find_value(values, name).is_none());
        self.collect_histories(checkpoint, &channels.cloned().collect::<Vec<_>>())
    }
}

impl RecordWriter<'_> {
    /// Adds checkpoints with their transcripts and writes, and the writes whose checkpoint is in flight.
    fn copy_checkpoints(
        &mut self,
        checkpoints: Vec<(&IndexedCheckpoint, CheckpointRecord)>,
        is_rewrite: bool,
        is_kept: impl Fn(&Write<Reference>) -> bool,
    ) -> Result<()> {
        let (index, mut heads) = (self.index, BTreeMap::new());
        for (checkpoint, record) in &checkpoints {
            let seeds = record.inherited.iter().flatten().filter_map(|(_, history)| history.seed);
            for value in record.values.iter().map(|(_, value)| *value).chain(seeds) {
                if let Definition::Pointer(id, head) = index.definitions.get_definition(value) {
                    let highest_head =
                        heads.entry((checkpoint.key.0.clone(), id.clone())).or_insert(0);
                    *highest_head = (*head).max(*highest_head);
                }
            }
        }
        for (key, head) in heads {
            if let Some(transcript) = index.find_transcript(&key.0, &key.1)? {
                let entry_count =
                    if is_rewrite { head } else { index.count_entries(Some(transcript)) };
                self.add_transcript(&key, transcript.clone(), entry_count, &[])?;
            }
        }
        for (checkpoint, record) in checkpoints {
            self.add_checkpoint(&checkpoint.key, record)?;
            self.copy_writes(&checkpoint.key, &is_kept)?;
        }
        for (key, writes) in
            index.writes.iter().filter(|(key, _)| !index.checkpoints.contains_key(*key))
        {
            let is_in_flight = index.find_target(&key.0, None).is_ok_and(|latest| {
                latest.is_none_or(|latest| {
                    key.1 > latest.key.1 || writes.last_position > latest.position
                })
            });
            if is_in_flight {
                self.copy_writes(key, &is_kept)?;
            }
        }
        Ok(())
    }
}

/// A writer of a segment that refers to nothing before it.
pub fn start_empty_segment(index: &ThreadIndex) -> RecordWriter<'_> {
    let mut earlier_keys = index.unloaded_keys.clone();
    for (namespace, (sort_key, _)) in &index.latest {
        let highest_key = earlier_keys.entry(namespace.clone()).or_default();
        *highest_key = sort_key.max(highest_key).clone();
    }
    RecordWriter::start_segment(index, earlier_keys)
}

/// The records of a segment that starts with the current state.
pub fn build_segment(index: &ThreadIndex) -> Result<RecordWriter<'_>> {
    let checkpoints = index.list_active_checkpoints().into_iter().map(|checkpoint| {
        let inherited = Some(index.inherit_histories(checkpoint)?);
        Ok((checkpoint, CheckpointRecord { inherited, ..checkpoint.record.clone() }))
    });
    let mut writer = start_empty_segment(index);
    writer.copy_checkpoints(checkpoints.collect::<Result<_>>()?, false, |_| true)?;
    Ok(writer)
}

/// The records of a complete `index` after a removal, and whether the latest checkpoint of the root
/// graph is among them. `None` if nothing is removed. Each remaining checkpoint reads as before.
pub fn rebuild_log(
    index: &ThreadIndex,
    removal: &Removal,
    delta_channels: &[String],
) -> Result<Option<(Vec<Vec<u8>>, bool)>> {
    let no_ids = Vec::new();
    let (run_ids, checkpoint_ids) = match removal {
        Removal::Superseded => (&no_ids, &no_ids),
        Removal::Runs { run_ids, checkpoint_ids } => (run_ids, checkpoint_ids),
    };
    let [run_ids, checkpoint_ids] = [run_ids, checkpoint_ids].map(FxHashSet::from_iter);
    let is_run_kept = |ids: &[String]| !ids.iter().any(|id| run_ids.contains(id));
    let mut kept = match removal {
        Removal::Superseded => index.list_active_checkpoints(),
        Removal::Runs { .. } => index.checkpoints.values().collect(),
    };
    kept.retain(|checkpoint| {
        is_run_kept(&checkpoint.record.run_ids) && !checkpoint_ids.contains(&checkpoint.key.1)
    });
    kept.sort_by_key(|checkpoint| checkpoint.position);
    let keys_with_removed_writes: FxHashSet<_> = (index.writes.iter())
        .filter_map(|(key, writes)| {
            writes.rows.iter().any(|write| !is_run_kept(&write.run_ids)).then_some(key)
        })
        .collect();
    if kept.len() == index.checkpoints.len() && keys_with_removed_writes.is_empty() {
        return Ok(None);
    }

    let kept_keys: FxHashSet<_> = kept.iter().map(|checkpoint| &checkpoint.key).collect();
    let stored_delta_channels =
        index.checkpoints.values().flat_map(|checkpoint| &checkpoint.delta_channels);
    let delta_channels: FxHashSet<_> = stored_delta_channels.chain(delta_channels).collect();
    let mut checkpoints = Vec::new();
    for checkpoint in &kept {
        let (mut record, mut ancestors) =
            (checkpoint.record.clone(), index.iterate_ancestors(checkpoint).flatten().peekable());
        if ancestors.peek().is_some_and(|parent| {
            !kept_keys.contains(&parent.key) || keys_with_removed_writes.contains(&parent.key)
        }) {
            record.parent_id = ancestors
                .find(|ancestor| kept_keys.contains(&ancestor.key))
                .map(|ancestor| ancestor.key.1.clone());
            record.inherited = Some(index.inherit_histories(checkpoint)?);
        }
        // A cleared ephemeral channel also has a version and no value, but inherits nothing.
        record.inherited.iter_mut().for_each(|histories| {
            histories.retain(|(name, history)| {
                match history.seed.map(|seed| index.definitions.get_definition(seed)) {
                    _ if delta_channels.contains(name) => true,
                    Some(seed) => matches!(seed, Definition::Snapshot(_)),
                    None => !history.writes.is_empty(),
                }
            })
        });
        checkpoints.push((*checkpoint, record));
    }
    let mut writer = RecordWriter::start_segment(index, BTreeMap::new());
    writer.copy_checkpoints(checkpoints, true, |write| is_run_kept(&write.run_ids))?;
    let keeps_latest =
        index.find_target("", None)?.is_none_or(|latest| kept_keys.contains(&latest.key));
    Ok(Some((writer.into_records(), keeps_latest)))
}
