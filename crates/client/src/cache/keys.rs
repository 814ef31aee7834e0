//! Key names, and the tags that tie cached data to its database and owner.

use std::fmt::Write;

use sha2::{Digest, Sha256};

use crate::model::{DatabaseId, Scope, ScopedId};

#[derive(Clone, Copy)]
pub(super) enum Keyspace {
    Session,
    Memory,
    Loaded,
}

/// `<prefix>:<id>` for a session, or `<prefix>:@<tenant>:<id>`. No two names share a key.
pub(super) fn format_key(prefix: &str, keyspace: Keyspace, name: &ScopedId) -> String {
    let mut key = String::with_capacity(prefix.len() + name.tenant.len() + name.id.len() + 8);
    push_key(&mut key, prefix, keyspace, name);
    key
}

/// Appends [`format_key`] to `key`.
pub(super) fn push_key(key: &mut String, prefix: &str, keyspace: Keyspace, name: &ScopedId) {
    key.push_str(prefix);
    key.push_str(match keyspace {
        Keyspace::Session => ":",
        Keyspace::Memory => "-mem:",
        Keyspace::Loaded => "-load:",
    });
    if !name.tenant.is_empty() {
        key.push('@');
        push_escaped(key, &name.tenant, |_, character| character == ':');
        key.push(':');
    }
    push_escaped(key, &name.id, |index, character| index == 0 && character == '@');
}

/// Braces would choose a cluster slot, and spaces and control characters would corrupt logs.
fn push_escaped(key: &mut String, name: &str, is_reserved: impl Fn(usize, char) -> bool) {
    for (index, character) in name.char_indices() {
        if matches!(character, '%' | '{' | '}' | '\0'..=' ' | '\x7f')
            || is_reserved(index, character)
        {
            let _ = write!(key, "%{:02X}", character as u8);
        } else {
            key.push(character);
        }
    }
}

/// A database's identity followed by a hash of an owner, in hex digits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ScopeTag(pub(super) [u8; ScopeTag::LENGTH]);

impl ScopeTag {
    pub(super) const LENGTH: usize = 48;

    pub(crate) fn new(database: DatabaseId, owner: Option<&str>) -> Self {
        let mut tag = [b'0'; Self::LENGTH];
        let (database_digits, owner_digits) = tag.split_at_mut(database.0.len());
        database_digits.copy_from_slice(&database.0);
        if let Some(owner) = owner {
            for (digit, byte) in owner_digits.iter_mut().zip(Sha256::digest(owner)) {
                *digit = b"0123456789abcdef"[usize::from(byte & 15)];
            }
        }
        Self(tag)
    }

    /// The tag at the start of `bytes`, and what follows it.
    pub(super) fn split_prefix(bytes: &[u8]) -> Option<(Self, &[u8])> {
        bytes.split_first_chunk().map(|(tag, rest)| (Self(*tag), rest))
    }

    pub(crate) fn is_from(&self, database: DatabaseId) -> bool {
        self.0.starts_with(&database.0)
    }

    /// Whether a call in `scope` may read the data without asking Postgres.
    pub(super) fn permits_reader(&self, database: DatabaseId, scope: &Scope) -> bool {
        let owner = scope.owner.as_deref();
        self.is_from(database) && (owner.is_none() || *self == Self::new(database, owner))
    }
}
