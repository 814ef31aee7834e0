//! The `AGEMEM.*` commands for stored memories, and for values with a computed TTL.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agemem_core::entry;
use agemem_core::ttl::Policy;
use redis::{Cmd, Value, cmd};
use serde::{Deserialize, Serialize};

use super::keys::push_key;
use super::{Cache, CacheError, CacheResult, Keyspace, Route, TimeoutBudget};
use crate::model::{DatabaseId, Memory, Scope, ScopedId, StoredMemory};
use crate::{Importance, MemoryAttributes, MemoryType};

/// The largest value that is cached. With its header it fits the module's default limit.
pub(crate) const MAX_CACHED_VALUE_BYTES: usize = (1 << 20) - 4096;
/// The maximum number of keys in one `AGEMEM.MGET`.
const MAX_MGET_KEYS: usize = 256;

/// How long a value stays cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheExpiry {
    /// Its TTL.
    pub ttl_seconds: u64,
    /// The end of its TTL.
    pub expires_at: SystemTime,
}

/// The attributes that an extension of a TTL changes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TtlUpdate {
    /// The new access count. By default it increases by one.
    pub accesses: Option<u32>,
    /// The new importance.
    pub importance: Option<Importance>,
    /// The new type.
    pub kind: Option<MemoryType>,
}

/// The result of extending a TTL.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TtlExtension {
    /// The TTL after the extension.
    pub ttl_seconds: u64,
    /// The TTL that remained before it.
    pub remaining_seconds: u64,
}

/// A cached memory is the database's identity, this as a JSON array, a line feed, and the content.
/// The fields are version, owner, type, importance, half-life, when it was formed and created, its
/// expiry with `expires_in` in seconds, and metadata. Times are in Unix microseconds.
#[derive(Serialize, Deserialize)]
struct Header<'a>(
    u64,
    Option<String>,
    &'a str,
    f64,
    f64,
    (i64, i64),
    (Option<i64>, Option<f64>),
    Option<String>,
);

/// Negative for a memory that was formed before 1970.
fn encode_time(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or_else(
        |error| -(error.duration().as_micros() as i64),
        |since| since.as_micros() as i64,
    )
}

fn decode_time(microseconds: i64) -> SystemTime {
    let distance = Duration::from_micros(microseconds.unsigned_abs());
    if microseconds < 0 { UNIX_EPOCH - distance } else { UNIX_EPOCH + distance }
}

type SetReply = Option<(u64, u64)>;

fn decode_expiry(reply: SetReply) -> Option<CacheExpiry> {
    reply.map(|(ttl_seconds, millis)| CacheExpiry {
        ttl_seconds,
        expires_at: UNIX_EPOCH + Duration::from_millis(millis),
    })
}

/// `None` for a value of another database, or one that has expired.
fn decode_memory(id: &str, database: DatabaseId, value: &[u8]) -> Option<Memory> {
    let (header, content) =
        str::from_utf8(value.strip_prefix(&database.0)?).ok()?.split_once('\n')?;
    let Header(version, owner, kind, importance, half_life_days, times, expiry, metadata) =
        serde_json::from_str(header).ok()?;
    let expires_at = expiry.0.map(decode_time);
    expires_at.is_none_or(|time| time > SystemTime::now()).then_some(Memory {
        id: id.into(),
        owner,
        content: content.into(),
        kind: kind.parse().ok()?,
        importance,
        half_life_days,
        sensitive: false,
        version,
        formed_at: decode_time(times.0),
        created_at: decode_time(times.1),
        accesses: None,
        metadata,
        expires_at,
        expires_in: expiry.1.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        cached_until: None,
        score: None,
    })
}

/// Whether a memory's attributes and size allow caching it. A credential in it still forbids that.
fn is_cacheable(memory: &Memory) -> bool {
    let byte_count =
        memory.content.len() + memory.metadata.as_ref().map_or(0, |metadata| 2 * metadata.len());
    !memory.sensitive && memory.kind != MemoryType::Archival && byte_count <= MAX_CACHED_VALUE_BYTES
}

/// `None` for a memory that must stay out of the cache.
fn encode_memory(memory: &Memory, database: DatabaseId) -> Option<Vec<u8>> {
    // The header escapes the metadata a second time, which could hide a credential.
    let metadata = memory.metadata.as_deref().unwrap_or_default();
    if !is_cacheable(memory) || entry::contains_credential(metadata.as_bytes()) {
        return None;
    }
    let header = Header(
        memory.version,
        memory.owner.clone(),
        memory.kind.name(),
        memory.importance,
        memory.half_life_days,
        (encode_time(memory.formed_at), encode_time(memory.created_at)),
        (memory.expires_at.map(encode_time), memory.expires_in.map(|time| time.as_secs_f64())),
        memory.metadata.clone(),
    );
    let value =
        [&database.0[..], &serde_json::to_vec(&header).ok()?, b"\n", memory.content.as_bytes()]
            .concat();
    (!entry::contains_credential(&value)).then_some(value)
}

fn add_attributes<'a>(command: &'a mut Cmd, attributes: &MemoryAttributes) -> &'a mut Cmd {
    command
        .arg("TYPE")
        .arg(attributes.kind.name())
        .arg("IMPORTANCE")
        .arg(attributes.importance.get());
    command.arg("ACCESSES").arg(attributes.accesses).arg("AGE").arg(attributes.age_days);
    command.arg("HALFLIFE").arg(attributes.half_life_days)
}

/// What Redis holds under a memory's key.
#[expect(
    clippy::large_enum_variant,
    reason = "most are found, and a box would cost an allocation each"
)]
pub(crate) enum CachedMemory {
    Missing,
    /// A value of another database, or an expired one.
    Unusable,
    /// A value that is outside the reader's scope, with its version.
    OutOfScope(u64),
    Found(Memory),
}

/// A change that brings one memory's key in line with Postgres.
pub(crate) struct MemoryRepair<'a> {
    pub(crate) key: &'a ScopedId,
    /// Whether the key holds a value that a write of `stored` would not replace.
    pub(crate) requires_deletion: bool,
    /// Whether the key held no value.
    pub(crate) is_miss: bool,
    pub(crate) stored: Option<&'a StoredMemory>,
}

impl Cache {
    fn build_set_command(
        &self,
        key: &ScopedId,
        stored: &StoredMemory,
        database: DatabaseId,
    ) -> Option<Cmd> {
        let memory = &stored.memory;
        let attributes = MemoryAttributes {
            kind: memory.kind,
            importance: Importance::new(memory.importance).ok()?,
            accesses: stored.access_count.try_into().unwrap_or(u32::MAX),
            age_days: memory.get_age_days(),
            half_life_days: memory.half_life_days,
        };
        let mut command = cmd("AGEMEM.SET");
        command.arg(self.format_key(Keyspace::Memory, key)).arg(encode_memory(memory, database)?);
        add_attributes(&mut command, &attributes).arg("VERSION").arg(memory.version);
        if let Some(expires_at) = memory.expires_at {
            let remaining_seconds = expires_at.duration_since(SystemTime::now()).ok()?.as_secs();
            let max_life = (remaining_seconds > 0).then_some(remaining_seconds)?;
            command.arg((max_life < Policy::DEFAULT.max_secs).then_some(("MAXLIFE", max_life)));
        }
        Some(command)
    }

    /// Reads memories. On the primary, that counts an access and extends each TTL.
    pub(crate) async fn read_memories(
        &self,
        scope: &Scope,
        keys: &[ScopedId],
        database: DatabaseId,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<Vec<CachedMemory>> {
        let (route, command_name, keys_per_command) = match () {
            () if self.is_replica_connected() => (Route::PreferReplica, "AGEMEM.PEEK", 1),
            () if keys.len() > 1 && self.is_single_server() => {
                (Route::Primary, "AGEMEM.MGET", MAX_MGET_KEYS)
            }
            () => (Route::Primary, "AGEMEM.GET", 1),
        };
        let mut name = String::new();
        let build_command = |keys: &[ScopedId]| {
            let mut command = Cmd::with_capacity(keys.len() + 1, 64 * keys.len());
            command.arg(command_name);
            for key in keys {
                name.clear();
                push_key(&mut name, &self.key_prefix, Keyspace::Memory, key);
                command.arg(&name);
            }
            command
        };
        let commands = keys.chunks(keys_per_command).map(build_command).collect();
        let mut values = Vec::with_capacity(keys.len());
        for (reply, keys) in self
            .send_pipeline(route, commands, budget)
            .await?
            .into_iter()
            .zip(keys.chunks(keys_per_command))
        {
            let end = values.len() + keys.len();
            match reply {
                Ok(Value::Array(replies)) => values.extend(replies),
                Ok(reply) => values.push(reply),
                Err(_) => {}
            }
            values.resize(end, Value::Nil);
        }
        let decode_value = |(key, value): (&ScopedId, Value)| match value {
            Value::BulkString(value) => match decode_memory(&key.id, database, &value) {
                Some(memory) if scope.contains_owner(memory.owner.as_deref()) => {
                    CachedMemory::Found(memory)
                }
                Some(memory) => CachedMemory::OutOfScope(memory.version),
                None => CachedMemory::Unusable,
            },
            _ => CachedMemory::Missing,
        };
        Ok(keys.iter().zip(values).map(decode_value).collect())
    }

    /// When each cached copy expires. `None` if the memory is not stored, in which case an older
    /// version may remain.
    pub(crate) async fn write_memories(
        &self,
        memories: &[(ScopedId, &StoredMemory)],
        database: DatabaseId,
        budget: &mut TimeoutBudget,
    ) -> Vec<Option<SystemTime>> {
        let (indexes, commands): (Vec<_>, Vec<_>) = (memories.iter().enumerate())
            .filter_map(|(index, (key, stored))| {
                Some((index, self.build_set_command(key, stored, database)?))
            })
            .unzip();
        let replies = self.send_pipeline::<SetReply>(Route::Primary, commands, budget).await;
        let mut expiries = vec![None; memories.len()];
        for (index, reply) in indexes.into_iter().zip(replies.unwrap_or_default()) {
            expiries[index] = reply.ok().and_then(decode_expiry).map(|expiry| expiry.expires_at);
        }
        expiries
    }

    pub(crate) async fn repair_memories(
        &self,
        repairs: &[MemoryRepair<'_>],
        database: DatabaseId,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<()> {
        let mut commands = Vec::new();
        for MemoryRepair { key, requires_deletion, is_miss, stored } in repairs {
            let set_command =
                stored.and_then(|stored| self.build_set_command(key, stored, database));
            if *requires_deletion {
                commands.push_mut(cmd("DEL")).arg(self.format_key(Keyspace::Memory, key));
            } else if let Some(stored) = stored.filter(|_| set_command.is_none() && !is_miss) {
                commands.push(self.build_erase_command(
                    Keyspace::Memory,
                    key,
                    stored.memory.version,
                ));
            }
            commands.extend(
                set_command.map(|mut command| command.arg(is_miss.then_some("REFILL")).take()),
            );
        }
        self.send_pipeline::<Value>(Route::Primary, commands, budget).await.map(drop)
    }

    /// Caches the memories that are not cached yet, and returns their keys.
    pub(crate) async fn add_memories(
        &self,
        memories: Vec<(ScopedId, StoredMemory)>,
        database: DatabaseId,
    ) -> CacheResult<Vec<ScopedId>> {
        let build_command = |(key, stored)| {
            Some((self.build_set_command(&key, &stored, database)?.arg("NX").take(), key))
        };
        let (commands, keys): (Vec<_>, Vec<_>) =
            memories.into_iter().filter_map(build_command).unzip();
        let replies = self
            .send_pipeline::<SetReply>(Route::Primary, commands, &mut self.create_budget())
            .await?;
        Ok(keys
            .into_iter()
            .zip(replies)
            .filter(|(_, reply)| matches!(reply, Ok(Some(_))))
            .map(|(key, _)| key)
            .collect())
    }

    pub(crate) fn format_memory_key(&self, key: &ScopedId) -> String {
        self.format_key(Keyspace::Memory, key)
    }

    /// Stores a value under `ttl_seconds`, or else a computed TTL. `None` if the server declines it.
    pub(crate) async fn set_value(
        &self,
        key: &str,
        value: &[u8],
        attributes: &MemoryAttributes,
        ttl_seconds: Option<u64>,
    ) -> CacheResult<Option<CacheExpiry>> {
        let mut command = cmd("AGEMEM.SET");
        add_attributes(command.arg(key).arg(value), attributes)
            .arg(ttl_seconds.map(|seconds| ("TTL", seconds)));
        self.send_command(Route::Primary, &command, &mut self.create_budget())
            .await
            .map(decode_expiry)
    }

    pub(crate) async fn read_value(&self, key: &str) -> CacheResult<Option<Vec<u8>>> {
        self.send_command(Route::Primary, cmd("AGEMEM.GET").arg(key), &mut self.create_budget())
            .await
    }

    /// `max_seconds` replaces the server's formula as the upper bound. `None` if the key holds no value.
    pub(crate) async fn extend_ttl(
        &self,
        key: &str,
        update: &TtlUpdate,
        max_seconds: Option<u64>,
    ) -> CacheResult<Option<TtlExtension>> {
        let mut command = cmd("AGEMEM.EXTEND");
        command.arg(key).arg(update.accesses.map(|accesses| ("ACCESSES", accesses)));
        command.arg(update.importance.map(|importance| ("IMPORTANCE", importance.get())));
        command.arg(update.kind.map(|kind| ("TYPE", kind.name())));
        command.arg(max_seconds.map(|seconds| ("TTL", seconds)));
        let reply: Option<(u64, u64)> =
            self.send_command(Route::Primary, &command, &mut self.create_budget()).await?;
        Ok(reply.map(|(ttl_seconds, remaining_seconds)| TtlExtension {
            ttl_seconds,
            remaining_seconds,
        }))
    }

    /// The TTL in seconds that the server's settings give, without jitter.
    pub(crate) async fn calculate_ttl(&self, attributes: &MemoryAttributes) -> CacheResult<u64> {
        self.query_primaries(add_attributes(&mut cmd("AGEMEM.TTLCALC"), attributes))
            .await?
            .pop()
            .ok_or(CacheError::MalformedReply)
    }
}
