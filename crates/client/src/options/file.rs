//! The `session.storage` block of a JSON5 configuration file.

use std::fmt;
use std::io::Read;
use std::path::Path;

use agemem_postgres::environment::read_variable;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::error::ensure_valid;
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_DEPTH: usize = 128;

#[derive(Deserialize, Default)]
#[serde(default)]
struct ConfigFile {
    session: SessionBlock,
}

/// The `session` block of a configuration. Only its `storage` is read.
#[derive(Clone, Deserialize, Default)]
#[serde(default)]
pub struct SessionBlock {
    storage: Storage,
}

#[derive(Clone, Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Storage {
    backend: Option<String>,
    cache: Option<String>,
    pub(super) database_url: Option<String>,
    pub(super) redis_url: Option<String>,
    pub(super) redis: RedisBlock,
}

#[derive(Clone, Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct RedisBlock {
    pub(super) key_prefix: Option<String>,
    pub(super) ttl_seconds: Option<f64>,
    pub(super) replica_url: Option<String>,
}

impl Storage {
    pub(super) fn enables_cache(&self) -> bool {
        self.cache.as_deref() == Some("redis") && self.backend.as_deref() == Some("postgres")
    }
}

impl SessionBlock {
    /// The storage settings, with each `${NAME}` expanded.
    pub(super) fn resolve_storage(self) -> Result<Storage> {
        let mut storage = self.storage;
        let Storage { backend, cache, database_url, redis_url, redis } = &mut storage;
        let fields = [
            backend,
            cache,
            database_url,
            redis_url,
            &mut redis.key_prefix,
            &mut redis.replica_url,
        ];
        for text in fields.into_iter().flatten() {
            *text = expand_variables(text)?;
        }
        let is_known_cache = matches!(storage.cache.as_deref(), None | Some("none" | "redis"));
        ensure_valid!(is_known_cache, r#"session.storage.cache must be "none" or "redis""#);
        Ok(storage)
    }
}

/// Only `${NAME}` in upper case is a variable, so a password may contain `$`.
fn expand_variables(text: &str) -> Result<String> {
    let is_name = |name: &str| {
        !name.is_empty()
            && name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
    };
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_once('}').filter(|(name, _)| is_name(name)) {
            Some((name, rest)) => {
                let value = read_variable(name).ok_or_else(|| {
                    Error::Invalid(format!("session.storage uses ${{{name}}}, which is not set"))
                })?;
                expanded.extend([&value, rest]);
            }
            None => expanded.extend(["${", part]),
        }
    }
    Ok(expanded)
}

pub(super) fn read_file(path: &Path) -> Result<SessionBlock> {
    let to_error = |cause: &dyn fmt::Display| Error::from_file(path, cause);
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|cause| to_error(&cause))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(to_error(&"the file is larger than the limit of 16 MiB"));
    }
    json5::from_str::<DepthLimit>(&text).map_err(|cause| to_error(&cause))?;
    let file: ConfigFile = deserialize_with_warnings(&mut json5::Deserializer::from_str(&text))
        .map_err(|cause| to_error(&cause))?;
    Ok(file.session)
}

/// Warns of unknown keys in `session.storage`. The error omits quoted values, which may be URLs
/// with passwords.
pub(super) fn deserialize_with_warnings<'de, T: Deserialize<'de>>(
    deserializer: impl Deserializer<'de>,
) -> Result<T, String> {
    let warn_of_key = |path: serde_ignored::Path| {
        let path = path.to_string().replace(".?", "");
        if path.starts_with("session.storage.") {
            tracing::warn!("ignoring the unknown configuration key {path:?}");
        }
    };
    serde_ignored::deserialize(deserializer, warn_of_key).map_err(|cause| {
        let message = cause.to_string();
        match (message.split_once('"'), message.rsplit_once('"')) {
            (Some((start, _)), Some((_, end))) => format!("{}{end}", start.trim_end()),
            _ => message,
        }
    })
}

/// Accepts any value that is nested no deeper than its number of levels.
#[derive(Clone, Copy)]
struct DepthLimit(usize);

impl DepthLimit {
    fn enter_level<E: de::Error>(self) -> Result<Self, E> {
        let exceeded = || E::custom(format!("nested deeper than {MAX_DEPTH} levels"));
        self.0.checked_sub(1).map(Self).ok_or_else(exceeded)
    }
}

impl<'de> Deserialize<'de> for DepthLimit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DeserializeSeed::deserialize(Self(MAX_DEPTH), deserializer)
    }
}

impl<'de> DeserializeSeed<'de> for DepthLimit {
    type Value = Self;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept_scalars {
    ($($method:ident($($scalar:ty)?))*) => {
        $(fn $method<E>(self $(, _: $scalar)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for DepthLimit {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON5 value")
    }

    accept_scalars! {
        visit_unit() visit_bool(bool) visit_str(&str) visit_f64(f64)
        visit_i64(i64) visit_u64(u64) visit_i128(i128) visit_u128(u128)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Self, A::Error> {
        let inner = self.enter_level()?;
        while elements.next_element_seed(inner)?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        let inner = self.enter_level()?;
        while members.next_entry_seed(inner, inner)?.is_some() {}
        Ok(self)
    }
}
