//! The durable record of cache deletions, and the deletion of expired rows.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio_postgres::Row;

use super::{Store, to_bigint};
use crate::model::{DatabaseId, Purge, PurgeKind, Scope, ScopedId};
use crate::{Error, Result};

const KIND_NAMES: [(PurgeKind, &str); 5] = [
    (PurgeKind::Session, "session"),
    (PurgeKind::Row, "row"),
    (PurgeKind::Memory, "memory"),
    (PurgeKind::Loaded, "loaded"),
    (PurgeKind::Tenant, "tenant"),
];

fn get_kind_name(kind: PurgeKind) -> &'static str {
    KIND_NAMES[kind as usize].1
}

/// `None` for a kind that only a newer client knows.
fn decode_purge(kind_name: &str, tenant: Arc<str>, id: &str, version: i64) -> Option<Purge> {
    let (kind, _) = KIND_NAMES.into_iter().find(|(_, name)| *name == kind_name)?;
    Some(Purge { kind, target: ScopedId { tenant, id: id.into() }, version: version as u64 })
}

/// Decodes rows of kind, id and version.
pub(super) fn decode_purges(tenant: &Arc<str>, rows: &[Row]) -> Vec<Purge> {
    rows.iter()
        .filter_map(|row| decode_purge(row.get(0), tenant.clone(), row.get(1), row.get(2)))
        .collect()
}

/// Calls a function whose changes can be lost in a crash, so its commit does not wait.
macro_rules! select_without_flush {
    ($call:literal) => {
        concat!("select f.* from set_config('synchronous_commit', 'off', true), ", $call, " f")
    };
}

fn parse_database_id(identity: &str) -> Result<DatabaseId> {
    let digits = identity.as_bytes().try_into();
    Ok(DatabaseId(
        digits.map_err(|_| Error::Internal("the database identity is malformed".into()))?,
    ))
}

fn split_columns(purges: &[Purge]) -> (Vec<&str>, Vec<&str>, Vec<&str>, Vec<i64>) {
    (purges.iter())
        .map(|Purge { kind, target, version }| {
            (get_kind_name(*kind), &*target.tenant, &*target.id, to_bigint(*version))
        })
        .collect()
}

impl Store {
    /// Records the purge of a value of `get_or_load`, for every key prefix.
    pub(crate) async fn record_loaded_purge(&self, target: &ScopedId) -> Result<()> {
        const SQL: &str = "select agemem.record_purges('loaded', $1, array[$2], array[agemem.next_version(0)], true)";
        self.run_unscoped(SQL, params![&*target.tenant => TEXT, &*target.id => TEXT])
            .await
            .map(drop)
    }

    /// Records that values of `get_or_load` may be cached for the scope's owner.
    pub(crate) async fn register_loading_owner(&self, scope: &Scope) -> Result<()> {
        const SQL: &str =
            "insert into agemem.loading_owners values ($1, $2, $5) on conflict do nothing";
        self.run_read(scope, SQL, params![scope.format_loaded_prefix() => TEXT]).await.map(drop)
    }

    pub(crate) async fn read_database_id(&self) -> Result<DatabaseId> {
        parse_database_id(
            self.run_unscoped("select agemem.get_database_identity()", &[]).await?[0].get(0),
        )
    }

    /// Registers the key prefix, and claims its purges that are due, or with `include_not_due` all.
    /// With `lease`, it also returns those of erasures.
    pub(crate) async fn claim_purges(
        &self,
        key_prefix: &str,
        include_not_due: bool,
        max_count: usize,
        lease: Option<Duration>,
    ) -> Result<(DatabaseId, Vec<Purge>)> {
        // A new connection to Redis claims all purges, and the registration must then be durable.
        let sql = match include_not_due {
            true => "select * from agemem.claim_purges($1, $2, $3, $4)",
            false => select_without_flush!("agemem.claim_purges($1, $2, $3, $4)"),
        };
        let params = params![
            key_prefix => TEXT, include_not_due => BOOL, max_count as i32 => INT4,
            lease.as_ref().map(Duration::as_secs_f64) => FLOAT8,
        ];
        let rows = self.run_unscoped(sql, params).await?;
        let decode_row = |row: &Row| {
            decode_purge(row.get(0), row.get::<_, &str>(1).into(), row.get(2), row.get(3))
        };
        Ok((parse_database_id(rows[0].get(2))?, rows[1..].iter().filter_map(decode_row).collect()))
    }

    /// Deletes the purges that Redis has confirmed under the key prefix.
    pub(crate) async fn confirm_purges(&self, key_prefix: &str, purges: &[Purge]) -> Result<()> {
        const SQL: &str = select_without_flush!("agemem.confirm_purges($1, $2, $3, $4, $5)");
        let (kinds, tenants, ids, versions) = split_columns(purges);
        let params = params![key_prefix => TEXT, kinds => TEXT_ARRAY, tenants => TEXT_ARRAY, ids => TEXT_ARRAY, versions => INT8_ARRAY];
        self.run_unscoped(SQL, params).await.map(drop)
    }

    /// As [`Self::confirm_purges`]. Returns the server's time, and for how long clients may still
    /// serve what `tenant` erased up to `erased_before`, or else up to that time.
    pub(crate) async fn get_erasure_wait(
        &self,
        key_prefix: &str,
        confirmed: &[Purge],
        tenant: &str,
        erased_before: Option<SystemTime>,
    ) -> Result<(SystemTime, Duration)> {
        const SQL: &str =
            select_without_flush!("agemem.get_erasure_wait($1, $2, $3, $4, $5, $6, $7)");
        let (kinds, tenants, ids, versions) = split_columns(confirmed);
        let params = params![
            key_prefix => TEXT, kinds => TEXT_ARRAY, tenants => TEXT_ARRAY, ids => TEXT_ARRAY, versions => INT8_ARRAY,
            tenant => TEXT, erased_before => TIMESTAMPTZ,
        ];
        let row = self.run_unscoped(SQL, params).await?.swap_remove(0);
        *self.server_time.lock() = row.get(0);
        Ok((row.get(0), Duration::from_secs_f64(row.get(1))))
    }

    /// The number of the key prefix's purges that are past their retry time, up to 100,000.
    pub(crate) async fn count_overdue_purges(&self, key_prefix: &str) -> Result<u64> {
        const SQL: &str = "select count(*) from (select from agemem.purges where prefix = $1 and retry_at < now() limit 100000) p";
        Ok(self.run_unscoped(SQL, params![key_prefix => TEXT]).await?[0].get::<_, i64>(0) as u64)
    }

    /// Deletes one batch of expired rows, and returns whether more remain.
    pub(crate) async fn delete_expired_rows(&self) -> Result<bool> {
        Ok(self.run_unscoped("select agemem.delete_expired_rows()", &[]).await?[0].get(0))
    }
}
