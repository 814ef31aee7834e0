//! A connection to one server, a cluster, or the primary that the sentinels name.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{select_ok, try_join_all};
use redis::aio::ConnectionLike;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo, SingleNodeRoutingInfo};
use redis::{Arg, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisResult, Value, cmd};

use super::CacheError;
use super::node::{NodeConnection, NodeConnector};
use super::url::{RedisUrl, Sentinels, get_tcp_settings};

const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The write buffer of a connection grows to its largest pipeline, and never shrinks.
const MAX_PIPELINE_BYTES: usize = 2 << 20;
/// The first release with all the commands that this client sends.
const MIN_MODULE_VERSION: u64 = 200;

#[derive(Clone)]
pub(super) enum Connection {
    Single(NodeConnection),
    Cluster { connection: ClusterConnection<NodeConnection>, _connector: Arc<NodeConnector> },
}

/// A primary of a cluster, or `None` for a single server.
pub(super) type NodeRoute = Option<RoutingInfo>;

impl Connection {
    /// Connects to a server that has the module, and returns the module's version too.
    pub(super) async fn open_connection(
        url: &RedisUrl,
        redis_timeout: Duration,
    ) -> Result<(Self, u64), CacheError> {
        let limit = redis_timeout.max(MIN_CONNECT_TIMEOUT);
        let connected = tokio::time::timeout(limit, Self::perform_handshake(url, limit)).await;
        connected.map_err(|_| CacheError::Unreachable(format!("no response within {limit:?}")))?
    }

    async fn perform_handshake(url: &RedisUrl, limit: Duration) -> Result<(Self, u64), CacheError> {
        let connector = Arc::new(NodeConnector { tls: url.tls.clone(), timeout: limit });
        let (connection, hello) = match &url.sentinels {
            Some(sentinels) => open_primary(&connector, &url.server, sentinels).await?,
            None => open_server(&connector, url.server.clone()).await?,
        };
        let modules: Vec<Fields> = get_field(&hello, "modules").unwrap_or_default();
        let module = modules
            .iter()
            .find(|module| get_field::<String>(module, "name").as_deref() == Some("agemem"));
        let version =
            module.and_then(|module| get_field(module, "ver")).ok_or(CacheError::ModuleMissing)?;
        if version < MIN_MODULE_VERSION {
            return Err(CacheError::ModuleOutdated(crate::format_version(version)));
        }
        if get_field::<String>(&hello, "mode").as_deref() != Some("cluster") {
            return Ok((Self::Single(connection), version));
        }
        let cluster =
            ClusterClientBuilder::new([connector.register_for_cluster(url.server.clone())])
                .retries(4)
                .min_retry_wait(10)
                .max_retry_wait(50)
                .connection_timeout(limit)
                .tcp_settings(get_tcp_settings());
        let connection = cluster.build()?.get_async_generic_connection().await?;
        Ok((Self::Cluster { connection, _connector: connector }, version))
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster { .. })
    }

    pub(super) async fn send_command(&mut self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Single(connection) => connection.req_packed_command(command).await?,
            Self::Cluster { connection, .. } => connection.req_packed_command(command).await?,
        }
        .extract_error()
    }

    /// One reply for each command, in one round trip for each [`MAX_PIPELINE_BYTES`]. An error reply
    /// is a value.
    pub(super) async fn send_pipeline(&mut self, commands: Vec<Cmd>) -> RedisResult<Vec<Value>> {
        match self {
            Self::Single(connection) => {
                let mut replies = Vec::with_capacity(commands.len());
                let mut commands = commands.into_iter().peekable();
                while commands.peek().is_some() {
                    let (mut pipeline, mut byte_count) = (redis::Pipeline::new(), 0);
                    while let Some(command) = commands.next_if(|_| byte_count < MAX_PIPELINE_BYTES)
                    {
                        byte_count += count_bytes(&command);
                        pipeline.add_command(command);
                    }
                    replies.extend(
                        connection.req_packed_commands(&pipeline, 0, pipeline.len()).await?,
                    );
                }
                Ok(replies)
            }
            Self::Cluster { connection, .. } => {
                let send_command = |command| {
                    let mut connection = connection.clone();
                    async move { connection.req_packed_command(command).await }
                };
                try_join_all(commands.iter().map(send_command)).await
            }
        }
    }

    pub(super) async fn list_primaries(&mut self) -> RedisResult<Vec<NodeRoute>> {
        let Self::Cluster { connection, .. } = self else { return Ok(vec![None]) };
        let all_primaries = RoutingInfo::MultiNode((MultipleNodeRoutingInfo::AllMasters, None));
        let replies =
            connection.route_command(cmd("PING"), all_primaries).await?.extract_error()?;
        let parse_route = |address: &String| {
            let (host, port) = address.rsplit_once(':')?;
            Some(RoutingInfo::SingleNode(SingleNodeRoutingInfo::ByAddress {
                host: host.into(),
                port: port.parse().ok()?,
            }))
        };
        Ok(redis::from_redis_value::<HashMap<String, Value>>(replies)?
            .keys()
            .map(parse_route)
            .collect())
    }

    pub(super) async fn send_to_node(
        &mut self,
        node: NodeRoute,
        command: Cmd,
    ) -> RedisResult<Value> {
        match (self, node) {
            (Self::Cluster { connection, .. }, Some(node)) => {
                connection.route_command(command, node).await?.extract_error()
            }
            (connection, _) => connection.send_command(&command).await,
        }
    }
}

fn count_bytes(command: &Cmd) -> usize {
    command.args_iter().map(|arg| if let Arg::Simple(bytes) = arg { bytes.len() } else { 0 }).sum()
}

/// The reply to `HELLO`, or one of its modules.
type Fields = HashMap<String, Value>;

fn get_field<T: FromRedisValue>(fields: &Fields, name: &str) -> Option<T> {
    T::from_redis_value_ref(fields.get(name)?).ok()
}

async fn open_server(
    connector: &NodeConnector,
    server: ConnectionInfo,
) -> Result<(NodeConnection, Fields), CacheError> {
    let mut connection = connector.open_node(server).await?;
    // Every user may send HELLO, whatever its ACL.
    let hello = cmd("HELLO").query_async(&mut connection).await?;
    Ok((connection, hello))
}

/// Asks all sentinels at once, so that an unresponsive one causes no delay.
async fn open_primary(
    connector: &NodeConnector,
    server: &ConnectionInfo,
    Sentinels { servers, service_name }: &Sentinels,
) -> Result<(NodeConnection, Fields), CacheError> {
    let to_error = |cause: &str| CacheError::Unreachable(cause.into());
    let attempts = servers.iter().cloned().map(|sentinel| {
        Box::pin(async move {
            let mut sentinel = connector.open_node(sentinel).await?;
            let mut query = cmd("SENTINEL");
            query.arg("GET-MASTER-ADDR-BY-NAME").arg(service_name);
            let address: Option<(String, u16)> = query.query_async(&mut sentinel).await?;
            let (host, port) =
                address.ok_or_else(|| to_error("the sentinel does not know the service name"))?;
            let primary = server.clone().set_addr(ConnectionAddr::Tcp(host, port));
            let (connection, hello) = open_server(connector, primary).await?;
            match get_field::<String>(&hello, "role").as_deref() {
                Some("master") => Ok((connection, hello)),
                _ => Err(to_error("the server that the sentinel names is not a primary")),
            }
        })
    });
    Ok(select_ok(attempts).await?.0)
}
