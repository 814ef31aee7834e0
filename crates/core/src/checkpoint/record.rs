//! The stored format. Each binary entry is one record, the MessagePack array `[kind, offset,
//! definitions, namespace, id, payload]`. `payload` is the MessagePack bytes of an array of the
//! fields of its kind, of which those in parentheses may be missing:
//!
//! ```text
//! 0 segment     format version, {namespace: highest sort key in earlier segments}
//! 1 checkpoint  parent id, body, metadata, {channel: version}, {channel: node},
//!               null or {channel: [seed node or null, [[task id, node], ...]]}, (sort key, run ids)
//! 2 writes      task id, task path, [[index, channel, node], ...], (run ids), of the checkpoint `id`
//! 3 transcript  null or [parent id, fork seq], list node or null
//! 4 definitions none: it keeps a large value's definitions below the limit of an entry
//! ```
//!
//! `offset` counts the records since the segment record. `body` and `metadata` are blobs. A node is
//! the number of a definition in the same segment, counted from 0:
//!
//! ```text
//! [type, bytes]                           blob
//! [0, base or null, shared count, nodes]  list
//! [1, keys node, nodes]                   dict
//! [2, node]                               snapshot of a DeltaChannel
//! [3, transcript id, head]                pointer of a TranscriptChannel
//! ```
//!
//! A later segment usually starts with a copy of the current state, so a reader needs only the last.

use std::collections::BTreeMap;

use bytes::Bytes;
use rmpv::ValueRef;

use super::definitions::{Definition, DefinitionSource, Definitions, ListDefinition, Reference};
use super::value::{Blob, ChannelHistory, Version, Write};
use super::{Key, LogError, Result};

const FORMAT_VERSION: u64 = 1;
const MAX_NESTING: usize = 32;

pub(super) type Histories = Vec<(String, ChannelHistory<Reference>)>;

#[derive(Clone)]
pub(super) struct CheckpointRecord {
    pub(super) parent_id: Option<String>,
    pub(super) body: Blob,
    pub(super) metadata: Blob,
    pub(super) versions: Vec<(String, Version)>,
    pub(super) values: Vec<(String, Reference)>,
    /// Replaces the ancestors in a walk for the history of a `DeltaChannel`.
    pub(super) inherited: Option<Histories>,
    /// Orders it in place of its id, if a clock that was behind made that too low.
    pub(super) sort_key: Option<String>,
    pub(super) run_ids: Vec<String>,
}

/// `items` alternates message ids and messages, and includes those shared with a parent.
#[derive(Clone, Default)]
pub(super) struct TranscriptRecord {
    pub(super) fork: Option<(String, u64)>,
    pub(super) items: Option<Reference>,
}

pub(super) enum Payload {
    Segment(BTreeMap<String, String>),
    Checkpoint(CheckpointRecord),
    /// At least one, all of one task and run.
    Writes(Vec<Write<Reference>>),
    Transcript(TranscriptRecord),
    Definitions,
}

/// The value of `name` in a list of pairs.
pub(super) fn find_value<'a, T>(pairs: &'a [(String, T)], name: &str) -> Option<&'a T> {
    pairs.iter().find(|(key, _)| key == name).map(|(_, value)| value)
}

fn report_foreign_entry() -> LogError {
    LogError::Damaged("its session holds an entry that is not a saver record")
}

fn unpack_value(mut bytes: &[u8]) -> Option<ValueRef<'_>> {
    rmpv::decode::read_value_ref_with_max_depth(&mut bytes, MAX_NESTING).ok()
}

/// How many records of its segment precede this one.
pub fn get_segment_offset(record: &[u8]) -> Result<usize> {
    let parse_offset = |mut bytes: &[u8]| {
        rmp::decode::read_array_len(&mut bytes).ok()?;
        rmp::decode::read_int::<u8, _>(&mut bytes).ok()?;
        rmp::decode::read_int::<u32, _>(&mut bytes).ok()
    };
    parse_offset(record).map(|offset| offset as usize).ok_or_else(report_foreign_entry)
}

fn parse_text(value: &ValueRef) -> Option<String> {
    let ValueRef::String(text) = value else { return None };
    text.as_str().map(Into::into)
}

fn parse_count(value: &ValueRef) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

fn parse_optional<T>(
    value: &ValueRef,
    parse: impl Fn(&ValueRef) -> Option<T>,
) -> Option<Option<T>> {
    if matches!(value, ValueRef::Nil) { Some(None) } else { parse(value).map(Some) }
}

fn parse_list<T>(value: &ValueRef, parse: impl Fn(&ValueRef) -> Option<T>) -> Option<Vec<T>> {
    value.as_array()?.iter().map(parse).collect()
}

fn parse_map<T>(
    value: &ValueRef,
    parse: impl Fn(&ValueRef) -> Option<T>,
) -> Option<Vec<(String, T)>> {
    let ValueRef::Map(pairs) = value else { return None };
    pairs.iter().map(|(key, value)| Some((parse_text(key)?, parse(value)?))).collect()
}

fn parse_run_ids(value: Option<&ValueRef>) -> Option<Vec<String>> {
    value.map_or(Some(Vec::new()), |ids| parse_list(ids, parse_text))
}

fn parse_version(value: &ValueRef) -> Option<Version> {
    match value {
        ValueRef::Integer(number) => number.as_i64().map(Version::Integer),
        ValueRef::F64(number) => Some(Version::Float(*number)),
        _ => parse_text(value).map(Version::Text),
    }
}

/// Parses one record of the segment whose first definition is `segment_start`.
pub(super) struct RecordParser<'a> {
    pub(super) record: &'a Bytes,
    pub(super) segment_start: Reference,
    pub(super) definitions: &'a mut Definitions,
}

impl RecordParser<'_> {
    /// Adds the record's definitions, and returns the rest.
    pub(super) fn parse_record(self) -> Result<(Key, Payload)> {
        let fields = unpack_value(self.record).ok_or_else(report_foreign_entry)?;
        let Some([kind, _, ValueRef::Array(definitions), namespace, id, ValueRef::Binary(payload)]) =
            fields.as_array().map(Vec::as_slice)
        else {
            return Err(report_foreign_entry());
        };
        for definition in definitions {
            let definition = self.parse_definition(definition).unwrap_or(Definition::Damaged);
            self.definitions.push_definition(definition);
        }
        let payload = unpack_value(payload).and_then(ValueRef::into_array).unwrap_or_default();
        if kind.as_u64() == Some(0)
            && let Some(version) = payload.first().and_then(ValueRef::as_u64)
            && version != FORMAT_VERSION
        {
            return Err(LogError::Invalid(format!(
                "the thread has format version {version}, and this release of agemem reads only version {FORMAT_VERSION}"
            )));
        }
        let key = parse_text(namespace).zip(parse_text(id));
        key.zip(self.parse_payload(kind, &payload)).ok_or_else(report_foreign_entry)
    }

    fn parse_blob(&self, value: &ValueRef) -> Option<Blob> {
        let [ValueRef::String(type_name), ValueRef::Binary(data)] = &value.as_array()?[..] else {
            return None;
        };
        Some(Blob::new(type_name.as_str()?, self.record.slice_ref(data)))
    }

    /// A number that is not defined yet gives a reference that never is.
    fn parse_reference(&self, value: &ValueRef) -> Option<Reference> {
        let reference = parse_count(value)?.saturating_add(self.segment_start);
        Some(if reference < self.definitions.get_next_reference() { reference } else { usize::MAX })
    }

    fn parse_definition(&self, value: &ValueRef) -> Option<Definition> {
        let parse_reference = |value: &ValueRef| self.parse_reference(value);
        let (kind, fields) = value.as_array()?.split_first()?;
        Some(match (kind.as_u64(), fields) {
            (None, _) => Definition::Blob(self.parse_blob(value)?),
            (Some(0), [base, shared_count, added]) => {
                let (shared_count, added) =
                    (parse_count(shared_count)?, parse_list(added, parse_reference)?);
                let base = parse_optional(base, parse_reference)?.filter(|_| shared_count > 0);
                let first_item = match shared_count {
                    0 => *added.first()?,
                    _ => {
                        let base = self.definitions.find_list(base?)?;
                        (base.count_items() >= shared_count).then_some(base.first_item)?
                    }
                };
                Definition::List(ListDefinition {
                    base,
                    shared_count,
                    added: added.into(),
                    first_item,
                })
            }
            (Some(1), [keys, values]) => Definition::Dict(
                parse_reference(keys)?,
                parse_list(values, parse_reference)?.into(),
            ),
            (Some(2), [value]) => Definition::Snapshot(parse_reference(value)?),
            (Some(3), [id, head]) => Definition::Pointer(parse_text(id)?, head.as_u64()?),
            _ => return None,
        })
    }

    fn parse_history(&self, value: &ValueRef) -> Option<ChannelHistory<Reference>> {
        let parse_write = |write: &ValueRef| {
            let [task_id, value] = &write.as_array()?[..] else { return None };
            Some((parse_text(task_id)?, self.parse_reference(value)?))
        };
        let [seed, writes] = &value.as_array()?[..] else { return None };
        let seed = parse_optional(seed, |seed| self.parse_reference(seed))?;
        Some(ChannelHistory { seed, writes: parse_list(writes, parse_write)? })
    }

    fn parse_payload(&self, kind: &ValueRef, fields: &[ValueRef]) -> Option<Payload> {
        let parse_reference = |value: &ValueRef| self.parse_reference(value);
        Some(match (kind.as_u64()?, fields) {
            (0, [_, earlier_keys, ..]) => {
                Payload::Segment(parse_map(earlier_keys, parse_text)?.into_iter().collect())
            }
            (1, [parent_id, body, metadata, versions, values, inherited, optional @ ..]) => {
                Payload::Checkpoint(CheckpointRecord {
                    parent_id: parse_optional(parent_id, parse_text)?,
                    body: self.parse_blob(body)?,
                    metadata: self.parse_blob(metadata)?,
                    versions: parse_map(versions, parse_version)?,
                    values: parse_map(values, parse_reference)?,
                    inherited: parse_optional(inherited, |histories| {
                        parse_map(histories, |history| self.parse_history(history))
                    })?,
                    sort_key: optional.first().and_then(parse_text),
                    run_ids: parse_run_ids(optional.get(1))?,
                })
            }
            (2, [task_id, task_path, rows, optional @ ..]) => {
                Payload::Writes(parse_list(rows, |row| {
                    let [ValueRef::Integer(index), channel, value] = &row.as_array()?[..] else {
                        return None;
                    };
                    Some(Write {
                        task_id: parse_text(task_id)?,
                        task_path: parse_text(task_path)?,
                        index: index.as_i64()?,
                        channel: parse_text(channel)?,
                        value: parse_reference(value)?,
                        run_ids: parse_run_ids(optional.first())?,
                    })
                })?)
            }
            (3, [fork, items]) => Payload::Transcript(TranscriptRecord {
                fork: parse_optional(fork, |fork| {
                    let [id, seq] = &fork.as_array()?[..] else { return None };
                    Some((parse_text(id)?, seq.as_u64()?))
                })?,
                items: parse_optional(items, parse_reference)?,
            }),
            (4, _) => Payload::Definitions,
            _ => return None,
        })
    }
}

macro_rules! array {
    ($($item:expr),* $(,)?) => { ValueRef::Array(vec![$(ValueRef::from($item)),*]) };
}

fn pack_value(value: &ValueRef) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value_ref(&mut bytes, value).expect("a write to a vector succeeds");
    bytes
}

fn encode_text(text: &Option<String>) -> ValueRef<'_> {
    text.as_deref().map_or(ValueRef::Nil, ValueRef::from)
}

fn encode_texts(texts: &[String]) -> ValueRef<'_> {
    ValueRef::Array(texts.iter().map(|text| text.as_str().into()).collect())
}

fn encode_blob(blob: &Blob) -> ValueRef<'_> {
    array![blob.get_type(), &blob.get_data()[..]]
}

fn encode_map<'a, T>(
    pairs: &'a [(String, T)],
    encode: impl Fn(&'a T) -> ValueRef<'a>,
) -> ValueRef<'a> {
    ValueRef::Map(pairs.iter().map(|(key, value)| (key.as_str().into(), encode(value))).collect())
}

/// Encodes the records of the segment whose first definition is this reference.
#[derive(Clone, Copy)]
pub(super) struct RecordEncoder(pub(super) Reference);

impl RecordEncoder {
    pub(super) fn encode_record(
        self,
        offset: usize,
        definitions: &[Definition],
        (namespace, id): (&str, &str),
        payload: &Payload,
    ) -> Vec<u8> {
        let (kind, fields) = self.encode_payload(payload);
        let definitions: Vec<_> =
            definitions.iter().map(|item| self.encode_definition(item)).collect();
        pack_value(&array![
            kind,
            offset as u64,
            definitions,
            namespace,
            id,
            &pack_value(&fields)[..]
        ])
    }

    fn encode_reference(self, reference: impl Into<Option<Reference>>) -> ValueRef<'static> {
        reference.into().map_or(ValueRef::Nil, |reference| ((reference - self.0) as u64).into())
    }

    fn encode_definition(self, definition: &Definition) -> ValueRef<'_> {
        let encode_all = |references: &[Reference]| -> Vec<_> {
            references.iter().map(|reference| self.encode_reference(*reference)).collect()
        };
        match definition {
            Definition::Blob(blob) => encode_blob(blob),
            Definition::List(list) => {
                array![
                    0,
                    self.encode_reference(list.base),
                    list.shared_count as u64,
                    encode_all(&list.added)
                ]
            }
            Definition::Dict(keys, values) => {
                array![1, self.encode_reference(*keys), encode_all(values)]
            }
            Definition::Snapshot(value) => array![2, self.encode_reference(*value)],
            Definition::Pointer(id, head) => array![3, id.as_str(), *head],
            Definition::Damaged => ValueRef::Nil,
        }
    }

    fn encode_history(self, history: &ChannelHistory<Reference>) -> ValueRef<'_> {
        let writes = history.writes.iter();
        let writes =
            writes.map(|(task_id, value)| array![task_id.as_str(), self.encode_reference(*value)]);
        array![self.encode_reference(history.seed), writes.collect::<Vec<_>>()]
    }

    fn encode_payload(self, payload: &Payload) -> (u8, ValueRef<'_>) {
        match payload {
            Payload::Segment(earlier_keys) => {
                let pairs = earlier_keys
                    .iter()
                    .map(|(name, key)| (name.as_str().into(), key.as_str().into()));
                (0, array![FORMAT_VERSION, ValueRef::Map(pairs.collect())])
            }
            Payload::Checkpoint(record) => {
                let versions = encode_map(&record.versions, |version| match version {
                    Version::Text(text) => text.as_str().into(),
                    Version::Integer(number) => (*number).into(),
                    Version::Float(number) => (*number).into(),
                });
                let values = encode_map(&record.values, |value| self.encode_reference(*value));
                let inherited = record.inherited.as_ref().map_or(ValueRef::Nil, |histories| {
                    encode_map(histories, |history| self.encode_history(history))
                });
                (
                    1,
                    array![
                        encode_text(&record.parent_id),
                        encode_blob(&record.body),
                        encode_blob(&record.metadata),
                        versions,
                        values,
                        inherited,
                        encode_text(&record.sort_key),
                        encode_texts(&record.run_ids),
                    ],
                )
            }
            Payload::Writes(writes) => {
                let rows = writes.iter().map(|write| {
                    array![write.index, write.channel.as_str(), self.encode_reference(write.value)]
                });
                let Write { task_id, task_path, run_ids, .. } = &writes[0];
                (
                    2,
                    array![
                        task_id.as_str(),
                        task_path.as_str(),
                        rows.collect::<Vec<_>>(),
                        encode_texts(run_ids)
                    ],
                )
            }
            Payload::Transcript(TranscriptRecord { fork, items }) => {
                let fork =
                    fork.as_ref().map_or(ValueRef::Nil, |(id, seq)| array![id.as_str(), *seq]);
                (3, array![fork, self.encode_reference(*items)])
            }
            Payload::Definitions => (4, array![]),
        }
    }
}
