//! What `doctor` asks Postgres.

use super::Store;
use crate::Result;

pub(crate) struct ServerSettings {
    pub(crate) server_version: String,
    pub(crate) schema_version: i32,
    pub(crate) isolation_level: String,
    pub(crate) is_read_only: bool,
    /// The privileges that the role lacks, such as `insert on entries`.
    pub(crate) missing_privileges: Vec<String>,
}

impl Store {
    /// Connects, and leaves the schema alone.
    pub(crate) async fn check_connection(&self) -> Result<()> {
        Ok(self.pool.checkout_connection().await.map(drop)?)
    }

    pub(crate) async fn read_server_settings(&self) -> Result<ServerSettings> {
        const SQL: &str = "select current_setting('server_version'), (select max(version) from agemem.migrations),
            current_setting('default_transaction_isolation'), current_setting('transaction_read_only') = 'on', array(
                select privilege || ' on ' || c.relname
                  from pg_class c, unnest(array['select', 'insert', 'update', 'delete']) privilege
                 where c.relnamespace = 'agemem'::regnamespace and c.relkind = 'r'
                   and c.relname not in ('migrations', 'schema_info') and not has_table_privilege(c.oid, privilege)
                 order by c.relname)";
        let row = self.run_idempotent(SQL, &[]).await?.swap_remove(0);
        Ok(ServerSettings {
            server_version: row.get(0),
            schema_version: row.get(1),
            isolation_level: row.get(2),
            is_read_only: row.get(3),
            missing_privileges: row.get(4),
        })
    }
}
