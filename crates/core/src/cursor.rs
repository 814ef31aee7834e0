//! A cursor names one state of one session's history.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::InvalidInput;

/// The longest cursor accepted, in bytes.
pub const MAX_BYTES: usize = 8192;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields<'a> {
    #[serde(borrow)]
    backend: Cow<'a, str>,
    #[serde(borrow)]
    session_id: Cow<'a, str>,
    seq: u64,
    #[serde(borrow)]
    raw_sha256: Cow<'a, str>,
    epoch: Option<u64>,
    #[serde(borrow)]
    chain: Option<Text<'a>>,
    counted: Option<serde::de::IgnoredAny>,
}

/// What a cursor from Postgres says about the pinned entries of its history.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct PinCounts {
    /// The number of entries that were appended as pinned.
    pub pinned: u64,
    /// The number of entries at the start of the history that `replace` inserted.
    pub summary: u64,
    /// The length of the history just after its latest `replace`.
    pub rewritten: u64,
}

/// Serde borrows a `Cow` only where it is a field's whole type.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Cursors are ordered by epoch, then by seq.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// Rises with every change that is not an append.
    pub epoch: u64,
    /// The number of entries in the history.
    pub seq: u64,
}

/// A parsed cursor that keeps its JSON text, unknown fields and all.
///
/// Two are equal when backend, sessionId, seq, rawSha256, epoch and chain agree.
#[derive(Clone)]
pub struct Cursor {
    json: Arc<str>,
    position: Position,
    /// A hash of backend and sessionId.
    session: u64,
    /// A hash of every field that takes part in matching.
    identity: u128,
    chained: bool,
    counted: bool,
}

impl Cursor {
    /// Reads a cursor from its JSON text.
    pub fn parse(json: &[u8]) -> Result<Self, InvalidInput> {
        let invalid = |cause: &dyn fmt::Display| {
            InvalidInput(format!(
                "cursor must be a JSON object of at most {MAX_BYTES} bytes \
                 with backend, sessionId, seq and rawSha256: {cause}"
            ))
        };
        if json.len() > MAX_BYTES {
            return Err(invalid(&"it is too long"));
        }
        let json = str::from_utf8(json).map_err(|cause| invalid(&cause))?;
        // Serde would read the fields from an array as well.
        if !json.trim_ascii_start().starts_with('{') {
            return Err(invalid(&"it is not an object"));
        }
        let fields: Fields = serde_json::from_str(json).map_err(|cause| invalid(&cause))?;
        let position = Position { epoch: fields.epoch.unwrap_or(0), seq: fields.seq };

        // These hashes are stored, as the marks of a tail: changing them changes the format.
        let mix = |hash: u128, field: &[u8]| {
            xxh3_128_with_seed(field, hash as u64) ^ hash.rotate_left(64)
        };
        let session = mix(mix(0, fields.backend.as_bytes()), fields.session_id.as_bytes());
        let position_bits = u128::from(position.epoch) << 64 | u128::from(position.seq);
        let mut identity =
            mix(mix(session, &position_bits.to_le_bytes()), fields.raw_sha256.as_bytes());
        if let Some(chain) = &fields.chain {
            identity = mix(identity, chain.0.as_bytes());
        }
        Ok(Self {
            json: json.into(),
            position,
            session: session as u64,
            identity,
            chained: fields.chain.is_some(),
            counted: fields.counted.is_some(),
        })
    }

    /// Like [`Cursor::parse`], but free when `json` is the very text of `known`.
    pub fn parse_with_hint(json: &[u8], known: Option<&Self>) -> Result<Self, InvalidInput> {
        match known {
            Some(known) if known.json.as_bytes() == json => Ok(known.clone()),
            _ => Self::parse(json),
        }
    }

    /// The JSON text, as it was given.
    pub fn as_str(&self) -> &str {
        &self.json
    }

    /// Where it stands in the order of cursors.
    pub fn position(&self) -> Position {
        self.position
    }

    /// The number of entries in the history.
    pub fn seq(&self) -> u64 {
        self.position.seq
    }

    /// Whether a caller gave a token count for some entry of the history.
    pub fn has_token_counts(&self) -> bool {
        self.counted
    }

    /// Its pin counts, which are 0 where it has none.
    pub fn get_pin_counts(&self) -> PinCounts {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    /// Whether its `sessionId` is `id`.
    pub fn belongs_to(&self, id: &str) -> bool {
        self.parse_fields().is_some_and(|fields| fields.session_id == id)
    }

    /// Whether it has neither `epoch` nor `chain`.
    pub fn is_partial(&self) -> bool {
        !self.chained && self.parse_fields().is_some_and(|fields| fields.epoch.is_none())
    }

    /// Whether it is partial, and agrees with `full` in backend, sessionId, seq and rawSha256.
    pub fn abbreviates(&self, full: &Self) -> bool {
        self.is_partial()
            && self.same_session(full)
            && self.seq() == full.seq()
            && (self.parse_fields().zip(full.parse_fields()))
                .is_some_and(|(fields, full_fields)| fields.raw_sha256 == full_fields.raw_sha256)
    }

    fn parse_fields(&self) -> Option<Fields<'_>> {
        serde_json::from_str(&self.json).ok()
    }

    /// Whether both name the same session of the same backend.
    pub fn same_session(&self, other: &Self) -> bool {
        self.session == other.session
    }

    /// Whether adding `count` entries to the history at `base` leads here. A chained cursor must
    /// prove it with `prev`, the cursor that its writer appended to.
    pub fn follows(&self, base: &Self, count: usize, prev: Option<&Self>) -> bool {
        count > 0
            && self.same_session(base)
            && self.position.epoch == base.position.epoch
            && base.seq().checked_add(count as u64) == Some(self.seq())
            && prev.map_or(!self.chained, |prev| prev == base)
    }

    /// A short, nonzero stand-in for this cursor.
    pub(crate) fn mark(&self) -> u64 {
        (self.identity as u64).max(1)
    }
}

impl PartialEq for Cursor {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity && self.position == other.position
    }
}

impl Eq for Cursor {}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.json)
    }
}

impl fmt::Debug for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::str::FromStr for Cursor {
    type Err = InvalidInput;

    fn from_str(json: &str) -> Result<Self, InvalidInput> {
        Self::parse(json.as_bytes())
    }
}
