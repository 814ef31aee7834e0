//! Creating and migrating the schema. The result of a released migration never changes.
//! The functions are installed again whenever their text changes.

use std::fmt::Write;
use std::sync::LazyLock;
use std::time::Duration;

use crate::{Error, Result, VERSION_NUMBER, format_version};
use agemem_postgres::BULK_TIMEOUT_FACTOR;
use agemem_postgres::Connection;

/// Each with its version, and whether it raises `min_client_version`.
const MIGRATIONS: [(i32, bool, &str); 3] = [
    (1, false, include_str!("../../sql/migrations/0001_tables.sql")),
    (4, true, include_str!("../../sql/migrations/0004_owners_activity_purges.sql")),
    (5, true, include_str!("../../sql/migrations/0005_kinds_erasure_fences.sql")),
];

const FUNCTIONS: &str = concat!(
    include_str!("../../sql/drop_functions.sql"),
    include_str!("../../sql/functions/common.sql"),
    include_str!("../../sql/functions/scope.sql"),
    include_str!("../../sql/functions/validation.sql"),
    include_str!("../../sql/functions/maintenance.sql"),
    include_str!("../../sql/functions/append.sql"),
    include_str!("../../sql/functions/read.sql"),
    include_str!("../../sql/functions/rewrite.sql"),
    include_str!("../../sql/functions/edit.sql"),
    include_str!("../../sql/functions/memories.sql"),
    include_str!("../../sql/functions/search.sql"),
    include_str!("../../sql/functions/erase.sql"),
    include_str!("../../sql/restore_privileges.sql"),
);

/// The schema version that this client creates.
pub const SCHEMA_VERSION: i32 = MIGRATIONS[MIGRATIONS.len() - 1].0;

static FUNCTIONS_HASH: LazyLock<String> =
    LazyLock::new(|| format!("{:016x}", xxhash_rust::xxh3::xxh3_64(FUNCTIONS.as_bytes())));

#[derive(Default)]
struct SchemaState {
    version: i32,
    /// Whether the functions are this client's, or those of a newer client.
    has_current_functions: bool,
    /// Whether they are those of a newer client, which must stay.
    is_newer: bool,
}

/// Fails if the schema requires a newer client. It takes no lock and no right to create.
async fn read_state(connection: &mut Connection, limit: Duration) -> Result<SchemaState> {
    const TABLES: &str = "select from pg_class c join pg_namespace n on n.oid = c.relnamespace \
        where n.nspname = 'agemem' and c.relname in ('migrations', 'schema_info')";
    const VERSION: &str = "select coalesce(max(version), 0) from agemem.migrations";
    const INFO: &str = "select (select max(version) from agemem.migrations), min_client_version, \
        functions_version, functions_hash from agemem.schema_info";
    match connection.run_query(TABLES, &[], limit).await?.len() {
        0 => Ok(SchemaState::default()),
        1 => {
            let version = connection.run_query(VERSION, &[], limit).await?[0].get(0);
            Ok(SchemaState { version, ..SchemaState::default() })
        }
        _ => {
            let rows = connection.run_query(INFO, &[], limit).await?;
            let info = rows.first().ok_or(Error::Database("agemem.schema_info is empty".into()))?;
            let [min_client_version, functions_version] =
                [1, 2].map(|index| info.get::<_, i32>(index) as u64);
            if min_client_version > VERSION_NUMBER {
                return Err(Error::Database(format!(
                    "the schema requires agemem {} or later, but this client is {}: upgrade the client",
                    format_version(min_client_version),
                    format_version(VERSION_NUMBER)
                )));
            }
            let version = info.get(0);
            let is_newer = functions_version > VERSION_NUMBER || version > SCHEMA_VERSION;
            Ok(SchemaState {
                version,
                is_newer,
                has_current_functions: is_newer || info.get::<_, &str>(3) == *FUNCTIONS_HASH,
            })
        }
    }
}

/// What this client must do before it uses the schema.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SchemaStatus {
    #[error("current")]
    Current,
    #[error("not created yet")]
    Missing,
    #[error("outdated, with an upgrade that running clients tolerate")]
    Outdated,
    #[error("version {0}, whose migration to version {SCHEMA_VERSION} locks out older clients")]
    RequiresLockout(i32),
}

pub(super) async fn read_status(
    connection: &mut Connection,
    limit: Duration,
) -> Result<SchemaStatus> {
    let SchemaState { version, has_current_functions, .. } = read_state(connection, limit).await?;
    Ok(match version {
        0 => SchemaStatus::Missing,
        _ if MIGRATIONS.iter().any(|(next, locks_out, _)| *next > version && *locks_out) => {
            SchemaStatus::RequiresLockout(version)
        }
        SCHEMA_VERSION.. if has_current_functions => SchemaStatus::Current,
        _ => SchemaStatus::Outdated,
    })
}

/// Applies the missing migrations and the functions in one transaction. Clients that start at the
/// same time take turns.
pub(super) async fn migrate_schema(
    connection: &mut Connection,
    limit: Duration,
    reinstalls_functions: bool,
) -> Result<()> {
    const BEGIN: &str = "begin isolation level read committed; set local statement_timeout = 0; \
        set local standard_conforming_strings = on; \
        select pg_advisory_xact_lock(hashtext('agemem.migrations'))";
    let bulk_limit = limit * BULK_TIMEOUT_FACTOR;
    // If the transaction is left open, closing the connection rolls it back.
    connection.disable_reuse();
    connection.run_script(BEGIN, bulk_limit).await?;
    let mut state = read_state(connection, limit).await?;
    state.has_current_functions &= state.is_newer || !reinstalls_functions;
    let script = build_script(&state);
    connection.run_script(&script, bulk_limit).await.map_err(|failure| match Error::from(failure) {
        Error::Database(cause) if cause.starts_with("first drop") => Error::Database(format!("cannot migrate the schema: {cause}")),
        Error::Database(cause) | Error::Invalid(cause) => Error::Database(format!(
            "cannot migrate the schema ({cause}): run `agemem migrate` as a role that owns it or may create it"
        )),
        error => error,
    })
}

/// The names of this client's functions.
pub(super) fn list_function_names() -> Vec<&'static str> {
    FUNCTIONS
        .split("create function agemem.")
        .skip(1)
        .filter_map(|rest| rest.split('(').next())
        .collect()
}

fn build_script(state: &SchemaState) -> String {
    // `if not exists` would require the right to create even where the schema exists.
    const CREATE: &str = "do $$ begin if not exists (select from pg_namespace where nspname = 'agemem') \
        then create schema agemem; end if; end $$; \
        create table agemem.migrations (version integer primary key, applied_at timestamptz not null default now());";
    let mut script = String::from(if state.version == 0 { CREATE } else { "" });
    for (version, _, sql) in MIGRATIONS.iter().filter(|(version, ..)| *version > state.version) {
        let _ = write!(script, "{sql}; insert into agemem.migrations values ({version});");
    }
    if !state.has_current_functions {
        let hash = &*FUNCTIONS_HASH;
        let _ = write!(
            script,
            "{FUNCTIONS}; update agemem.schema_info set functions_version = {VERSION_NUMBER}, functions_hash = '{hash}';"
        );
    }
    script + "commit"
}
