//! Concurrent requests share one statement. A request joins the next statement to be sent, never one
//! in flight, so its response reflects every write that was acknowledged before it was made.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::pool::Pool;

/// With two, a request does not wait for one slow statement, and concurrent ones still accumulate.
const MAX_STATEMENTS_IN_FLIGHT: usize = 2;

/// A request that can share a statement with others of its type.
pub trait BatchRequest: Sized + Send + Sync + 'static {
    /// The result for one request.
    type Response: Send;
    /// A batch ends with the request that reaches this sum of [`Self::get_size`].
    const MAX_BATCH_SIZE: usize;

    /// Its share of a batch.
    fn get_size(&self) -> usize {
        1
    }

    /// Returns one response for each request, in order.
    fn run_batch(
        pool: &Pool,
        requests: &[Self],
    ) -> impl Future<Output = Result<Vec<Self::Response>>> + Send;
}

struct QueuedRequest<R: BatchRequest> {
    request: R,
    queued_at: Instant,
    sender: oneshot::Sender<Result<R::Response>>,
}

struct BatchQueue<R: BatchRequest> {
    in_flight_count: usize,
    requests: VecDeque<QueuedRequest<R>>,
}

/// Runs concurrent requests of one type in shared statements.
pub struct Batcher<R: BatchRequest> {
    pool: Arc<Pool>,
    queue: Arc<Mutex<BatchQueue<R>>>,
}

/// One of the statements in flight. On drop it passes to the queued requests.
struct InFlightGuard<'a, R: BatchRequest>(&'a Batcher<R>);

impl<R: BatchRequest> Drop for InFlightGuard<'_, R> {
    fn drop(&mut self) {
        let Batcher { pool, queue } = self.0;
        if let Some(batch) = take_batch(queue) {
            pool.runtime.spawn(drain_queue(pool.clone(), queue.clone(), batch));
        }
    }
}

impl<R: BatchRequest> Batcher<R> {
    /// A batcher with an empty queue.
    pub fn new(pool: Arc<Pool>) -> Self {
        Self {
            pool,
            queue: Arc::new(Mutex::new(BatchQueue {
                in_flight_count: 0,
                requests: VecDeque::new(),
            })),
        }
    }

    /// Whether no statement is in flight.
    pub fn is_idle(&self) -> bool {
        self.queue.lock().in_flight_count == 0
    }

    /// Runs `request` at once, or with the next batch.
    pub async fn submit_request(&self, request: R) -> Result<R::Response> {
        let _permit = self.pool.admit_call()?;
        let admission = {
            let mut queue = self.queue.lock();
            if queue.in_flight_count < MAX_STATEMENTS_IN_FLIGHT {
                queue.in_flight_count += 1;
                Ok(request)
            } else {
                let (sender, receiver) = oneshot::channel();
                queue.requests.push_back(QueuedRequest {
                    request,
                    queued_at: Instant::now(),
                    sender,
                });
                Err(receiver)
            }
        };
        match admission {
            Ok(request) => {
                let _guard = InFlightGuard(self);
                let responses = R::run_batch(&self.pool, &[request]).await;
                fail_queue_on_outage(&self.queue, &self.pool, responses.as_ref().err());
                Ok(responses?.swap_remove(0))
            }
            Err(receiver) => receiver.await.unwrap_or_else(|_| {
                Err(Error::OutcomeUnknown("the client's runtime has shut down".into()))
            }),
        }
    }
}

/// The next requests whose callers still wait. If there are none, it ends a statement in flight.
fn take_batch<R: BatchRequest>(queue: &Mutex<BatchQueue<R>>) -> Option<Vec<QueuedRequest<R>>> {
    let mut queue = queue.lock();
    let (mut batch, mut batch_size) = (Vec::new(), 0);
    while batch_size < R::MAX_BATCH_SIZE
        && let Some(queued) = queue.requests.pop_front()
    {
        if !queued.sender.is_closed() {
            batch_size += queued.request.get_size();
            batch.push(queued);
        }
    }
    queue.in_flight_count -= usize::from(batch.is_empty());
    (!batch.is_empty()).then_some(batch)
}

async fn drain_queue<R: BatchRequest>(
    pool: Arc<Pool>,
    queue: Arc<Mutex<BatchQueue<R>>>,
    first_batch: Vec<QueuedRequest<R>>,
) {
    let mut next_batch = Some(first_batch);
    while let Some(batch) = next_batch {
        let (requests, senders): (Vec<_>, Vec<_>) =
            batch.into_iter().map(|queued| (queued.request, queued.sender)).unzip();
        let responses = R::run_batch(&pool, &requests).await;
        fail_queue_on_outage(&queue, &pool, responses.as_ref().err());
        match responses {
            Ok(responses) => senders
                .into_iter()
                .zip(responses)
                .for_each(|(sender, response)| _ = sender.send(Ok(response))),
            Err(error) => {
                senders.into_iter().for_each(|sender| _ = sender.send(Err(error.clone())))
            }
        }
        next_batch = take_batch(&queue);
    }
}

/// Requests that have waited behind a statement that timed out do not start a timeout of their own.
fn fail_queue_on_outage<R: BatchRequest>(
    queue: &Mutex<BatchQueue<R>>,
    pool: &Pool,
    error: Option<&Error>,
) {
    if let Some(Error::Unavailable(cause) | Error::OutcomeUnknown(cause)) = error {
        let mut queue = queue.lock();
        let has_waited = |queued: &mut QueuedRequest<R>| {
            queued.queued_at.elapsed() >= pool.get_outage_queue_time()
        };
        while let Some(queued) = queue.requests.pop_front_if(has_waited) {
            let _ = queued.sender.send(Err(Error::Unavailable(cause.clone())));
        }
    }
}
