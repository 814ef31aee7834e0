//! Following a session. Entries always come from Postgres, after the last delivered cursor, so each
//! is delivered once and in order.

use std::collections::VecDeque;

use tokio::sync::watch;
use tokio::time::Instant;

use super::Session;
use crate::model::StoredEntry;
use crate::state::{Wake, WakeReason};
use crate::store::HeadChange;
use crate::{Cursor, Error, Result};

/// The entries of a session as they are appended. See [`Session::follow`].
pub struct Follower {
    session: Session,
    /// The cursor after the last entry that has been read from Postgres.
    cursor: Cursor,
    buffered_entries: VecDeque<StoredEntry>,
    wake_receiver: watch::Receiver<Wake>,
    /// What to do before waiting again.
    pending_check: Option<Wake>,
}

impl Session {
    /// Follows the entries after the cursor `after`, or else those appended from now on.
    pub async fn follow(&self, after: Option<&Cursor>) -> Result<Follower> {
        self.check_cursor("after", after)?;
        let shared = self.get_shared();
        let wake_receiver = shared.followers.subscribe_to(&self.target.key, &shared.store);
        let cursor = match after {
            Some(cursor) => cursor.clone(),
            None => self.cursor().await?,
        };
        let pending_check = after.map(|_| (WakeReason::Poll, Instant::now()));
        Ok(Follower {
            session: self.clone(),
            cursor,
            buffered_entries: VecDeque::new(),
            wake_receiver,
            pending_check,
        })
    }
}

impl Follower {
    /// Waits for the next entry. It fails with [`Error::HistoryGone`] if the history is rewritten or
    /// erased, and waits through an outage of Postgres. Dropping the future loses no entry.
    pub async fn receive_entry(&mut self) -> Result<StoredEntry> {
        loop {
            if let Some(entry) = self.buffered_entries.pop_front() {
                return Ok(entry);
            }
            let Some(wake) = self.pending_check else {
                self.wake_receiver
                    .changed()
                    .await
                    .map_err(|_| Error::Internal("the follow task has ended".into()))?;
                self.pending_check = Some(*self.wake_receiver.borrow_and_update());
                continue;
            };
            self.pending_check = match self.read_new_entries(wake).await {
                Ok(has_more) => has_more.then(|| (WakeReason::Notification, Instant::now())),
                Err(Error::Unavailable(_) | Error::Overloaded) => None,
                Err(error) => return Err(error),
            };
        }
    }

    /// Returns whether the session has more entries than were read.
    async fn read_new_entries(&mut self, (reason, woken_at): Wake) -> Result<bool> {
        let (store, target) = (&self.session.get_shared().store, &self.session.target);
        // The polls of all followers share a statement.
        if reason == WakeReason::Poll
            && matches!(store.read_head_change(target, &self.cursor).await?, HeadChange::Unchanged)
        {
            return Ok(false);
        }
        let followers = &self.session.get_shared().followers;
        let page = followers.share_page_read(store, target, &self.cursor, woken_at).await?;
        self.cursor = page.entries.last().map_or(&page.cursor, |entry| &entry.cursor).clone();
        self.buffered_entries = page.entries.into();
        Ok(self.cursor != page.cursor)
    }
}
