//! The archive format. It is JSON Lines: a header, each session followed by its entries, the
//! memories, and an end marker. Times are Unix microseconds.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agemem_core::entry::{MAX_BYTES, validate_syntax};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::error::ensure_valid;
use crate::model::{Row, check_name, check_optional_name};
use crate::options::to_duration;
use crate::{Error, Memory, NewEntry, NewMemory, Result, SessionInfo, jsonl};

pub(super) const FORMAT_VERSION: u32 = 1;
/// JSON escapes can make a record six times as long as its entry.
const MAX_RECORD_BYTES: usize = 7 * MAX_BYTES;

/// What an archive holds, or what a restore added.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArchiveCounts {
    /// The number of sessions.
    pub sessions: u64,
    /// The number of entries.
    pub entries: u64,
    /// The number of memories.
    pub memories: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    AgememArchive { version: u32, owner: String },
    Session(SessionRecord),
    Entry(EntryRecord),
    Memory(MemoryRecord),
    End(ArchiveCounts),
}

#[derive(Serialize, Deserialize)]
pub(super) struct SessionRecord {
    pub(super) id: String,
    /// Empty for the default kind. Release 0.2 wrote none.
    pub(super) kind: Option<String>,
    pub(super) parent: Option<String>,
    pub(super) cursor: String,
    pub(super) row: Option<String>,
    pub(super) created_at: Option<i64>,
    pub(super) appended_at: i64,
    pub(super) updated_at: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct EntryRecord {
    pub(super) id: String,
    pub(super) created_at: Option<i64>,
    pub(super) tokens: Option<u32>,
    pub(super) pinned: bool,
    #[serde(flatten)]
    pub(super) body: EntryData,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum EntryData {
    Json(String),
    Base64(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct MemoryRecord {
    pub(super) id: String,
    pub(super) kind: Option<String>,
    pub(super) content: String,
    pub(super) r#type: String,
    pub(super) importance: f64,
    pub(super) half_life_days: f64,
    pub(super) sensitive: bool,
    pub(super) accesses: u64,
    pub(super) formed_at: i64,
    pub(super) created_at: i64,
    pub(super) expires_at: Option<i64>,
    /// In seconds.
    pub(super) expires_in: Option<f64>,
    pub(super) metadata: Option<String>,
}

pub(super) fn encode_time(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or_else(
        |error| -(error.duration().as_micros() as i64),
        |since| since.as_micros() as i64,
    )
}

fn decode_time(microseconds: i64) -> Result<SystemTime> {
    ensure_valid!(microseconds.unsigned_abs() < 1 << 57, "the time {microseconds} is out of range");
    let offset = Duration::from_micros(microseconds.unsigned_abs());
    Ok(if microseconds < 0 { UNIX_EPOCH - offset } else { UNIX_EPOCH + offset })
}

/// A validated record.
pub(super) enum Item {
    Session(SessionInfo),
    Entry(NewEntry, Option<SystemTime>),
    /// With its kind, unless that is the default one.
    Memory(Memory, Option<String>),
}

/// The stored kind, or else that of the adapter whose layout release 0.2 gave this id.
fn resolve_kind(
    kind: Option<String>,
    id: &str,
    row: Option<&str>,
    parent: Option<&str>,
) -> Result<Option<String>> {
    let is_transcript_id =
        |id: &str| id.strip_prefix("claude/").is_some_and(|rest| rest.contains('/'));
    let is_subkey = |parent| {
        is_transcript_id(parent)
            && id.strip_prefix(parent).is_some_and(|rest| rest.starts_with('/'))
    };
    let kind = match kind {
        Some(kind) => Some(kind).filter(|kind| !kind.is_empty()),
        None if id.starts_with("langgraph/") || id.starts_with("langgraph#") => {
            Some("langgraph".into())
        }
        None if (is_transcript_id(id) && row.is_some_and(|row| row.starts_with(r#"{"sdk":"#)))
            || parent.is_some_and(is_subkey) =>
        {
            Some("claude".into())
        }
        None => None,
    };
    check_optional_name("kind", kind.as_deref()).map(|()| kind)
}

impl Record {
    fn into_item(self, owner: &str) -> Result<Item> {
        Ok(match self {
            Self::Session(SessionRecord {
                id,
                kind,
                parent,
                cursor,
                row,
                created_at,
                appended_at,
                updated_at,
            }) => {
                check_name("id", &id).and(check_optional_name("parent", parent.as_deref()))?;
                row.as_deref().map(|row| validate_syntax(row.as_bytes())).transpose()?;
                let cursor: crate::Cursor = cursor.parse()?;
                Item::Session(SessionInfo {
                    kind: resolve_kind(kind, &id, row.as_deref(), parent.as_deref())?,
                    page_token: id.clone(),
                    id,
                    owner: Some(owner.into()),
                    entries: cursor.seq(),
                    updated_at: decode_time(updated_at)?,
                    created_at: created_at.map(decode_time).transpose()?,
                    appended_at: decode_time(appended_at)?,
                    row: row.map(|json| Row { version: 0, json: json.into() }),
                    parent,
                    cursor,
                })
            }
            Self::Entry(EntryRecord { id, created_at, tokens, pinned, body }) => {
                let mut entry = match body {
                    EntryData::Json(text) => {
                        validate_syntax(text.as_bytes()).map(|()| NewEntry::new(text))?
                    }
                    EntryData::Base64(text) => NewEntry::from_binary(
                        &BASE64_STANDARD
                            .decode(text)
                            .map_err(|cause| Error::Invalid(cause.to_string()))?,
                    ),
                };
                check_name("id", &id)?;
                ensure_valid!(
                    entry.get_data_length() <= MAX_BYTES,
                    "the entry is larger than the limit of 64 MiB"
                );
                (entry.id, entry.tokens, entry.pinned) = (Some(id), tokens, pinned);
                Item::Entry(entry, created_at.map(decode_time).transpose()?)
            }
            Self::Memory(MemoryRecord {
                id,
                kind,
                content,
                r#type,
                importance,
                half_life_days,
                sensitive,
                accesses,
                formed_at,
                created_at,
                expires_at,
                expires_in,
                metadata,
            }) => {
                let fields = NewMemory {
                    id: Some(id.clone()),
                    importance,
                    half_life_days,
                    metadata,
                    ..NewMemory::new(content)
                };
                fields.validate_fields()?;
                let adapter_kind = resolve_kind(kind, &id, None, None)?;
                Item::Memory(
                    Memory {
                        id,
                        owner: Some(owner.into()),
                        content: fields.content,
                        kind: r#type.parse()?,
                        importance,
                        half_life_days,
                        sensitive,
                        version: 0,
                        formed_at: decode_time(formed_at)?,
                        accesses: Some(accesses),
                        metadata: fields.metadata,
                        expires_at: expires_at.map(decode_time).transpose()?,
                        created_at: decode_time(created_at)?,
                        expires_in: expires_in
                            .map(|seconds| to_duration("expires_in", seconds))
                            .transpose()?,
                        cached_until: None,
                        score: None,
                    },
                    adapter_kind,
                )
            }
            Self::AgememArchive { .. } | Self::End(_) => {
                return Err(Error::Invalid("the record is out of order".into()));
            }
        })
    }
}

/// Reads and validates an archive, and passes each item on while `send_item` returns true.
fn read_items(path: &Path, mut send_item: impl FnMut(Item) -> bool) -> Result<()> {
    let mut lines = jsonl::read_raw_lines(
        BufReader::new(File::open(path).map_err(|cause| Error::from_file(path, cause))?),
        MAX_RECORD_BYTES,
    );
    let (mut owner, mut counts, mut remaining_entries) = (None, ArchiveCounts::default(), 0);
    while let Some(line) = lines.next() {
        let line = line?;
        let to_line_error = |cause: &dyn std::fmt::Display| {
            Error::Invalid(format!("line {} of the archive is not valid: {cause}", line.number))
        };
        let item = match (serde_json::from_slice(&line.body), &owner) {
            (Ok(Record::AgememArchive { version: FORMAT_VERSION, owner: name }), None) => {
                check_name("owner", owner.insert(name))?;
                continue;
            }
            (_, None) => {
                return Err(Error::Invalid(format!(
                    "the file is not an agemem archive of version {FORMAT_VERSION}"
                )));
            }
            (Ok(Record::End(expected_counts)), _)
                if expected_counts == counts && remaining_entries == 0 =>
            {
                ensure_valid!(
                    lines.next().is_none(),
                    "the archive has further lines after its end"
                );
                return Ok(());
            }
            (Ok(record), Some(owner)) => {
                record.into_item(owner).map_err(|cause| to_line_error(&cause))?
            }
            (Err(cause), _) => {
                return Err(to_line_error(&format!(
                    "{:?} error in column {}",
                    cause.classify(),
                    cause.column()
                )));
            }
        };
        match (&item, remaining_entries) {
            (Item::Session(info), 0) => {
                (counts.sessions, remaining_entries) = (counts.sessions + 1, info.entries)
            }
            (Item::Entry(..), 1..) => {
                (counts.entries, remaining_entries) = (counts.entries + 1, remaining_entries - 1)
            }
            (Item::Memory(..), 0) => counts.memories += 1,
            _ => {
                return Err(to_line_error(
                    &"a session has more or fewer entries than its cursor says",
                ));
            }
        }
        if !send_item(item) {
            return Ok(());
        }
    }
    Err(Error::Invalid("the archive is truncated".into()))
}

/// Runs [`read_items`] on another thread.
pub(super) fn stream_items(path: &Path) -> mpsc::Receiver<Result<Item>> {
    let ((sender, receiver), path) = (mpsc::channel(16), path.to_owned());
    tokio::task::spawn_blocking(move || {
        if let Err(error) = read_items(&path, |item| sender.blocking_send(Ok(item)).is_ok()) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    receiver
}

/// Writes the records to a temporary file, which takes the name `path` after the end marker.
pub(super) fn write_records(
    path: &Path,
    mut records: mpsc::Receiver<Record>,
) -> std::io::Result<()> {
    // The rename would replace a device or a link, such as /dev/stdout.
    if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(std::io::Error::other("it exists and is not a regular file"));
    }
    let directory =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut output = BufWriter::new(tempfile::NamedTempFile::new_in(directory)?);
    while let Some(record) = records.blocking_recv() {
        serde_json::to_writer(&mut output, &record)?;
        output.write_all(b"\n")?;
        if matches!(record, Record::End(_)) {
            let file = output.into_inner()?;
            file.as_file().sync_all()?;
            return file.persist(path).map(drop).map_err(Into::into);
        }
    }
    Ok(())
}
