//! Notifications of writes to followed sessions, on one connection outside the pool.

use std::time::Duration;

use super::Store;
use super::memories::split_columns;
use crate::Result;
use crate::model::{ScopedId, generate_id};
use agemem_postgres::Connection;

/// How long the test notification may take to arrive.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Listener(Connection);

impl Listener {
    /// The bucket of the next session that was written to, or `None` once the connection has failed.
    pub(crate) async fn receive_bucket(&mut self) -> Option<i32> {
        loop {
            if let Ok(bucket) = self.0.receive_notification().await?.parse() {
                return Some(bucket);
            }
        }
    }
}

impl Store {
    /// `None` if notifications do not arrive, as behind a pooler in transaction mode.
    pub(crate) async fn open_listener(&self) -> Result<Option<Listener>> {
        let mut connection = self.pool.open_connection().await?;
        connection.run_script("listen agemem", self.pool.statement_timeout).await?;
        let test_payload = format!("test {}", generate_id());
        self.run_unscoped("select pg_notify('agemem', $1)", params![test_payload => TEXT]).await?;
        let receive_test = async {
            while connection.receive_notification().await? != test_payload {}
            Some(())
        };
        if matches!(tokio::time::timeout(DELIVERY_TIMEOUT, receive_test).await, Ok(Some(()))) {
            return Ok(Some(Listener(connection)));
        }
        connection.run_script("unlisten agemem", self.pool.statement_timeout).await?;
        Ok(None)
    }

    /// Makes writes to these sessions send notifications for two minutes, and returns their buckets.
    pub(crate) async fn register_followed_sessions(&self, keys: &[ScopedId]) -> Result<Vec<i32>> {
        let (tenants, ids) = split_columns(keys);
        let params = params![tenants => TEXT_ARRAY, ids => TEXT_ARRAY];
        Ok(self.run_unscoped("select agemem.follow_sessions($1, $2)", params).await?[0].get(0))
    }
}
