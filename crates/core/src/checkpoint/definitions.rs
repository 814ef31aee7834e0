//! The nodes of a log, each defined by references to earlier ones.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::value::{Blob, Node};
use super::{LogError, Result};

/// The index of a definition among those of all loaded segments.
pub(super) type Reference = usize;

/// The limits of one value. They also bound the work on a damaged log.
pub(super) const MAX_DEPTH: usize = 16;
pub(super) const MAX_NODES: usize = 1 << 24;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Definition {
    Blob(Blob),
    List(ListDefinition),
    Dict(Reference, Arc<[Reference]>),
    Snapshot(Reference),
    Pointer(String, u64),
    /// Only reading it is an error, so the rest of the log stays readable.
    Damaged,
}

/// The first `shared_count` items of `base`, and then `added`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ListDefinition {
    pub(super) base: Option<Reference>,
    pub(super) shared_count: usize,
    pub(super) added: Arc<[Reference]>,
    pub(super) first_item: Reference,
}

impl ListDefinition {
    pub(super) fn count_items(&self) -> usize {
        self.shared_count + self.added.len()
    }
}

/// Definitions, with what a writer needs to reuse those of the last segment.
#[derive(Default)]
pub(super) struct Definitions {
    /// The reference of the first of `items`.
    pub(super) first_reference: Reference,
    pub(super) items: Vec<Definition>,
    pub(super) references: FxHashMap<Definition, Reference>,
    pub(super) lists_by_first_item: FxHashMap<Reference, Reference>,
}

impl Definitions {
    pub(super) fn get_next_reference(&self) -> Reference {
        self.first_reference + self.items.len()
    }

    pub(super) fn push_definition(&mut self, definition: Definition) -> Reference {
        let reference = self.get_next_reference();
        if let Definition::List(list) = &definition {
            self.lists_by_first_item.insert(list.first_item, reference);
        }
        self.references.insert(definition.clone(), reference);
        self.items.push(definition);
        reference
    }
}

impl DefinitionSource for Definitions {
    fn get_definition(&self, reference: Reference) -> &Definition {
        let index = reference.checked_sub(self.first_reference);
        index.and_then(|index| self.items.get(index)).unwrap_or(&Definition::Damaged)
    }
}

pub(super) fn report_damaged_value() -> LogError {
    LogError::Damaged("a value refers to a definition that is missing or of another type")
}

pub(super) trait DefinitionSource {
    fn get_definition(&self, reference: Reference) -> &Definition;

    fn find_list(&self, reference: Reference) -> Option<&ListDefinition> {
        match self.get_definition(reference) {
            Definition::List(list) => Some(list),
            _ => None,
        }
    }

    /// The items of a list, or none without one.
    fn collect_items(&self, list: Option<Reference>) -> Result<Vec<Reference>> {
        let (mut next, mut remaining_count, mut items) = (list, usize::MAX, Vec::new());
        // A base precedes its list and is long enough, which parsing has checked.
        while let Some(reference) = next {
            let list = self.find_list(reference).ok_or_else(report_damaged_value)?;
            let added_count = remaining_count.saturating_sub(list.shared_count);
            items.extend(list.added.iter().take(added_count).rev());
            (next, remaining_count) = (list.base, remaining_count.min(list.shared_count));
        }
        items.reverse();
        Ok(items)
    }

    fn collect_blobs(&self, list: Option<Reference>) -> Result<Vec<Blob>> {
        let get_blob = |reference| match self.get_definition(reference) {
            Definition::Blob(blob) => Ok(blob.clone()),
            _ => Err(report_damaged_value()),
        };
        self.collect_items(list)?.into_iter().map(get_blob).collect()
    }

    fn build_node(&self, reference: Reference) -> Result<Node> {
        self.build_nested_node(reference, 0, &mut 0)
    }

    fn build_nested_node(
        &self,
        reference: Reference,
        depth: usize,
        node_count: &mut usize,
    ) -> Result<Node> {
        *node_count += self.find_list(reference).map_or(1, ListDefinition::count_items);
        if depth > MAX_DEPTH || *node_count > MAX_NODES {
            return Err(report_damaged_value());
        }
        let mut build_child = |child: &_| self.build_nested_node(*child, depth + 1, node_count);
        Ok(match self.get_definition(reference) {
            Definition::Blob(blob) => Node::Blob(blob.clone()),
            Definition::List(_) => Node::List(self.collect_blobs(Some(reference))?),
            Definition::Dict(keys, values) => Node::Dict(
                build_child(keys)?.into(),
                values.iter().map(build_child).collect::<Result<_>>()?,
            ),
            Definition::Snapshot(value) => Node::Snapshot(build_child(value)?.into()),
            Definition::Pointer(id, head) => Node::Pointer(id.clone(), *head),
            Definition::Damaged => return Err(report_damaged_value()),
        })
    }
}
