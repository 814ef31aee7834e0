//! A connection to one Redis process. It opens its own TLS stream, because redis-rs on OpenSSL
//! accepts no certificates for a cluster or for sentinels.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster_async::Connect;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, Pipeline,
    RedisFuture, RedisResult, Value,
};
use tokio_util::task::AbortOnDropHandle;

use super::tls::TlsConnector;

/// [`Connect`] takes no state, so the nodes of a cluster find their connector here. Its key reaches
/// them as the library name of their `ConnectionInfo`, which is never sent.
static CLUSTER_CONNECTORS: Mutex<BTreeMap<String, Weak<NodeConnector>>> =
    Mutex::new(BTreeMap::new());

pub(super) struct NodeConnector {
    pub(super) tls: Option<TlsConnector>,
    pub(super) timeout: Duration,
}

#[derive(Clone)]
pub(super) struct NodeConnection {
    connection: MultiplexedConnection,
    _tls_driver: Option<Arc<AbortOnDropHandle<()>>>,
}

impl NodeConnector {
    pub(super) async fn open_node(&self, server: ConnectionInfo) -> RedisResult<NodeConnection> {
        // Callers set their own timeouts.
        let config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let (Some(tls), ConnectionAddr::Tcp(host, port)) = (&self.tls, server.addr()) else {
            let connection = MultiplexedConnection::connect_with_config(server, config).await?;
            return Ok(NodeConnection { connection, _tls_driver: None });
        };
        let stream = tls.open_stream(host, *port).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(server.redis_settings(), stream, config).await?;
        let driver = AbortOnDropHandle::new(tokio::spawn(driver));
        Ok(NodeConnection { connection, _tls_driver: Some(Arc::new(driver)) })
    }

    /// Makes a cluster client that starts from `server` open its nodes with this connector, for as
    /// long as that lives.
    pub(super) fn register_for_cluster(self: &Arc<Self>, server: ConnectionInfo) -> ConnectionInfo {
        let (key, mut connectors) = (uuid::Uuid::now_v7().to_string(), CLUSTER_CONNECTORS.lock());
        connectors.retain(|_, connector| connector.strong_count() > 0);
        let settings = server.redis_settings().clone().set_lib_name(&key, "");
        connectors.insert(key, Arc::downgrade(self));
        server.set_redis_settings(settings.set_skip_set_lib_name())
    }
}

impl Connect for NodeConnection {
    fn connect_with_config<'a, T>(server: T, _: AsyncConnectionConfig) -> RedisFuture<'a, Self>
    where
        T: IntoConnectionInfo + Send + 'a,
    {
        Box::pin(async move {
            let server = server.into_connection_info()?;
            let connector = (server.redis_settings().lib_name())
                .and_then(|key| CLUSTER_CONNECTORS.lock().get(key)?.upgrade())
                .ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
            let node = tokio::time::timeout(connector.timeout, connector.open_node(server)).await;
            node.map_err(io::Error::from)?
        })
    }
}

impl ConnectionLike for NodeConnection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        self.connection.req_packed_command(command)
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.connection.req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.connection.get_db()
    }
}
