//! What `doctor` asks Postgres.

use super::Store;
use super::schema::{self, SchemaStatus};
use crate::Result;

pub(crate) struct ServerSettings {
    pub(crate) server_version: String,
    pub(crate) schema_version: i32,
    pub(crate) isolation_level: String,
    pub(crate) is_read_only: bool,
    /// The privileges that the role lacks, such as `insert on entries`.
    pub(crate) missing_privileges: Vec<String>,
    pub(crate) missing_functions: Vec<String>,
}

impl Store {
    /// Connects, and leaves the schema alone.
    pub(crate) async fn check_connection(&self) -> Result<()> {
        Ok(self.pool.checkout_connection().await.map(drop)?)
    }

    /// The error of a periodic job, from a run that is rolled back.
    pub(crate) async fn find_maintenance_error(&self) -> Result<Option<String>> {
        Ok(self.run_unscoped("select agemem.find_maintenance_error()", &[]).await?[0].get(0))
    }

    /// The inner error is the status of a schema that is not current, which stays as it is.
    pub(crate) async fn read_server_settings(
        &self,
    ) -> Result<Result<ServerSettings, SchemaStatus>> {
        let mut guard = self.pool.checkout_connection().await?;
        let status =
            schema::read_status(guard.get_connection(), self.pool.statement_timeout).await?;
        if status != SchemaStatus::Current {
            return Ok(Err(status));
        }
        drop(guard);
        const SQL: &str = "select current_setting('server_version'), (select max(version) from agemem.migrations),
            current_setting('default_transaction_isolation'), current_setting('transaction_read_only') = 'on', array(
                select privilege || ' on ' || c.relname
                  from pg_class c, unnest(array['select', 'insert', 'update', 'delete']) privilege
                 where c.relnamespace = 'agemem'::regnamespace and c.relkind = 'r'
                   and c.relname not in ('migrations', 'schema_info') and not has_table_privilege(c.oid, privilege)
                 order by c.relname) || array(
                select 'execute on functions' from pg_proc p
                 where p.pronamespace = 'agemem'::regnamespace and not has_function_privilege(p.oid, 'execute') limit 1), array(
                select unnest($1) except select p.proname::text from pg_proc p where p.pronamespace = 'agemem'::regnamespace)";
        let row = self
            .run_unscoped(SQL, params![schema::list_function_names() => TEXT_ARRAY])
            .await?
            .swap_remove(0);
        Ok(Ok(ServerSettings {
            server_version: row.get(0),
            schema_version: row.get(1),
            isolation_level: row.get(2),
            is_read_only: row.get(3),
            missing_privileges: row.get(4),
            missing_functions: row.get(5),
        }))
    }
}
