//! What a log stores.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// One output of a serializer. Two are equal only if they have the same type and bytes.
#[derive(Debug, Clone)]
pub struct Blob(Arc<BlobData>);

#[derive(Debug, PartialEq, Eq)]
struct BlobData {
    hash: u64,
    type_name: Box<str>,
    data: Bytes,
}

impl Blob {
    /// `type_name` tells the serializer how to parse `data`.
    pub fn new(type_name: &str, data: impl Into<Bytes>) -> Self {
        let data = data.into();
        let hash = xxh3_64_with_seed(&data, xxh3_64(type_name.as_bytes()));
        Self(Arc::new(BlobData { hash, type_name: type_name.into(), data }))
    }

    /// Its type.
    pub fn get_type(&self) -> &str {
        &self.0.type_name
    }

    /// Its bytes.
    pub fn get_data(&self) -> &Bytes {
        &self.0.data
    }

    /// A hash of its type and bytes.
    pub fn get_hash(&self) -> u64 {
        self.0.hash
    }
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Eq for Blob {}

impl Hash for Blob {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

/// A value, split into the parts that checkpoints can share.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Node {
    /// A value that is serialized whole.
    Blob(Blob),
    /// A list that is not empty, by element.
    List(Vec<Blob>),
    /// A dict: the list of its keys, and its values in that order.
    Dict(Box<Node>, Vec<Node>),
    /// The snapshot of a `DeltaChannel`.
    Snapshot(Box<Node>),
    /// The value of a `TranscriptChannel`: a transcript's id, and how many entries it includes.
    Pointer(String, u64),
}

/// The version of a channel.
#[derive(Debug, Clone, PartialEq)]
#[expect(missing_docs)]
pub enum Version {
    Text(String),
    Integer(i64),
    Float(f64),
}

/// One write of a task. `V` is its value, or inside the log the reference to that.
#[derive(Debug, Clone, PartialEq)]
pub struct Write<V = Node> {
    /// The task that made it.
    pub task_id: String,
    /// Orders the tasks of a step.
    pub task_path: String,
    /// Its index among the task's writes. One that is negative replaces an earlier write.
    pub index: i64,
    /// The channel that it updates.
    pub channel: String,
    /// What it writes.
    pub value: V,
    /// The ids of the run that made it.
    pub run_ids: Vec<String>,
}

impl<V> Write<V> {
    pub(super) fn with_value<T>(&self, value: T) -> Write<T> {
        Write {
            task_id: self.task_id.clone(),
            task_path: self.task_path.clone(),
            index: self.index,
            channel: self.channel.clone(),
            value,
            run_ids: self.run_ids.clone(),
        }
    }
}

/// A channel's nearest stored value among a checkpoint's ancestors, and the writes since.
#[derive(Debug, Clone, PartialEq)]
pub struct ChannelHistory<V = Node> {
    /// That value.
    pub seed: Option<V>,
    /// Each write with the id of its task, oldest first.
    pub writes: Vec<(String, V)>,
}

impl<V> ChannelHistory<V> {
    pub(super) fn map_values<T>(
        &self,
        mut convert: impl FnMut(&V) -> super::Result<T>,
    ) -> super::Result<ChannelHistory<T>> {
        let seed = self.seed.as_ref().map(&mut convert).transpose()?;
        let writes = self.writes.iter().map(|(task, value)| Ok((task.clone(), convert(value)?)));
        Ok(ChannelHistory { seed, writes: writes.collect::<super::Result<_>>()? })
    }
}

/// A checkpoint with its values.
#[derive(Debug, Clone, PartialEq)]
pub struct Checkpoint {
    /// Empty for the root graph.
    pub namespace: String,
    /// Unique in its namespace.
    pub id: String,
    /// The checkpoint that it follows.
    pub parent_id: Option<String>,
    /// Its serialized fields, apart from those here.
    pub body: Blob,
    /// Its serialized metadata.
    pub metadata: Blob,
    /// The version of each channel.
    pub versions: Vec<(String, Version)>,
    /// The value of each channel that has one.
    pub values: Vec<(String, Node)>,
    /// Its pending writes, in the order in which they apply.
    pub writes: Vec<Write>,
    /// The ids of the run that made it.
    pub run_ids: Vec<String>,
}
