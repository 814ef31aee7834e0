//! Deleting outdated data, and scanning keys.

use redis::{Cmd, Value, cmd};

use super::connection::{Connection, NodeRoute};
use super::{Cache, CacheError, CacheResult, Keyspace, Route, TimeoutBudget, decode_reply};
use crate::model::{Purge, PurgeKind, ScopedId};

const SCAN_COUNT: usize = 1000;
/// For how long a slow fill of an outdated row is refused.
const ROW_FENCE_SECONDS: u64 = 60;

impl Cache {
    pub(super) fn build_erase_command(
        &self,
        keyspace: Keyspace,
        target: &ScopedId,
        version: u64,
    ) -> Cmd {
        cmd("AGEMEM.ERASE").arg(self.format_key(keyspace, target)).arg(version).take()
    }

    /// Carries out purges. The module then rejects slow fills of the deleted data.
    pub(crate) async fn erase_keys(
        &self,
        purges: &[Purge],
        budget: &mut TimeoutBudget,
    ) -> CacheResult<()> {
        let mut commands = Vec::with_capacity(purges.len());
        for Purge { kind, target, version } in purges {
            match kind {
                // A fence would also refuse the session's history. An empty row at the version below
                // replaces only older ones.
                PurgeKind::Row => {
                    let command = commands.push_mut(cmd("CTX.SESSIONSET"));
                    command
                        .arg(self.format_key(Keyspace::Session, target))
                        .arg(version.saturating_sub(1))
                        .arg("");
                    command.arg("EX").arg(self.ttl_seconds.min(ROW_FENCE_SECONDS));
                }
                PurgeKind::Session => {
                    commands.push(self.build_erase_command(Keyspace::Session, target, *version))
                }
                PurgeKind::Memory => {
                    commands.push(self.build_erase_command(Keyspace::Memory, target, *version))
                }
                PurgeKind::Loaded => commands
                    .push(cmd("UNLINK").arg(self.format_key(Keyspace::Loaded, target)).take()),
                PurgeKind::Tenant => {
                    Box::pin(self.unlink_keys(&self.format_key(Keyspace::Loaded, target), budget))
                        .await?
                }
            }
        }
        let replies = self.send_pipeline::<Value>(Route::Primary, commands, budget).await?;
        let keyed_purges = purges.iter().filter(|purge| purge.kind != PurgeKind::Tenant);
        for (purge, reply) in keyed_purges.zip(replies) {
            match reply {
                Ok(_) | Err(CacheError::WrongType(_)) => {}
                // A full server refuses the empty row.
                Err(CacheError::Denied(_)) if purge.kind == PurgeKind::Row => {
                    self.delete_session(&purge.target, budget).await?
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Deletes the keys that start with `key_start`. Each page of the scan has a budget of its own.
    async fn unlink_keys(&self, key_start: &str, budget: &mut TimeoutBudget) -> CacheResult<()> {
        for node in self.list_primaries(budget).await? {
            let mut scan_cursor = Some(0);
            while let Some(position) = scan_cursor {
                let budget = &mut self.create_budget();
                let (next_position, keys) =
                    self.scan_keys(node.clone(), key_start, position, budget).await?;
                let commands = keys.iter().map(|key| cmd("UNLINK").arg(key).take()).collect();
                self.send_pipeline::<Value>(Route::Primary, commands, budget)
                    .await?
                    .into_iter()
                    .try_for_each(|reply| reply.map(drop))?;
                scan_cursor = (next_position != 0).then_some(next_position);
            }
        }
        Ok(())
    }

    pub(super) async fn list_primaries(
        &self,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<Vec<NodeRoute>> {
        self.run_request(Route::Primary, budget, |mut connection: Connection| async move {
            connection.list_primaries().await
        })
        .await
    }

    /// One page of the keys of `node` that start with `key_start`, and the next scan cursor.
    pub(super) async fn scan_keys(
        &self,
        node: NodeRoute,
        key_start: &str,
        position: u64,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<(u64, Vec<Vec<u8>>)> {
        let pattern: String =
            key_start.chars().flat_map(|character| ['\\', character]).chain(['*']).collect();
        let command =
            cmd("SCAN").arg(position).arg("MATCH").arg(pattern).arg("COUNT").arg(SCAN_COUNT).take();
        let request = |mut connection: Connection| async move {
            connection.send_to_node(node, command).await
        };
        decode_reply(self.run_request(Route::Primary, budget, request).await?)
    }
}
