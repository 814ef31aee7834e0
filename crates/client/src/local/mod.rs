//! The in-process cache of the newest entries of sessions, with LRU eviction. It is not authoritative:
//! each read validates what it finds here against Postgres or Redis.

use std::any::Any;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::Cursor;
use crate::model::{EntryBody, ScopedId, SessionRef, Tail};

/// The fixed bytes of one session, excluding its entries, ids and cursor text.
const SESSION_OVERHEAD_BYTES: usize = 400;
const GENERATION_BUCKET_COUNT: usize = 64;

/// What a caller has derived from a session's history. See [`crate::Session::set_attachment`].
pub type Attachment = Arc<dyn Any + Send + Sync>;

/// Who has derived an attachment.
#[derive(Clone, Copy)]
pub(crate) enum AttachmentSlot {
    Caller,
    ThreadIndex,
}

struct StoredAttachment {
    value: Attachment,
    /// The scope in which it was set, whose owner alone receives it.
    owner: Option<Arc<str>>,
    size_bytes: usize,
}

/// The entries that every window of a history holds, wherever its start is.
pub(crate) struct PinnedEntries {
    /// The cursor at which they were read.
    pub(crate) cursor: Cursor,
    /// The seq of each, whether it was appended as pinned, and its body, in order of seq.
    pub(crate) entries: Vec<(u64, bool, EntryBody)>,
}

struct LocalTail {
    cursor: Cursor,
    /// Each entry with the bytes that are counted for it.
    entries: VecDeque<(EntryBody, usize)>,
    /// The largest limit that a read has asked for.
    max_entries: usize,
    /// How many of the newest entries the last window read.
    window_entry_count: usize,
    pinned: Option<(Arc<PinnedEntries>, usize)>,
    /// One for each [`AttachmentSlot`].
    attachments: [Option<StoredAttachment>; 2],
    /// The sum of the entries' counted bytes.
    entry_bytes: usize,
    read_at: Instant,
    /// Whether an append since the last read has found the session at another cursor.
    is_cursor_stale: bool,
}

impl LocalTail {
    fn get_size_bytes(&self, key: &ScopedId) -> usize {
        let name_bytes = key.tenant.len() + key.id.len() + self.cursor.as_str().len();
        let slot_bytes = self.entries.capacity() * size_of::<(EntryBody, usize)>();
        SESSION_OVERHEAD_BYTES
            + name_bytes
            + slot_bytes
            + self.entry_bytes
            + self.count_attachment_bytes()
            + self.pinned.as_ref().map_or(0, |(_, bytes)| *bytes)
    }

    fn count_attachment_bytes(&self) -> usize {
        self.attachments.iter().flatten().map(|attachment| attachment.size_bytes).sum()
    }

    fn push_entries(&mut self, entries: impl IntoIterator<Item = EntryBody>) {
        self.entries.extend(entries.into_iter().map(|entry| {
            let bytes = entry.get_heap_bytes();
            self.entry_bytes += bytes;
            (entry, bytes)
        }));
    }

    /// Drops the oldest entries that exceed `max_entries` or `max_bytes`.
    fn trim_entries(&mut self, max_bytes: usize) {
        while (self.entries.len() > self.max_entries || self.entry_bytes > max_bytes)
            && let Some((_, bytes)) = self.entries.pop_front()
        {
            self.entry_bytes -= bytes;
        }
        if self.entries.capacity() > 4 * self.entries.len() {
            self.entries.shrink_to_fit();
        }
        self.pinned.take_if(|(_, bytes)| *bytes > max_bytes);
    }
}

struct State {
    /// The least recently read comes first.
    tails: LinkedHashMap<ScopedId, LocalTail>,
    size_bytes: usize,
    /// Removals, counted by key hash. A read that began before one must not store its result.
    generations: [u64; GENERATION_BUCKET_COUNT],
}

impl State {
    fn get_generation(&mut self, key: &ScopedId) -> &mut u64 {
        &mut self.generations[self.tails.hasher().hash_one(key) as usize % GENERATION_BUCKET_COUNT]
    }

    fn remove_oldest_while(
        &mut self,
        should_remove: impl Fn(&Self, &LocalTail) -> bool,
    ) -> Vec<LocalTail> {
        let mut removed = Vec::new();
        while self.tails.front().is_some_and(|(_, tail)| should_remove(self, tail))
            && let Some((key, tail)) = self.tails.pop_front()
        {
            self.size_bytes -= tail.get_size_bytes(&key);
            removed.push(tail);
        }
        removed
    }
}

/// The state of a key when a read began. See [`LocalCache::store_tail`].
#[derive(Clone, Copy)]
pub(crate) struct Generation(u64);

pub(crate) struct LocalCache {
    capacity_bytes: usize,
    ttl: Duration,
    state: Mutex<State>,
}

impl LocalCache {
    pub(crate) fn new(capacity_bytes: usize, ttl: Duration) -> Self {
        let state = State { tails: LinkedHashMap::new(), size_bytes: 0, generations: [0; _] };
        Self { capacity_bytes, ttl, state: Mutex::new(state) }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.capacity_bytes > 0
    }

    /// The number of sessions, and their bytes.
    pub(crate) fn get_usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.tails.len(), state.size_bytes)
    }

    /// Up to `limit` of a session's newest entries.
    pub(crate) fn get_tail(&self, key: &ScopedId, limit: usize) -> (Option<Tail>, Generation) {
        let mut state = self.state.lock();
        let generation = Generation(*state.get_generation(key));
        let tail = state.tails.to_back(key).map(|local| {
            (local.read_at, local.max_entries) = (Instant::now(), local.max_entries.max(limit));
            local.is_cursor_stale = false;
            let newest = local.entries.range(local.entries.len().saturating_sub(limit)..);
            Tail {
                cursor: local.cursor.clone(),
                entries: newest.map(|(entry, _)| entry.clone()).collect(),
            }
        });
        (tail, generation)
    }

    /// All cached entries of a session, and the most that a read has asked for. It is not a read.
    pub(crate) fn peek_tail(&self, key: &ScopedId) -> Option<(Tail, usize)> {
        self.state.lock().tails.get(key).map(|local| {
            let entries = local.entries.iter().map(|(entry, _)| entry.clone()).collect();
            (Tail { cursor: local.cursor.clone(), entries }, local.max_entries)
        })
    }

    /// The cursor at which a session probably is.
    pub(crate) fn get_likely_cursor(&self, key: &ScopedId) -> Option<Cursor> {
        self.state
            .lock()
            .tails
            .get(key)
            .filter(|local| !local.is_cursor_stale)
            .map(|local| local.cursor.clone())
    }

    /// Stores the answer to a read of `limit` entries, unless the session was removed since
    /// `generation` or the cache holds a later or longer tail of it.
    pub(crate) fn store_tail(
        &self,
        key: &ScopedId,
        tail: &Tail,
        limit: usize,
        generation: Generation,
    ) {
        let mut state = self.state.lock();
        if !self.is_enabled() || *state.get_generation(key) != generation.0 {
            return;
        }
        if !state.tails.contains_key(key) {
            let (cursor, read_at) = (tail.cursor.clone(), Instant::now());
            let local = LocalTail {
                cursor,
                entries: VecDeque::new(),
                max_entries: limit,
                window_entry_count: 0,
                pinned: None,
                attachments: Default::default(),
                entry_bytes: 0,
                read_at,
                is_cursor_stale: false,
            };
            state.size_bytes += local.get_size_bytes(key);
            state.tails.insert(key.clone(), local);
        }
        // A binding's destructor must not run under the lock.
        let mut outdated_attachments = Default::default();
        self.update_locked_tail(state, key, |local| {
            let is_same_history = local.cursor == tail.cursor;
            if local.cursor.position() > tail.cursor.position()
                || (is_same_history && local.entries.len() > tail.entries.len())
            {
                return;
            }
            local.pinned.take_if(|_| !is_same_history);
            if local.cursor.position().epoch != tail.cursor.position().epoch {
                std::mem::swap(&mut local.attachments, &mut outdated_attachments);
            }
            (local.cursor, local.entry_bytes) = (tail.cursor.clone(), 0);
            local.entries.clear();
            local.push_entries(tail.entries.iter().cloned());
        });
    }

    /// Adds entries to a session that is at the cursor with the text `previous_cursor`.
    pub(crate) fn extend_tail(
        &self,
        key: &ScopedId,
        previous_cursor: &str,
        cursor: &Cursor,
        get_entries: impl FnOnce() -> Vec<EntryBody>,
    ) {
        self.update_locked_tail(self.state.lock(), key, |local| {
            local.is_cursor_stale = local.cursor.as_str() != previous_cursor;
            if !local.is_cursor_stale {
                local.cursor = cursor.clone();
                local.push_entries(get_entries());
            }
        });
    }

    /// Counts what has been attached to a session's entries from `first_seq` on, and to its pinned ones.
    pub(crate) fn update_entry_sizes(&self, key: &ScopedId, first_seq: u64) {
        self.update_locked_tail(self.state.lock(), key, |local| {
            let entry_count = (local.cursor.seq() + 1).saturating_sub(first_seq) as usize;
            for (entry, counted_bytes) in local.entries.iter_mut().rev().take(entry_count) {
                let bytes = entry.get_heap_bytes();
                local.entry_bytes += bytes - std::mem::replace(counted_bytes, bytes);
            }
            if let Some((pinned, counted_bytes)) = &mut local.pinned {
                *counted_bytes = pinned
                    .entries
                    .iter()
                    .map(|(_, _, entry)| {
                        entry.get_heap_bytes() + size_of::<(u64, bool, EntryBody)>()
                    })
                    .sum();
            }
        });
    }

    /// The pinned entries that were stored for an earlier state of the history at `cursor`.
    pub(crate) fn get_pinned(&self, key: &ScopedId, cursor: &Cursor) -> Option<Arc<PinnedEntries>> {
        let state = self.state.lock();
        state
            .tails
            .get(key)
            .filter(|local| local.cursor == *cursor)?
            .pinned
            .as_ref()
            .map(|(pinned, _)| pinned.clone())
    }

    /// Stores pinned entries, whose bytes are counted by the next [`Self::update_entry_sizes`].
    pub(crate) fn store_pinned(&self, key: &ScopedId, pinned: Arc<PinnedEntries>) {
        self.update_locked_tail(self.state.lock(), key, |local| {
            if local.cursor == pinned.cursor {
                local.pinned = Some((pinned, 0));
            }
        });
    }

    /// How many of its cached entries a session's next window probably reads: as many as the last,
    /// and a margin for the appends since.
    pub(crate) fn predict_window_entry_count(&self, key: &ScopedId) -> usize {
        let predict_count =
            |local: &LocalTail| local.entries.len().min(local.window_entry_count + 16);
        self.state.lock().tails.get(key).map_or(0, predict_count)
    }

    pub(crate) fn set_window_entry_count(&self, key: &ScopedId, entry_count: usize) {
        if let Some(local) = self.state.lock().tails.get_mut(key) {
            local.window_entry_count = entry_count;
        }
    }

    /// A session's attachment. It counts as a read.
    pub(crate) fn get_attachment(
        &self,
        session: &SessionRef,
        slot: AttachmentSlot,
    ) -> Option<Attachment> {
        let mut state = self.state.lock();
        let local = state.tails.to_back(&session.key)?;
        local.read_at = Instant::now();
        let attachment = local.attachments[slot as usize].as_ref()?;
        (attachment.owner == session.scope.owner).then(|| attachment.value.clone())
    }

    /// Attaches a value to a session that is cached in the epoch of `cursor`, and returns whether
    /// it did. One that does not fit only removes the previous one. The caller's is dropped
    /// to make room for an index.
    pub(crate) fn set_attachment(
        &self,
        session: &SessionRef,
        slot: AttachmentSlot,
        cursor: &Cursor,
        value: &Attachment,
        size_bytes: usize,
    ) -> bool {
        // The replaced values are dropped outside the lock.
        let (mut replaced, mut is_attached) = ([None, None], false);
        let max_bytes = self.capacity_bytes / 4 * 3;
        self.update_locked_tail(self.state.lock(), &session.key, |local| {
            if local.cursor.position().epoch == cursor.position().epoch {
                replaced[0] = local.attachments[slot as usize].take();
                let fits_limit =
                    |local: &LocalTail| size_bytes <= max_bytes - local.count_attachment_bytes();
                if !fits_limit(local) {
                    replaced[1] = local.attachments[AttachmentSlot::Caller as usize].take();
                }
                is_attached = fits_limit(local);
                local.attachments[slot as usize] = is_attached.then(|| StoredAttachment {
                    value: value.clone(),
                    owner: session.scope.owner.clone(),
                    size_bytes,
                });
            }
        });
        is_attached
    }

    /// Removes a session whose history was rewritten or erased. Returns the generation after that.
    pub(crate) fn remove_tail(&self, key: &ScopedId) -> Generation {
        let mut state = self.state.lock();
        let removed = state.tails.remove(key);
        state.size_bytes -= removed.as_ref().map_or(0, |tail| tail.get_size_bytes(key));
        *state.get_generation(key) += 1;
        let generation = Generation(*state.get_generation(key));
        // The entries are freed outside the lock.
        drop(state);
        generation
    }

    /// Removes the sessions that have not been read for the TTL.
    pub(crate) fn remove_expired(&self) {
        let _removed =
            self.state.lock().remove_oldest_while(|_, tail| tail.read_at.elapsed() >= self.ttl);
    }

    /// Applies `update` to a session if it is cached, and then enforces the capacity. One session
    /// takes at most half of it, unless its attachment alone is larger.
    fn update_locked_tail(
        &self,
        mut state: parking_lot::MutexGuard<State>,
        key: &ScopedId,
        update: impl FnOnce(&mut LocalTail),
    ) {
        let Some(local) = state.tails.get_mut(key) else { return };
        let previous_bytes = local.get_size_bytes(key);
        update(local);
        local
            .trim_entries((self.capacity_bytes / 2).saturating_sub(local.count_attachment_bytes()));
        let bytes = local.get_size_bytes(key);
        state.size_bytes = state.size_bytes + bytes - previous_bytes;
        let evicted = state.remove_oldest_while(|state, _| state.size_bytes > self.capacity_bytes);
        // The evicted entries are freed outside the lock.
        drop(state);
        drop(evicted);
    }
}
