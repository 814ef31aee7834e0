//! The right and the duty to run a loader.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::cache::{CacheError, LoadedValue, TimeoutBudget};
use crate::model::{DatabaseId, LoadPolicy, Loaded, Origin, ScopedId};
use crate::state::{InFlightGuard, Shared};
use crate::{Error, LoaderError, Result};

const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

type LoaderResult = Result<Option<Bytes>, LoaderError>;
type Completion = (LoaderResult, oneshot::Sender<Result<Loaded>>);

/// One run of a loader. A background task renews its lease until it is completed, dropped, or has
/// exceeded `load_timeout`.
pub struct LoadTicket {
    completion_sender: oneshot::Sender<Completion>,
    policy: LoadPolicy,
}

pub(super) struct Lease {
    pub(super) token: String,
    pub(super) database_id: DatabaseId,
}

/// What the task of a ticket holds.
pub(super) struct LoadTask {
    pub(super) shared: Arc<Shared>,
    pub(super) key: ScopedId,
    pub(super) policy: LoadPolicy,
    pub(super) lease: Option<Lease>,
    pub(super) in_flight: Option<InFlightGuard>,
    /// Whether callers are served a cached value during the load.
    pub(super) is_refresh: bool,
    pub(super) budget: TimeoutBudget,
}

fn to_loaded(result: LoaderResult, policy: LoadPolicy) -> Result<Loaded> {
    let value = result.map_err(|cause| Error::Loader(cause.into()))?;
    Ok(Loaded { value, origin: Origin::Loader, age: Duration::ZERO, policy })
}

impl LoadTicket {
    /// Caches the loader's result, where `None` is "not found", and passes it to the callers that
    /// wait for it. That continues if the future is dropped.
    pub fn complete_load(
        self,
        result: LoaderResult,
    ) -> impl Future<Output = Result<Loaded>> + Send + 'static {
        let (sender, receiver) = oneshot::channel();
        // After `load_timeout`, only this caller gets the result.
        let late_result = self
            .completion_sender
            .send((result, sender))
            .err()
            .map(|(result, _)| to_loaded(result, self.policy));
        async move {
            match late_result {
                Some(result) => result,
                None => receiver
                    .await
                    .unwrap_or_else(|_| Err(Error::Internal("the load task has ended".into()))),
            }
        }
    }
}

impl LoadTask {
    pub(super) fn issue_ticket(self) -> LoadTicket {
        self.in_flight.iter().for_each(InFlightGuard::start_loading);
        let ((completion_sender, receiver), policy) = (oneshot::channel(), self.policy);
        tokio::spawn(self.run_task(receiver));
        LoadTicket { completion_sender, policy }
    }

    async fn run_task(mut self, mut receiver: oneshot::Receiver<Completion>) {
        let completion = tokio::select! {
            completion = &mut receiver => completion.ok(),
            () = self.renew_lease() => {
                receiver.close();
                receiver.try_recv().ok()
            }
        };
        let Some((result, sender)) = completion else { return self.release_lease().await };
        let result = self.store_result(to_loaded(result, self.policy)).await;
        if let Err(error) = result.as_ref().map(drop)
            && self.is_refresh
        {
            tracing::warn!("serving cached data: {:?}", error.to_string());
        }
        if let Some(in_flight) = self.in_flight.take() {
            in_flight.publish_result(&result);
        }
        let _ = sender.send(result);
    }

    /// Returns after `load_timeout`.
    async fn renew_lease(&self) {
        let started_at = Instant::now();
        while let Some(remaining) = self.policy.load_timeout.checked_sub(started_at.elapsed()) {
            sleep(remaining.min(LEASE_RENEWAL_INTERVAL)).await;
            if let Some(lease) = self.lease.as_ref().filter(|_| remaining > LEASE_RENEWAL_INTERVAL)
            {
                let _ = self.shared.cache.renew_lease(&self.key, &lease.token).await;
            }
        }
    }

    async fn release_lease(&mut self) {
        if let Some(lease) = &self.lease {
            let _ =
                self.shared.cache.release_lease(&self.key, &lease.token, &mut self.budget).await;
        }
    }

    async fn store_result(&mut self, result: Result<Loaded>) -> Result<Loaded> {
        let Some(Lease { token, database_id }) = &self.lease else { return result };
        let LoadPolicy { ttl, stale, absent_ttl, jitter, .. } = self.policy;
        let is_stored = match &result {
            Ok(loaded) => {
                let value =
                    LoadedValue { data: loaded.value.clone(), loaded_at: SystemTime::now() };
                let (times, jitter) = if value.data.is_some() {
                    ((ttl, stale), jitter)
                } else {
                    ((absent_ttl, Duration::ZERO), 0.0)
                };
                self.shared
                    .cache
                    .fill_loaded(
                        &self.key,
                        token,
                        (&value, *database_id),
                        times,
                        jitter,
                        &mut self.budget,
                    )
                    .await
            }
            Err(_) => Ok(false),
        };
        // A failed refresh keeps its lease until that expires, which spaces the attempts.
        if is_stored != Ok(true) && !self.is_refresh {
            self.release_lease().await;
        }
        match is_stored {
            Err(CacheError::InvalidArgument(cause)) => Err(Error::Invalid(format!(
                "ttl={ttl:?}, stale={stale:?} or absent_ttl={absent_ttl:?} exceeds agemem.max-ttl ({cause})"
            ))),
            _ => result,
        }
    }
}
