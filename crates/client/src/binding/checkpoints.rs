//! Converting the arguments and results of the checkpoint log.
//!
//! A node is a blob, a list of blobs, `["dict", keys, values]`, `["snapshot", node]` or
//! `["pointer", transcript id, head]`. A mapping is a list of pairs.

use std::sync::Arc;

use super::arguments::{Arguments, Converted, FromValue, List, reject_type};
use super::parameters::{Fields, Parameter, define_parameter_groups};
use super::results::{convert_results, record};
use super::value::{Receiver, Value};
use crate::checkpoint::{
    Blob, ChangeOptions, ChangeOutcome, ChannelHistory, Checkpoint, CheckpointListing,
    CheckpointRange, LogPosition, NewCheckpoint, Node, Transcript, TranscriptWrite, Version, Write,
};

impl FromValue for Blob {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        if let Value::Blob(blob) = value {
            Ok(blob)
        } else {
            reject_type(parameter, "a blob", &value)
        }
    }
}

impl FromValue for Version {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        match value {
            Value::Text(text) => Ok(Self::Text(text)),
            Value::Integer(number) => Ok(Self::Integer(number)),
            Value::Float(number) => Ok(Self::Float(number)),
            other => reject_type(parameter, "a string or a number", &other),
        }
    }
}

impl FromValue for Node {
    fn from_value(parameter: &str, value: Value) -> Converted<Self> {
        let Value::List(mut items) = value else {
            return Blob::from_value(parameter, value).map(Self::Blob);
        };
        let tag = items
            .first()
            .and_then(|tag| if let Value::Text(tag) = tag { Some(tag.clone()) } else { None });
        let fields = Value::List(items.split_off(tag.is_some().into()));
        Ok(match tag.as_deref() {
            Some("dict") => <(Self, List<Self>)>::from_value(parameter, fields)
                .map(|(keys, values)| Self::Dict(keys.into(), values.0))?,
            Some("pointer") => {
                <(_, _)>::from_value(parameter, fields).map(|(id, head)| Self::Pointer(id, head))?
            }
            Some("snapshot") => Self::Snapshot(
                List::from_value(parameter, fields)?
                    .0
                    .pop()
                    .unwrap_or(Self::List(Vec::new()))
                    .into(),
            ),
            Some(_) => return reject_type(parameter, "a node", &items[0]),
            None => Self::List(List::from_value(parameter, fields)?.0),
        })
    }
}

define_parameter_groups! {
    Write { task_id: String, task_path: String, index: i64, channel: String, value: Node, run_ids: List<String> } => {
        Self { task_id, task_path, index, channel, value, run_ids: run_ids.0 }
    };
    Checkpoint {
        namespace: String, id: String, parent_id: Option<String>, body: Blob, metadata: Blob, versions: List<(String, Version)>,
        values: List<(String, Node)>, writes: List<Fields<Write>>, run_ids: List<String>
    } => {
        Self { namespace, id, parent_id, body, metadata, versions: versions.0, values: values.0, writes: writes.into_groups(), run_ids: run_ids.0 }
    };
    TranscriptWrite { channel: String, id: String, base: u32, fork: Option<(String, u64)>, entries: List<(String, Blob)> } => {
        Self { channel, id, base: base.into(), fork, entries: entries.0 }
    };
    NewCheckpoint {
        checkpoint: Fields<Checkpoint>, changed_channels: List<String>, omitted_channels: List<String>, transcripts: List<Fields<TranscriptWrite>>
    } => {
        Self { checkpoint: checkpoint.0, changed_channels: changed_channels.0, omitted_channels: omitted_channels.0, transcripts: transcripts.into_groups() }
    };
    ChangeOptions { is_deferred: Option<bool>, run_epoch: Option<u64>, segment_bytes: Option<usize> } => {
        Self { is_deferred: is_deferred.unwrap_or(false), run_epoch: run_epoch.unwrap_or(0), segment_bytes }
    };
    CheckpointRange { namespace: Option<String>, id: Option<String>, before: Option<String> } => Self { namespace, id, before, after: None };
}

fn tag_node<const N: usize>(tag: &str, fields: [Value; N]) -> Value {
    Value::List([Value::Text(tag.into())].into_iter().chain(fields).collect())
}

convert_results! {
    blob in Blob => Self::Blob(blob);
    version in Version => match version {
        Version::Text(text) => Self::Text(text),
        Version::Integer(number) => Self::Integer(number),
        Version::Float(number) => Self::Float(number),
    };
    node in Node => match node {
        Node::Blob(blob) => blob.into(),
        Node::List(blobs) => blobs.into(),
        Node::Dict(keys, values) => tag_node("dict", [(*keys).into(), values.into()]),
        Node::Snapshot(value) => tag_node("snapshot", [(*value).into()]),
        Node::Pointer(id, head) => tag_node("pointer", [id.into(), head.into()]),
    };
    position in LogPosition => record!(LogPosition { cursor: position.cursor, segment_seq: position.segment_seq });
    outcome in ChangeOutcome => record!(ChangeOutcome {
        position: outcome.position, added_count: outcome.added_count, missing_channels: outcome.missing_channels,
    });
    write in Write => record!(PendingWrite { task_id: write.task_id, channel: write.channel, value: write.value });
    checkpoint in Checkpoint => record!(StoredCheckpoint {
        namespace: checkpoint.namespace, id: checkpoint.id, parent_id: checkpoint.parent_id, body: checkpoint.body,
        metadata: checkpoint.metadata, versions: checkpoint.versions, values: checkpoint.values, writes: checkpoint.writes,
    });
    history in ChannelHistory => record!(ChannelHistory { seed: history.seed, writes: history.writes });
    transcript in Transcript => record!(Transcript { entries: transcript.entries, has_later_entries: transcript.has_later_entries });
    listing in CheckpointListing => Self::Receiver(Receiver::Listing(Arc::new(listing.into())));
}
