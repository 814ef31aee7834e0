//! Connections to Postgres: libpq's URL rules, TLS, a pool, timeouts and cancellation. It holds no
//! statement of an application.

mod batch;
mod cancel;
mod connection;
mod connector;
pub mod environment;
mod error;
mod poller;
mod pool;
mod record;
mod socket;
mod tls;
mod url;
mod write_limiter;

pub use batch::{BatchRequest, Batcher};
pub use connection::{Connection, Params, QueryFailure, Sql};
pub use error::{Error, Result};
pub use poller::SocketPoller;
pub use pool::{
    BULK_TIMEOUT_FACTOR, ConnectionGuard, Pool, PoolStatus, RETRY_TIMEOUT, StatementKind,
};
pub use record::Record;
pub use write_limiter::{TargetPermit, WriteLimiter};
