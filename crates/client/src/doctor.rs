//! Checks of a deployment, each with its remedy.

use crate::cache::{Cache, CacheError};
use crate::options::ENABLE_CACHE_IN_FILE;
use crate::store::{SchemaStatus, Store};
use crate::{Config, Error, VERSION_NUMBER, format_version};

/// The result of a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckStatus {
    /// It passed.
    Ok,
    /// The deployment works, but not as well as it could.
    Warning,
    /// The deployment does not work.
    Failed,
}

/// One check of a deployment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Check {
    /// What was checked.
    pub name: &'static str,
    /// Its result.
    pub status: CheckStatus,
    /// What was found.
    pub finding: String,
    /// How to fix it; empty if it passed.
    pub remedy: &'static str,
}

#[derive(Default)]
struct Report(Vec<Check>);

impl Report {
    fn add_check(
        &mut self,
        name: &'static str,
        status: CheckStatus,
        finding: impl ToString,
        remedy: &'static str,
    ) {
        self.0.push(Check { name, status, finding: finding.to_string(), remedy });
    }

    fn add_success(&mut self, name: &'static str, finding: impl ToString) {
        self.add_check(name, CheckStatus::Ok, finding, "");
    }

    /// Returns the store if its schema is usable.
    async fn check_postgres(&mut self, config: &Config) -> Option<Store> {
        use CheckStatus::{Failed, Warning};
        let connect = async {
            let store = Store::new(config)?;
            store.check_connection().await.map(|()| store)
        };
        let remedy = "Check the host, port, user, password, database and sslmode in --database-url or DATABASE_URL. \
            The server must be a primary, and the database UTF8.";
        let store = connect
            .await
            .map_err(|error: Error| self.add_check("postgres", Failed, error, remedy))
            .ok()?;
        let settings = match store.read_server_settings().await {
            Ok(Ok(settings)) => settings,
            Ok(Err(status)) => {
                self.add_success("postgres", "connected");
                let (severity, remedy) = match status {
                    SchemaStatus::RequiresLockout(_) => {
                        (Failed, "Stop the clients of earlier releases, and run `agemem migrate`.")
                    }
                    _ => (
                        Warning,
                        "Run `agemem migrate`, or start a client whose role may create the schema.",
                    ),
                };
                self.add_check("schema", severity, status, remedy);
                return None;
            }
            Err(error) => {
                self.add_success("postgres", "connected");
                let remedy = "Use Postgres 14 or later and the newest agemem, run `agemem migrate` as a role that may \
                    create a schema, and grant this role the privileges in docs/operations.md.";
                self.add_check("schema", Failed, error, remedy);
                return None;
            }
        };
        self.add_success("postgres", format!("version {}", settings.server_version));
        match &settings.missing_functions[..] {
            [] => self.add_success("schema", format!("version {}", settings.schema_version)),
            names => self.add_check(
                "schema",
                Failed,
                format!("it lacks the functions {}", names.join(", ")),
                "Run `agemem migrate` of the newest release in use.",
            ),
        }
        if settings.is_read_only {
            self.add_check(
                "privileges",
                Failed,
                "transactions are read-only",
                "Run: ALTER ROLE <user> SET default_transaction_read_only = off",
            );
        } else if !settings.missing_privileges.is_empty() {
            let finding = format!("the role lacks {}", settings.missing_privileges.join(", "));
            let remedy = "Run: GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA agemem TO <user>; GRANT EXECUTE ON ALL ROUTINES IN SCHEMA agemem TO <user>";
            self.add_check("privileges", Failed, finding, remedy);
        } else if let Ok(Some(error)) = store.find_maintenance_error().await {
            let remedy = "Expired memories are not deleted until this error is resolved.";
            self.add_check("cleanup", Failed, error, remedy);
        }
        if settings.isolation_level != "read committed" {
            let remedy = "Concurrent writes can be refused. Run: ALTER ROLE <user> SET default_transaction_isolation = 'read committed'";
            self.add_check("isolation", Warning, settings.isolation_level, remedy);
        }
        if let Ok(purge_count @ 1..) = store.count_overdue_purges(&config.key_prefix).await {
            let finding = format!("{purge_count} cache deletions are overdue");
            self.add_check(
                "purges",
                Warning,
                finding,
                "Any running client that reaches Redis carries them out.",
            );
        }
        Some(store)
    }

    /// Returns the cache if it has the module.
    async fn check_redis(&mut self, config: &Config) -> Option<Cache> {
        use CheckStatus::{Failed, Warning};
        let connection_remedy =
            "Check that Redis runs, and the host, port and password in --redis-url or REDIS_URL.";
        let cache = Cache::new(config)
            .map_err(|error| self.add_check("redis", Failed, error, connection_remedy))
            .ok()?;
        cache.wait_for_first_attempt().await;
        let module_version = cache.get_module_version().map_err(|error| match error {
            CacheError::NotConfigured => {
                let remedy = if config.is_cache_disabled_by_file { ENABLE_CACHE_IN_FILE } else { "Give --redis-url, or set REDIS_URL." };
                self.add_check("redis", Warning, "no URL, so Postgres serves everything", remedy);
            }
            CacheError::ModuleMissing | CacheError::ModuleOutdated(_) => {
                self.add_success("redis", "connected");
                let remedy = "Install this release's module, add `loadmodule /usr/lib/redis/modules/libagemem.so` to \
                    redis.conf and restart Redis. Where that is not possible, leave the Redis URL out.";
                self.add_check("module", Failed, error, remedy);
            }
            error => self.add_check("redis", Failed, error, connection_remedy),
        });
        let module_version = module_version.ok()?;
        self.add_success("redis", "connected");
        let finding = format!("version {}", format_version(module_version));
        if module_version == VERSION_NUMBER {
            self.add_success("module", finding);
        } else {
            let finding =
                format!("{finding}, but this client is {}", format_version(VERSION_NUMBER));
            self.add_check(
                "module",
                Warning,
                finding,
                "Install the same release of both, the module first.",
            );
        }
        if let Err(error) = cache.check_permissions().await {
            let remedy = "Allow the user the module's commands and the keys of the key prefix, as docs/operations.md shows.";
            self.add_check("acl", Failed, error, remedy);
        }
        let remedy =
            "Set `maxmemory` and `maxmemory-policy volatile-lfu`, as redis.conf.example does.";
        match cache.read_eviction_settings().await {
            Err(_) => {
                self.add_check("eviction", Warning, "unknown", "Check as a user who may run INFO.")
            }
            Ok((0, _)) => self.add_check(
                "eviction",
                Warning,
                "no maxmemory, so Redis can grow until the system kills it",
                remedy,
            ),
            Ok((_, policy)) if policy.ends_with("lfu") => self.add_success("eviction", policy),
            Ok((_, policy)) => self.add_check(
                "eviction",
                Warning,
                format!("{policy}, which does not weigh importance"),
                remedy,
            ),
        }
        Some(cache)
    }
}

impl Config {
    /// Checks both connections, the schema, the privileges, the module, the eviction policy, and
    /// whether another database shares the key prefix. It changes nothing.
    pub async fn diagnose_deployment(&self) -> Vec<Check> {
        let (mut report, mut redis_report) = (Report::default(), Report::default());
        let (store, cache) =
            tokio::join!(report.check_postgres(self), redis_report.check_redis(self));
        report.0.extend(redis_report.0);
        if let (Some(store), Some(cache)) = (store, cache)
            && let Ok(database_id) = store.read_database_id().await
            && let Ok(key_count @ 1..) = cache.count_foreign_keys(database_id).await
        {
            let finding = format!(
                "key_prefix={:?} is shared: another database wrote {key_count} of the sampled keys",
                self.key_prefix
            );
            let remedy = "Each evicts the other's data. Give each database a key prefix of its own. After a restore, \
                a failover or a restart of Postgres, such keys expire by themselves.";
            report.add_check("prefix", CheckStatus::Warning, finding, remedy);
        }
        report.0
    }
}
