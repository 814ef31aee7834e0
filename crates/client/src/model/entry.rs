//! Entries: as callers give them, as they are stored, and as reads share them.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use agemem_core::entry;
use agemem_core::window::EntryInfo;
use bytes::Bytes;

use super::{check_optional_name, generate_id};
use crate::error::ensure_valid;
use crate::{Cursor, Error, Result};

/// The first byte of a binary entry. No JSON text starts with it.
pub const BINARY_MARKER: u8 = 0;

/// An entry to store: one JSON value, or binary data, of up to 64 MiB.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NewEntry {
    body: Bytes,
    is_binary: bool,
    /// Makes appending it idempotent within the session. Generated if not given.
    pub id: Option<String>,
    /// Its token count, for windows. Estimated if not given.
    pub tokens: Option<u32>,
    /// Whether every window includes it.
    pub pinned: bool,
}

impl NewEntry {
    /// The maximum number of entries in one call.
    pub const MAX_PER_CALL: usize = 1_000_000;
    /// The maximum number of bytes in one call.
    pub const MAX_BYTES_PER_CALL: usize = 256 << 20;

    /// An entry with this JSON text.
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..Self::default() }
    }

    /// An entry with arbitrary bytes. It is stored as [`BINARY_MARKER`] followed by `data`.
    pub fn from_binary(data: &[u8]) -> Self {
        Self { is_binary: true, ..Self::new([&[BINARY_MARKER], data].concat()) }
    }

    /// Sets the id.
    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Sets the token count.
    pub fn with_tokens(self, tokens: u32) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Pins it.
    pub fn with_pin(self) -> Self {
        Self { pinned: true, ..self }
    }

    /// The bytes that are stored.
    pub fn get_body(&self) -> &[u8] {
        &self.body
    }

    pub(crate) fn into_body(self) -> Bytes {
        self.body
    }

    /// The bytes that count toward the limits: those of the body, without [`BINARY_MARKER`].
    pub fn get_data_length(&self) -> usize {
        self.body.len() - usize::from(self.is_binary)
    }

    /// Fails if one call has more than the maximum number of entries or bytes.
    pub fn check_call_size(entry_count: usize, byte_count: usize) -> Result<()> {
        ensure_valid!(
            entry_count <= Self::MAX_PER_CALL && byte_count <= Self::MAX_BYTES_PER_CALL,
            "entries exceeds the limit of 1,000,000 entries and 256 MiB for one call"
        );
        Ok(())
    }
}

impl<T: AsRef<[u8]>> From<T> for NewEntry {
    fn from(body: T) -> Self {
        Self::new(Bytes::copy_from_slice(body.as_ref()))
    }
}

/// Validated entries, by column.
#[derive(Default, Clone)]
pub(crate) struct EntryBatch {
    pub(crate) ids: Vec<String>,
    pub(crate) bodies: Vec<Bytes>,
    pub(crate) tokens: Vec<Option<i32>>,
    pub(crate) pinned: Vec<bool>,
    /// The original creation times, in a restore.
    pub(crate) times: Option<Vec<Option<SystemTime>>>,
    pub(crate) byte_count: usize,
    pub(crate) has_caller_ids: bool,
}

impl EntryBatch {
    pub(crate) fn validate_entries(
        entries: impl IntoIterator<Item: Into<NewEntry>>,
    ) -> Result<Self> {
        let mut batch = Self::default();
        for (number, entry) in (1..).zip(entries.into_iter().map(Into::into)) {
            NewEntry::check_call_size(number, batch.byte_count + entry.get_data_length())?;
            if entry.is_binary {
                ensure_valid!(
                    entry.get_data_length() <= entry::MAX_BYTES,
                    "entry {number} is larger than the limit of 64 MiB"
                );
            } else {
                entry::validate_json(&entry.body)
                    .map_err(|cause| Error::Invalid(format!("entry {number} is {cause}")))?;
            }
            check_optional_name("an entry id", entry.id.as_deref())?;
            batch.push_entry(entry);
        }
        Ok(batch)
    }

    /// Adds an entry that has been validated.
    pub(crate) fn push_entry(&mut self, entry: NewEntry) {
        self.has_caller_ids |= entry.id.is_some();
        self.byte_count += entry.get_data_length();
        self.ids.push(entry.id.unwrap_or_else(generate_id));
        self.bodies.push(entry.body);
        self.tokens.push(entry.tokens.map(|tokens| tokens.try_into().unwrap_or(i32::MAX)));
        self.pinned.push(entry.pinned);
    }

    pub(crate) fn to_entry_bodies(&self) -> Vec<EntryBody> {
        let entries = self.bodies.iter().zip(&self.tokens);
        entries.map(|(body, tokens)| EntryBody::from_stored(body, *tokens)).collect()
    }
}

/// An entry with all that is stored about it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredEntry {
    /// Its position in the history, from 1.
    pub seq: u64,
    /// Its id.
    pub id: String,
    /// The token count that its writer gave.
    pub tokens: Option<u32>,
    /// Its exact bytes.
    pub body: Bytes,
    /// When it was appended. An entry that release 0.1 stored has no time.
    pub created_at: Option<SystemTime>,
    /// The cursor of the history that ends with it.
    pub cursor: Cursor,
    /// Whether it was appended as pinned.
    pub pinned: bool,
}

/// The exact bytes of an entry. Clones share them, and what has been derived from them, with the
/// local cache.
#[derive(Clone)]
pub struct EntryBody(Arc<SharedEntry>);

struct SharedEntry {
    bytes: Box<[u8]>,
    /// The writer's token count. Redis does not hold it, so it may be unknown.
    tokens: OnceLock<Option<u32>>,
    info: OnceLock<Box<EntryInfo>>,
    /// A binding's decoded form, and its size in bytes.
    decoded: OnceLock<(Box<dyn Any + Send + Sync>, usize)>,
}

impl EntryBody {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Arc::new(SharedEntry {
            bytes: bytes.into(),
            tokens: OnceLock::new(),
            info: OnceLock::new(),
            decoded: OnceLock::new(),
        }))
    }

    /// An entry whose token count, or its absence, is known.
    pub(crate) fn from_stored(bytes: &[u8], tokens: Option<i32>) -> Self {
        let entry = Self::new(bytes);
        entry.set_token_count(tokens.map(|tokens| tokens.max(0) as u32));
        entry
    }

    /// The data of a binary entry, or `None` for a JSON entry.
    pub fn as_binary(&self) -> Option<&[u8]> {
        self.strip_prefix(&[BINARY_MARKER])
    }

    /// Whether both are clones of one value, which is cheaper to test than equality.
    pub fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The decoded form that a binding has attached.
    pub fn get_decoded<T: Any>(&self) -> Option<&T> {
        self.0.decoded.get()?.0.downcast_ref()
    }

    /// Attaches a decoded form of `size_bytes`, unless there is one. The local cache counts it
    /// after [`Session::record_decoded`](crate::Session::record_decoded).
    pub fn set_decoded(&self, decoded: impl Any + Send + Sync, size_bytes: usize) {
        let _ = self.0.decoded.set((Box::new(decoded), size_bytes));
    }

    /// `None` if it is unknown whether the writer gave a count.
    pub(crate) fn get_token_count(&self) -> Option<Option<u32>> {
        self.0.tokens.get().copied()
    }

    pub(crate) fn set_token_count(&self, tokens: Option<u32>) {
        let _ = self.0.tokens.set(tokens);
    }

    pub(crate) fn has_info(&self) -> bool {
        self.0.info.get().is_some()
    }

    pub(crate) fn get_info(&self) -> &EntryInfo {
        self.0.info.get_or_init(|| Box::new(EntryInfo::parse(self)))
    }

    /// The memory that it occupies, with allocator overhead.
    pub(crate) fn get_heap_bytes(&self) -> usize {
        const ALLOCATOR_OVERHEAD: usize = 16;
        let measure_info = |info: &EntryInfo| size_of::<EntryInfo>() + info.heap_bytes();
        let info_bytes = self.0.info.get().map(|info| measure_info(info));
        let decoded_bytes = self.0.decoded.get().map(|(_, size_bytes)| size_bytes + 16);
        [Some(size_of::<SharedEntry>() + 16), Some(self.len()), info_bytes, decoded_bytes]
            .into_iter()
            .flatten()
            .map(|bytes| bytes + ALLOCATOR_OVERHEAD)
            .sum()
    }
}

impl Deref for EntryBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl AsRef<[u8]> for EntryBody {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<T: AsRef<[u8]>> PartialEq<T> for EntryBody {
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl Eq for EntryBody {}

impl fmt::Debug for EntryBody {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "b\"{}\"", self.escape_ascii())
    }
}
