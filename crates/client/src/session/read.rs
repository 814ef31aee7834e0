//! Reading a tail: from the local cache, then Redis, and only the rest from Postgres.

use super::{Level, Session};
use crate::cache::{CachedTail, ScopeTag, TimeoutBudget};
use crate::local::Generation;
use crate::metrics::Operation;
use crate::model::{DatabaseId, EntryBody, Head, Tail};
use crate::store::{EntrySelection, HeadChange};
use crate::{Cursor, Error, Result};

/// The slowest tier that a read has taken entries from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Local,
    Redis,
    Postgres,
}

/// What a read has found in Redis.
#[derive(Clone)]
enum RedisState {
    NotQueried,
    /// Redis did not answer, or the read does not use it.
    Unavailable,
    Empty,
    Cached {
        cursor: Cursor,
        entry_count: usize,
        is_from_other_database: bool,
    },
}

/// The result of advancing a tail to the session's head.
enum Advance {
    Unchanged,
    /// The tail is now at this head, with these added entries.
    Extended(Head, Vec<EntryBody>),
    /// The tail is now at the head, after a rewrite of its newest entries.
    Edited,
    /// The history does not extend the tail, or has gained more entries than the read's limit.
    ReloadRequired(Head),
}

/// The state of one read.
pub(super) struct TailReader<'a> {
    session: &'a Session,
    budget: TimeoutBudget,
    generation: Generation,
    tier: Tier,
    redis_state: RedisState,
}

impl Session {
    /// Exactly the last `limit` entries, or all if there are fewer.
    pub async fn tail(&self, limit: usize, level: Level) -> Result<Tail> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Tail);
        let (reader, tail) = TailReader::read_tail(self, limit, &level).await?;
        reader.record_tier();
        Ok(tail)
    }
}

impl<'a> TailReader<'a> {
    pub(super) async fn read_tail(
        session: &'a Session,
        limit: usize,
        level: &Level,
    ) -> Result<(Self, Tail)> {
        let shared = session.get_shared();
        let at = if let Level::At(cursor) = level { Some(cursor) } else { None };
        session.check_cursor("level", at)?;
        let (mut local_tail, generation) = shared.local.get_tail(&session.target.key, limit);
        let budget = shared.cache.create_budget();
        let mut reader = Self {
            session,
            budget,
            generation,
            tier: Tier::Local,
            redis_state: RedisState::NotQueried,
        };

        if *level != Level::Strict {
            match Box::pin(reader.read_trusting_redis(local_tail.as_ref(), limit, at)).await {
                Ok(Some(tail)) => return Ok((reader, tail)),
                Ok(None) | Err(Error::HistoryGone) => {}
                Err(error) => return Err(error),
            }
        }
        if let Some(at) = at {
            let tail = Box::pin(reader.read_at_cursor(local_tail, limit, at)).await?;
            return Ok((reader, tail));
        }
        loop {
            match reader.read_current(local_tail.take(), limit).await {
                // The history was rewritten between two statements of this read.
                Err(Error::HistoryGone) => reader.redis_state = RedisState::Unavailable,
                result => return result.map(|tail| (reader, tail)),
            }
        }
    }

    pub(super) fn record_tier(&self) {
        self.session.get_shared().metrics.update_stats(|stats| match self.tier {
            Tier::Local => stats.tails_from_local += 1,
            Tier::Redis => stats.tails_from_cache += 1,
            Tier::Postgres => stats.tails_from_database += 1,
        });
    }

    /// A strict read. With a local tail, it is one round trip to Postgres.
    async fn read_current(&mut self, local_tail: Option<Tail>, limit: usize) -> Result<Tail> {
        let (shared, key) = (self.session.get_shared(), &self.session.target.key);
        let mut head = None;
        if let Some(mut tail) = local_tail {
            match self.advance_to_head(&mut tail, limit).await? {
                Advance::ReloadRequired(current_head) => {
                    (head, self.generation) = (Some(current_head), shared.local.remove_tail(key))
                }
                Advance::Edited => {
                    shared.local.store_tail(key, &tail, limit, self.generation);
                    return Box::pin(self.add_older_entries(tail, limit)).await;
                }
                _ if tail.count_missing(limit) == 0 => return Ok(tail),
                _ => return Box::pin(self.add_older_entries(tail, limit)).await,
            }
        }
        Box::pin(self.read_without_local_tail(head, limit)).await
    }

    /// Advances `tail` to the session's head.
    async fn advance_to_head(&mut self, tail: &mut Tail, limit: usize) -> Result<Advance> {
        let (shared, target) = (self.session.get_shared(), &self.session.target);
        let (head, kept_seq, mut added) =
            match shared.store.read_head_change(target, &tail.cursor).await? {
                HeadChange::Unchanged => return Ok(Advance::Unchanged),
                HeadChange::Changed(head) => return Ok(Advance::ReloadRequired(head)),
                HeadChange::Extended(head, added) => (head, tail.cursor.seq(), added),
                HeadChange::Edited(head, kept_seq, added) => (head, kept_seq, added),
            };
        let missing_count = (head.cursor.seq() - kept_seq) as usize - added.len();
        if missing_count > limit || kept_seq + 1 < tail.get_first_seq() {
            return Ok(Advance::ReloadRequired(head));
        } else if missing_count > 0 {
            added.extend(
                Box::pin(shared.store.read_tail(target, Some(&head.cursor), missing_count, 0))
                    .await?
                    .1,
            );
        }
        if head.cursor.position().epoch != tail.cursor.position().epoch {
            tail.entries.truncate((kept_seq + 1 - tail.get_first_seq()) as usize);
            tail.advance_to(head.cursor, added, limit);
            return Ok(Advance::Edited);
        }
        shared.local.extend_tail(&target.key, tail.cursor.as_str(), &head.cursor, || added.clone());
        tail.advance_to(head.cursor.clone(), added.clone(), limit);
        Ok(Advance::Extended(head, added))
    }

    /// Asks Postgres for the head, unless it is known, and Redis for the entries at the same time.
    async fn read_without_local_tail(&mut self, head: Option<Head>, limit: usize) -> Result<Tail> {
        let (shared, target) = (self.session.get_shared(), &self.session.target);
        let database_id = match self.redis_state {
            RedisState::Unavailable => None,
            _ => shared.purger.get_database_id().await,
        };
        let Some(database_id) = database_id else {
            return self.read_from_postgres(None, limit).await;
        };
        let read_head = async {
            match head {
                Some(head) => Ok(head),
                None => shared.store.read_head(target).await,
            }
        };
        let (head, cached) =
            tokio::join!(read_head, self.read_from_redis(database_id, limit, None, None));
        let (head, Some(CachedTail { mut tail, scope, .. })) = (head?, cached) else {
            return self.read_from_postgres(None, limit).await;
        };

        let expected_scope = ScopeTag::new(database_id, head.owner.as_deref());
        let (cached_position, head_position) = (tail.cursor.position(), head.cursor.position());
        if tail.cursor == head.cursor {
            tail.cursor = head.cursor;
            if scope != Some(expected_scope) {
                shared
                    .cache
                    .advance_tail(
                        &target.key,
                        &tail.cursor,
                        expected_scope,
                        None::<(_, &[EntryBody])>,
                        &mut self.budget,
                    )
                    .await;
            }
        } else if cached_position.epoch == head_position.epoch && self.is_redis_from_this_database()
        {
            // Either one of the two replies is out of date, or Redis has lost a write.
            let previous_cursor = tail.cursor.clone();
            match self.advance_to_head(&mut tail, limit).await? {
                Advance::Extended(head, added) => {
                    let (scope, appended) = (
                        ScopeTag::new(database_id, head.owner.as_deref()),
                        (previous_cursor.as_str(), &added[..]),
                    );
                    shared
                        .cache
                        .advance_tail(
                            &target.key,
                            &head.cursor,
                            scope,
                            Some(appended),
                            &mut self.budget,
                        )
                        .await;
                }
                Advance::Unchanged | Advance::Edited => {}
                Advance::ReloadRequired(_) => return self.read_from_postgres(None, limit).await,
            }
        } else {
            return self.read_from_postgres(None, limit).await;
        }
        self.complete_cached_tail(tail, limit).await
    }

    /// A read at `Level::Cached` or `Level::At`. `None` unless Redis is synchronized and its scope tag
    /// permits this owner.
    async fn read_trusting_redis(
        &mut self,
        local_tail: Option<&Tail>,
        limit: usize,
        at: Option<&Cursor>,
    ) -> Result<Option<Tail>> {
        let shared = self.session.get_shared();
        let Some(database_id) = shared.purger.get_trusted_database_id().await else {
            return Ok(None);
        };
        let base = local_tail.filter(|tail| tail.count_missing(limit) == 0);
        let cached =
            self.read_from_redis(database_id, limit, at, base.map(|tail| &tail.cursor)).await;
        let Some(CachedTail { mut tail, is_delta, .. }) = cached.filter(|cached| {
            // Reads are monotonic, so a Redis cursor that is older than the local one is rejected.
            let is_outdated = at.is_none()
                && local_tail
                    .is_some_and(|local| local.cursor.position() > cached.tail.cursor.position());
            !is_outdated && cached.is_permitted
        }) else {
            return Ok(None);
        };
        let Some(mut extended) = base.filter(|_| is_delta).cloned() else {
            return self.complete_cached_tail(tail, limit).await.map(Some);
        };
        if !tail.entries.is_empty() {
            self.fill_holes(&mut tail).await?;
            shared.local.extend_tail(
                &self.session.target.key,
                extended.cursor.as_str(),
                &tail.cursor,
                || tail.entries.clone(),
            );
            extended.advance_to(tail.cursor, tail.entries, limit);
        }
        Ok(Some(extended))
    }

    /// A read at `Level::At` that Postgres validates.
    async fn read_at_cursor(
        &mut self,
        local_tail: Option<Tail>,
        limit: usize,
        at: &Cursor,
    ) -> Result<Tail> {
        if let Some(mut tail) = local_tail.filter(|tail| tail.cursor.position() <= at.position()) {
            match self.advance_to_head(&mut tail, limit).await {
                Ok(Advance::ReloadRequired(_)) => {
                    self.generation =
                        self.session.get_shared().local.remove_tail(&self.session.target.key)
                }
                Ok(_) if tail.cursor == *at => return self.add_older_entries(tail, limit).await,
                Ok(_) | Err(Error::HistoryGone) => {}
                Err(error) => return Err(error),
            }
        }
        self.read_from_postgres(Some(Tail { cursor: at.clone(), entries: Vec::new() }), limit).await
    }

    /// Extends a validated tail backwards to `limit` entries.
    pub(super) async fn add_older_entries(&mut self, mut tail: Tail, limit: usize) -> Result<Tail> {
        let (shared, key) = (self.session.get_shared(), &self.session.target.key);
        let prepend_older = |tail: &mut Tail, mut longer: Tail| {
            if longer.cursor == tail.cursor && longer.entries.len() > tail.entries.len() {
                longer.entries.truncate(longer.entries.len() - tail.entries.len());
                tail.entries.splice(..0, longer.entries);
            }
        };
        if tail.count_missing(limit) > 0
            && let (Some(local_tail), _) = shared.local.get_tail(key, limit)
        {
            prepend_older(&mut tail, local_tail);
        }
        if tail.count_missing(limit) == 0 {
            return Ok(tail);
        }
        if !matches!(self.redis_state, RedisState::Unavailable)
            && let Some(database_id) = shared.purger.get_database_id().await
            && let Some(cached) = self.read_from_redis(database_id, limit, None, None).await
        {
            prepend_older(&mut tail, cached.tail);
        }
        self.complete_cached_tail(tail, limit).await
    }

    /// Completes a tail that Redis has contributed to, and stores it locally.
    async fn complete_cached_tail(&mut self, mut tail: Tail, limit: usize) -> Result<Tail> {
        self.fill_holes(&mut tail).await?;
        if tail.count_missing(limit) > 0 {
            return self.read_from_postgres(Some(tail), limit).await;
        }
        self.session.get_shared().local.store_tail(
            &self.session.target.key,
            &tail,
            limit,
            self.generation,
        );
        Ok(tail)
    }

    async fn read_from_redis(
        &mut self,
        database_id: DatabaseId,
        limit: usize,
        at: Option<&Cursor>,
        since: Option<&Cursor>,
    ) -> Option<CachedTail> {
        let reply = self
            .session
            .get_shared()
            .cache
            .read_tail(&self.session.target, database_id, limit, at, since, &mut self.budget)
            .await;
        self.redis_state = match &reply {
            Err(_) => RedisState::Unavailable,
            Ok(None) => RedisState::Empty,
            Ok(Some(CachedTail { tail, scope, .. })) => {
                let is_from_other_database = scope.is_some_and(|scope| !scope.is_from(database_id));
                RedisState::Cached {
                    cursor: tail.cursor.clone(),
                    entry_count: tail.entries.len(),
                    is_from_other_database,
                }
            }
        };
        reply.ok().flatten()
    }

    fn is_redis_from_this_database(&self) -> bool {
        matches!(self.redis_state, RedisState::Cached { is_from_other_database: false, .. })
    }

    /// Reads from Postgres the entries that Redis does not cache, and records that Redis was used.
    async fn fill_holes(&mut self, tail: &mut Tail) -> Result<()> {
        self.tier = self.tier.max(Tier::Redis);
        let holes = (tail.get_first_seq() as i64..)
            .zip(&mut tail.entries)
            .filter(|(_, entry)| entry.is_empty());
        let (seqs, holes): (Vec<_>, Vec<_>) = holes.unzip();
        if !holes.is_empty() {
            let shared = self.session.get_shared();
            let entries = shared
                .store
                .read_entries(&self.session.target, &tail.cursor, &seqs, EntrySelection::Bodies)
                .await?;
            holes.into_iter().zip(entries).for_each(|(hole, entry)| *hole = entry.body);
            shared.metrics.update_stats(|stats| stats.holes_filled += seqs.len() as u64);
        }
        Ok(())
    }

    /// Reads the entries that precede `known_suffix`, or else the current tail, and fills both caches.
    async fn read_from_postgres(
        &mut self,
        known_suffix: Option<Tail>,
        limit: usize,
    ) -> Result<Tail> {
        let (shared, target) = (self.session.get_shared(), &self.session.target);
        let (at, newest_entries) = known_suffix.map(|tail| (tail.cursor, tail.entries)).unzip();
        let newest_entries = newest_entries.unwrap_or_default();
        let known_count = newest_entries.len();
        let (head, mut entries) =
            shared.store.read_tail(target, at.as_ref(), limit - known_count, known_count).await?;
        entries.extend(newest_entries);
        self.tier = Tier::Postgres;
        if let Some(at) = at.filter(|at| *at != head.cursor) {
            return Ok(Tail { cursor: at, entries });
        }
        let tail = Tail { cursor: head.cursor, entries };
        shared.local.store_tail(&target.key, &tail, limit, self.generation);
        if !matches!(self.redis_state, RedisState::Unavailable)
            && let Some(database_id) = shared.purger.get_database_id().await
        {
            self.fill_redis(&tail, limit, ScopeTag::new(database_id, head.owner.as_deref())).await;
            if let Some(owner) = head.owner.filter(|_| known_count == 0) {
                self.session.shared.prefetch_memories(&target.key.tenant, &owner, database_id);
            }
        }
        Ok(tail)
    }

    /// `tail` is the head of the history, and was read after Redis was.
    async fn fill_redis(&mut self, tail: &Tail, limit: usize, scope: ScopeTag) {
        let (cache, key) = (&self.session.get_shared().cache, &self.session.target.key);
        let mut cached_count = None;
        if let RedisState::Cached { cursor, entry_count, is_from_other_database } =
            &self.redis_state
        {
            // Postgres commits first, so a Redis cursor ahead of it predates a restore. It would reject
            // every fill until it expired.
            if *is_from_other_database || cursor.position() > tail.cursor.position() {
                let _ = cache.delete_session(key, &mut self.budget).await;
            } else if *cursor == tail.cursor {
                cached_count = Some(*entry_count);
            }
        }
        // A session that does not exist is not cached, so nothing of an erased one remains.
        if tail.cursor.position().epoch > 0 {
            cache.fill_tail(key, tail, scope, limit, cached_count, &mut self.budget).await;
        }
    }
}
