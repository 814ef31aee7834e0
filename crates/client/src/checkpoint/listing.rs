//! Listing the checkpoints of one thread or of many, newest first.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agemem_core::checkpoint::{Checkpoint, CheckpointRange};

use super::log::CheckpointLog;
use crate::{Client, Result, SessionFilter, SessionOrder};

const MAX_PAGE_SIZE: usize = 32;
/// How far a worker's clock may be ahead of the database's without disturbing the order.
const CLOCK_MARGIN: Duration = Duration::from_secs(5);

/// The threads of a listing.
#[derive(Debug, Clone)]
pub enum Threads {
    /// That of the session with this id.
    One(String),
    /// Those of the sessions whose id starts with this.
    WithPrefix(String),
}

struct OpenThread {
    log: CheckpointLog,
    range: CheckpointRange,
    /// Its next checkpoints, with their sort keys.
    page: VecDeque<(String, Checkpoint)>,
}

/// See [`Client::list_checkpoints`].
pub struct CheckpointListing {
    client: Client,
    range: CheckpointRange,
    remaining_count: usize,
    /// The query for further threads, until one has returned all.
    filter: Option<SessionFilter>,
    seen_ids: HashSet<String>,
    /// With the time of their last append, newest first.
    unopened: VecDeque<(String, SystemTime)>,
    /// By the sort key of their next checkpoint, and their session id.
    open: BTreeMap<(String, String), OpenThread>,
    /// One that needs its next page.
    drained: Option<OpenThread>,
}

/// The time in a version 6 UUID, which LangGraph's checkpoint ids are.
fn parse_creation_time(sort_key: &str) -> Option<SystemTime> {
    let id =
        uuid::Uuid::try_parse(sort_key.get(..36)?).ok().filter(|id| id.get_version_num() == 6)?;
    let (seconds, nanoseconds) = id.get_timestamp()?.to_unix();
    UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds))
}

impl Client {
    /// Up to `limit` checkpoints, newest first. It reads only the threads and segments that can
    /// hold them, as the caller asks for them.
    pub fn list_checkpoints(
        &self,
        threads: Threads,
        range: CheckpointRange,
        limit: usize,
    ) -> CheckpointListing {
        let (unopened, filter) = match threads {
            Threads::One(id) => ([(id, UNIX_EPOCH)].into(), None),
            Threads::WithPrefix(prefix) => {
                let filter = SessionFilter {
                    prefix: Some(prefix),
                    order: SessionOrder::Recent,
                    ..SessionFilter::default()
                };
                (VecDeque::new(), Some(filter))
            }
        };
        let (seen_ids, open, drained) = Default::default();
        CheckpointListing {
            client: self.clone(),
            range,
            remaining_count: limit,
            filter,
            seen_ids,
            unopened,
            open,
            drained,
        }
    }
}

impl CheckpointListing {
    /// The next checkpoints, each with its session's id. It is empty after the last.
    pub async fn read_page(&mut self) -> Result<Vec<(String, Checkpoint)>> {
        let mut page = Vec::new();
        while page.len() < MAX_PAGE_SIZE && self.remaining_count > 0 {
            self.open_threads().await?;
            let Some(((_, session_id), mut thread)) = self.open.pop_last() else { break };
            let (sort_key, checkpoint) =
                thread.page.pop_front().expect("an open thread has a checkpoint");
            thread.range.after = Some((sort_key, checkpoint.namespace.clone()));
            page.push((session_id, checkpoint));
            self.remaining_count -= 1;
            self.drained = self.insert_thread(thread);
        }
        Ok(page)
    }

    /// Returns the thread if its page is empty.
    fn insert_thread(&mut self, thread: OpenThread) -> Option<OpenThread> {
        let Some((sort_key, _)) = thread.page.front() else { return Some(thread) };
        self.open.insert((sort_key.clone(), thread.log.session.get_id().into()), thread);
        None
    }

    /// Opens threads until no other can have a newer checkpoint than the open ones.
    async fn open_threads(&mut self) -> Result<()> {
        loop {
            if let Some(OpenThread { log, range, page }) = &mut self.drained {
                let limit = self.remaining_count.min(
                    if range.after.is_none() && !self.seen_ids.is_empty() {
                        1
                    } else {
                        MAX_PAGE_SIZE
                    },
                );
                *page = log
                    .query_index(|loaded| loaded.index.list_checkpoints(range, limit))
                    .await?
                    .into();
                self.drained.take().and_then(|thread| self.insert_thread(thread));
            }
            while self.unopened.is_empty()
                && let Some(filter) = &mut self.filter
            {
                // Each query starts at the newest, since an append moves a thread across pages.
                let sessions = self.client.sessions(filter).await?;
                let is_last = sessions.len() < filter.limit;
                filter.limit *= 16;
                self.filter.take_if(|_| is_last);
                let new_sessions =
                    sessions.into_iter().filter(|info| self.seen_ids.insert(info.id.clone()));
                self.unopened.extend(new_sessions.map(|info| (info.id, info.appended_at)));
            }
            let newest_time = self
                .open
                .last_key_value()
                .and_then(|((sort_key, _), _)| parse_creation_time(sort_key));
            let may_be_newer = |(_, appended_at): &mut (_, SystemTime)| {
                Some(*appended_at + CLOCK_MARGIN) >= newest_time
            };
            let Some((id, _)) = self.unopened.pop_front_if(may_be_newer) else { return Ok(()) };
            let log = self.client.session(&id)?.open_checkpoint_log();
            self.drained =
                Some(OpenThread { log, range: self.range.clone(), page: VecDeque::new() });
        }
    }
}
