//! A read-through cache for any data, on the leases of `AGEMEM.FETCH`.
//!
//! Every call asks Redis itself. While Redis answers, no call shares a load that began before it
//! did, which an invalidation may have outdated.

mod ticket;

use std::sync::Arc;

use bytes::Bytes;

pub use ticket::LoadTicket;

use crate::cache::{Fetched, TimeoutBudget};
use crate::metrics::Operation;
use crate::model::{DatabaseId, LoadPolicy, Loaded, Origin, ScopedId};
use crate::state::{InFlightGuard, Role};
use crate::{Client, Error, LoaderError, Result};
use ticket::{Lease, LoadTask};

/// The next action of the caller of [`Client::begin_load`].
pub enum LoadStep {
    /// Return this value. With a ticket, also run the loader in the background and complete it.
    Ready(Loaded, Option<LoadTicket>),
    /// Run the loader, and return the result of completing the ticket.
    Load(LoadTicket),
}

impl Client {
    /// The cached data for `key`, or else what `loader` returns, where `None` is "not found". One
    /// caller in all processes loads while the others wait. Data that is stale or about to expire
    /// is returned at once and refreshed in the background. Without Redis, one caller in each
    /// client loads at a time. Each owner's scope has its own keys.
    pub async fn get_or_load<F, V>(
        &self,
        key: &str,
        policy: LoadPolicy,
        loader: impl FnOnce() -> F + Send + 'static,
    ) -> Result<Loaded>
    where
        F: Future<Output = Result<Option<V>, LoaderError>> + Send + 'static,
        V: Into<Bytes>,
    {
        // Other callers may wait for the load, so it continues if this one is cancelled.
        let spawn_load = |ticket: LoadTicket| {
            tokio::spawn(async move {
                let result = loader().await.map(|value| value.map(Into::into));
                ticket.complete_load(result).await
            })
        };
        match self.begin_load(key, policy).await? {
            LoadStep::Ready(loaded, refresh_ticket) => {
                refresh_ticket.map(spawn_load);
                Ok(loaded)
            }
            LoadStep::Load(ticket) => {
                spawn_load(ticket).await.unwrap_or_else(|panic| Err(Error::Loader(Arc::new(panic))))
            }
        }
    }

    /// The first half of [`Self::get_or_load`], for a caller that runs the loader itself.
    pub async fn begin_load(&self, key: &str, policy: LoadPolicy) -> Result<LoadStep> {
        let _timer = self.shared.metrics.start_timer(Operation::GetOrLoad);
        let key = self.scope.qualify_loaded_key(key)?;
        policy.validate_fields()?;
        let mut budget = self.shared.cache.create_budget();
        let (mut in_flight, mut origin, mut has_waited) =
            (None::<InFlightGuard>, Origin::Fresh, false);
        let (loaded, mut lease) = loop {
            let database_id = self.shared.purger.get_trusted_database_id().await;
            let fetched =
                self.fetch_value(&key, database_id, in_flight.is_some(), &mut budget).await;
            let to_lease = |token: Option<String>| {
                token.zip(database_id).map(|(token, database_id)| Lease { token, database_id })
            };
            match fetched {
                Some(Fetched::Hit { value, is_stale, lease }) => {
                    let (origin, age) = (
                        if is_stale { Origin::Stale } else { origin },
                        value.loaded_at.elapsed().unwrap_or_default(),
                    );
                    break (
                        Some(Loaded { value: value.data, origin, age, policy }),
                        to_lease(lease),
                    );
                }
                Some(Fetched::Miss { lease: Some(token) }) => break (None, to_lease(Some(token))),
                _ => {}
            }
            if in_flight.is_none() {
                match self
                    .shared
                    .in_flight_loads
                    .join_or_lead(&key, fetched.is_none() || has_waited)
                {
                    Role::Leader(guard) => in_flight = Some(guard),
                    Role::Waiter(waiter) => match waiter.wait_for_result().await {
                        Some(result) => {
                            return result
                                .map(|loaded| LoadStep::Ready(Loaded { policy, ..loaded }, None));
                        }
                        None => has_waited = true,
                    },
                }
            }
            origin = Origin::Awaited;
            if in_flight.is_some() && !matches!(fetched, Some(Fetched::Wait)) {
                break (None, None);
            }
        };

        let is_refresh = loaded.is_some();
        // Under the lease, so that an erasure of the owner either finds the key or precedes the load.
        if let Some(Lease { token, .. }) =
            lease.as_ref().filter(|_| !is_refresh && self.scope.owner.is_some())
            && self.shared.store.register_loading_owner(&self.scope).await.is_err()
        {
            let _ = self.shared.cache.release_lease(&key, token, &mut budget).await;
            lease = None;
        }
        if let Some(loaded) = &loaded
            && let Some(in_flight) = in_flight.take()
        {
            in_flight.publish_result(&Ok(loaded.clone()));
        }
        let task = LoadTask {
            shared: self.shared.clone(),
            key,
            policy,
            lease,
            in_flight,
            is_refresh,
            budget,
        };
        Ok(match loaded {
            Some(loaded) => {
                LoadStep::Ready(loaded, task.lease.is_some().then(|| task.issue_ticket()))
            }
            None => LoadStep::Load(task.issue_ticket()),
        })
    }

    /// `None` if Redis does not answer. A value of another database is invalidated, and fetched again once.
    async fn fetch_value(
        &self,
        key: &ScopedId,
        database_id: Option<DatabaseId>,
        should_block: bool,
        budget: &mut TimeoutBudget,
    ) -> Option<Fetched> {
        let (cache, database_id) = (&self.shared.cache, database_id?);
        let fetched = match should_block {
            true => Box::pin(cache.fetch_loaded_blocking(key, database_id, budget)).await,
            false => cache.fetch_loaded(key, database_id, budget).await,
        };
        if !matches!(fetched, Ok(Fetched::Foreign)) {
            return fetched.ok();
        }
        cache.invalidate_loaded(key, false, budget).await.ok()?;
        cache.fetch_loaded(key, database_id, budget).await.ok()
    }

    /// Drops what `get_or_load` has cached for `key`, and revokes the lease of a load. With `soft`, the
    /// data is only marked stale. Returns whether Redis confirmed it. If it did not, Postgres
    /// records the deletion, and it returns once no client trusts Redis without carrying that out.
    pub async fn invalidate(&self, key: &str, soft: bool) -> Result<bool> {
        let (shared, key) = (&self.shared, self.scope.qualify_loaded_key(key)?);
        shared.in_flight_loads.mark_outdated(|other_key| *other_key == key);
        let is_confirmed = shared
            .cache
            .invalidate_loaded(&key, soft, &mut shared.cache.create_budget())
            .await
            .is_ok();
        if !is_confirmed {
            shared.store.record_loaded_purge(&key).await?;
            shared.purger.defer_purges(1);
            self.complete_erasure(&[]).await;
        }
        Ok(is_confirmed)
    }
}
