//! Building the records that follow a log. Each node is defined at its first use in a segment.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::definitions::{
    Definition, DefinitionSource, Definitions, ListDefinition, MAX_DEPTH, MAX_NODES, Reference,
    report_damaged_value,
};
use super::index::ThreadIndex;
use super::record::{CheckpointRecord, Payload, RecordEncoder};
use super::value::{Blob, Node, Write};
use super::{Key, LogError, Result};

/// The definitions of a record end before they exceed this size, unless there is only one.
const MAX_DEFINITION_BYTES: usize = 8 << 20;

/// Builds records without changing the index, which applies them once they are stored.
pub struct RecordWriter<'a> {
    pub(super) index: &'a ThreadIndex,
    /// The definitions that it has added.
    added: Definitions,
    /// Those of earlier segments that it has defined again, by their references there.
    copies: FxHashMap<Reference, Reference>,
    segment_start: Reference,
    first_offset: usize,
    records: Vec<Vec<u8>>,
    /// How many of `added` are in `records`, and the size of the others.
    encoded_count: usize,
    pending_bytes: usize,
}

impl DefinitionSource for RecordWriter<'_> {
    fn get_definition(&self, reference: Reference) -> &Definition {
        match reference < self.added.first_reference {
            true => self.index.definitions.get_definition(reference),
            false => self.added.get_definition(reference),
        }
    }
}

impl<'a> RecordWriter<'a> {
    /// A writer that continues the last segment, or starts the first.
    pub fn new(index: &'a ThreadIndex) -> Self {
        match index.segment_length {
            0 => Self::start_segment(index, BTreeMap::new()),
            offset => Self::at_offset(index, index.segment_start, offset),
        }
    }

    pub(super) fn start_segment(
        index: &'a ThreadIndex,
        earlier_keys: BTreeMap<String, String>,
    ) -> Self {
        let mut writer = Self::at_offset(index, index.definitions.get_next_reference(), 0);
        writer.add_record(&Key::default(), &Payload::Segment(earlier_keys));
        writer
    }

    fn at_offset(index: &'a ThreadIndex, segment_start: Reference, first_offset: usize) -> Self {
        let first_reference = index.definitions.get_next_reference();
        Self {
            index,
            added: Definitions { first_reference, ..Definitions::default() },
            copies: FxHashMap::default(),
            segment_start,
            first_offset,
            records: Vec::new(),
            encoded_count: 0,
            pending_bytes: 0,
        }
    }

    /// The bytes of the records so far.
    pub fn count_bytes(&self) -> usize {
        self.records.iter().map(Vec::len).sum()
    }

    /// The records, in order.
    pub fn into_records(self) -> Vec<Vec<u8>> {
        self.records
    }

    pub(super) fn add_record(&mut self, (namespace, id): &Key, payload: &Payload) {
        let (offset, definitions) =
            (self.first_offset + self.records.len(), &self.added.items[self.encoded_count..]);
        self.records.push(RecordEncoder(self.segment_start).encode_record(
            offset,
            definitions,
            (namespace, id),
            payload,
        ));
        (self.encoded_count, self.pending_bytes) = (self.added.items.len(), 0);
    }

    /// Adds a checkpoint whose references may be of any segment.
    pub(super) fn add_checkpoint(&mut self, key: &Key, mut record: CheckpointRecord) -> Result<()> {
        for (_, value) in &mut record.values {
            *value = self.copy_node(*value)?;
        }
        for (_, history) in record.inherited.iter_mut().flatten() {
            *history = history.map_values(|value| self.copy_node(*value))?;
        }
        self.add_record(key, &Payload::Checkpoint(record));
        Ok(())
    }

    /// Adds writes, each with the reference that `define_value` returns for it.
    pub(super) fn add_writes<V>(
        &mut self,
        key: &Key,
        writes: &[&Write<V>],
        define_value: impl Fn(&mut Self, &V) -> Result<Reference>,
    ) -> Result<()> {
        let is_same_task = |a: &&Write<V>, b: &&Write<V>| {
            (&a.task_id, &a.task_path, &a.run_ids) == (&b.task_id, &b.task_path, &b.run_ids)
        };
        for group in writes.chunk_by(is_same_task) {
            let rows =
                group.iter().map(|write| Ok(write.with_value(define_value(self, &write.value)?)));
            let rows = rows.collect::<Result<_>>()?;
            self.add_record(key, &Payload::Writes(rows));
        }
        Ok(())
    }

    /// Adds the stored writes of a checkpoint that satisfy `is_included` again.
    pub(super) fn copy_writes(
        &mut self,
        key: &Key,
        is_included: impl Fn(&Write<Reference>) -> bool,
    ) -> Result<()> {
        let writes = self.index.select_writes(key, is_included);
        self.add_writes(key, &writes, |writer, value| writer.copy_node(*value))
    }

    /// What a table of this segment holds, whether it was stored or added.
    fn look_up(&self, find: impl Fn(&Definitions) -> Option<&Reference>) -> Option<Reference> {
        let stored = || find(&self.index.definitions).filter(|found| **found >= self.segment_start);
        find(&self.added).or_else(stored).copied()
    }

    fn intern_definition(&mut self, definition: Definition) -> Reference {
        if let Some(reference) = self.look_up(|table| table.references.get(&definition)) {
            return reference;
        }
        let size_bytes = match &definition {
            Definition::Blob(blob) => blob.get_data().len(),
            Definition::List(ListDefinition { added: items, .. }) | Definition::Dict(_, items) => {
                5 * items.len()
            }
            _ => 0,
        };
        if self.pending_bytes > 0 && self.pending_bytes + size_bytes > MAX_DEFINITION_BYTES {
            self.add_record(&Key::default(), &Payload::Definitions);
        }
        self.pending_bytes += size_bytes + 16;
        self.added.push_definition(definition)
    }

    pub(super) fn define_blob(&mut self, blob: &Blob) -> Reference {
        self.intern_definition(Definition::Blob(blob.clone()))
    }

    /// Defines a list that is not empty, on the longer prefix that it shares with `previous` or with
    /// the newest list that has its first item.
    pub(super) fn define_list(
        &mut self,
        items: &[Reference],
        previous: Option<Reference>,
    ) -> Reference {
        let similar = self.look_up(|table| table.lists_by_first_item.get(&items[0]));
        let previous =
            previous.filter(|list| *list >= self.segment_start && Some(*list) != similar);
        let (mut base, mut shared_count) = (None, 0);
        for candidate in previous.into_iter().chain(similar) {
            let Ok(candidate_items) = self.collect_items(Some(candidate)) else { continue };
            let count = items.iter().zip(&candidate_items).take_while(|(a, b)| a == b).count();
            if count == items.len() && count == candidate_items.len() {
                return candidate;
            } else if count > shared_count {
                (base, shared_count) = (Some(candidate), count);
            }
        }
        let (added, first_item) = (items[shared_count..].into(), items[0]);
        self.intern_definition(Definition::List(ListDefinition {
            base,
            shared_count,
            added,
            first_item,
        }))
    }

    /// `previous` is the value that `node` probably resembles.
    pub(super) fn define_node(
        &mut self,
        node: &Node,
        previous: Option<Reference>,
    ) -> Result<Reference> {
        self.define_nested_node(node, previous, 0, &mut 0)
    }

    fn define_nested_node(
        &mut self,
        node: &Node,
        previous: Option<Reference>,
        depth: usize,
        node_count: &mut usize,
    ) -> Result<Reference> {
        *node_count += if let Node::List(items) = node { items.len() } else { 1 };
        if depth > MAX_DEPTH || *node_count > MAX_NODES || *node == Node::List(Vec::new()) {
            return Err(LogError::Invalid(format!(
                "a value must have at most {MAX_DEPTH} levels and {MAX_NODES} nodes, and no empty list node"
            )));
        }
        let definition = match node {
            Node::Blob(blob) => return Ok(self.define_blob(blob)),
            Node::List(items) => {
                let items: Vec<_> = items.iter().map(|blob| self.define_blob(blob)).collect();
                return Ok(self.define_list(&items, previous));
            }
            Node::Dict(keys, values) => {
                let (previous_keys, previous_values) =
                    match previous.map(|dict| self.get_definition(dict)) {
                        Some(Definition::Dict(keys, values)) => (Some(*keys), values.clone()),
                        _ => Default::default(),
                    };
                let keys = self.define_nested_node(keys, previous_keys, depth + 1, node_count)?;
                let values = values.iter().enumerate().map(|(index, value)| {
                    self.define_nested_node(
                        value,
                        previous_values.get(index).copied(),
                        depth + 1,
                        node_count,
                    )
                });
                Definition::Dict(keys, values.collect::<Result<_>>()?)
            }
            Node::Snapshot(value) => {
                Definition::Snapshot(self.define_nested_node(value, None, depth + 1, node_count)?)
            }
            Node::Pointer(id, head) => Definition::Pointer(id.clone(), *head),
        };
        Ok(self.intern_definition(definition))
    }

    /// The reference in this segment of a node of any segment. It copies nothing that the node omits.
    pub(super) fn copy_node(&mut self, reference: Reference) -> Result<Reference> {
        self.copy_nested_node(reference, 0)
    }

    fn copy_nested_node(&mut self, reference: Reference, depth: usize) -> Result<Reference> {
        let definition = self.get_definition(reference).clone();
        if definition == Definition::Damaged || depth > MAX_DEPTH + 1 {
            return Err(report_damaged_value());
        } else if reference >= self.segment_start {
            return Ok(reference);
        } else if let Some(copy) = self.copies.get(&reference) {
            return Ok(*copy);
        }
        let copy_children = |writer: &mut Self, children: &[Reference]| -> Result<Vec<_>> {
            children.iter().map(|child| writer.copy_nested_node(*child, depth + 1)).collect()
        };
        let copy = match definition {
            Definition::List(list) => {
                match list.base.and_then(|base| self.copies.get(&base)).copied() {
                    base @ Some(_) => {
                        let added = copy_children(self, &list.added)?.into();
                        let first_item = self.copy_nested_node(list.first_item, depth + 1)?;
                        self.intern_definition(Definition::List(ListDefinition {
                            base,
                            added,
                            first_item,
                            ..list
                        }))
                    }
                    None => {
                        let items = self.collect_items(Some(reference))?;
                        let items = copy_children(self, &items)?;
                        self.define_list(&items, None)
                    }
                }
            }
            Definition::Dict(keys, values) => {
                let dict = Definition::Dict(
                    self.copy_nested_node(keys, depth + 1)?,
                    copy_children(self, &values)?.into(),
                );
                self.intern_definition(dict)
            }
            Definition::Snapshot(value) => {
                let value = self.copy_nested_node(value, depth + 1)?;
                self.intern_definition(Definition::Snapshot(value))
            }
            leaf => self.intern_definition(leaf),
        };
        self.copies.insert(reference, copy);
        Ok(copy)
    }
}
