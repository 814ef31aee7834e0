//! `agemem doctor`, `agemem migrate` and `agemem dev`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use agemem_client::{CheckStatus, Client, Config, SCHEMA_VERSION};
use agemem_servers::DevelopmentServers;
use anyhow::{Result, ensure};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tracing::subscriber::{NoSubscriber, with_default};

const LIVENESS_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn print_checks(config: &Config, output: &mut dyn Write) -> Result<()> {
    let checks = config.diagnose_deployment().await;
    for check in &checks {
        let status = match check.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Warning => "warning",
            CheckStatus::Failed => "FAILED",
        };
        writeln!(output, "{status:<8}{:<9} {}", check.name, check.finding)?;
        if !check.remedy.is_empty() {
            writeln!(output, "{:<18}{}", "", check.remedy)?;
        }
    }
    ensure!(checks.iter().all(|check| check.status != CheckStatus::Failed), "a check failed");
    Ok(())
}

pub(crate) async fn migrate_schema(mut config: Config, output: &mut dyn Write) -> Result<()> {
    // A migration does not use Redis, so the warning that there is none does not apply.
    (config.redis_url, config.redis_replica_url) = (None, None);
    with_default(NoSubscriber::new(), || Client::new(config))?.migrate_schema().await?;
    Ok(writeln!(output, "{SCHEMA_VERSION}")?)
}

#[derive(Args)]
pub(crate) struct DevArguments {
    /// The Redis module [default: AGEMEM_MODULE, or libagemem.so beside this program or in
    /// /usr/lib/redis/modules]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
}

impl DevArguments {
    pub(crate) async fn run_servers(self, output: &mut dyn Write) -> Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut servers = DevelopmentServers::start(self.module.as_deref())?;
        writeln!(output, "export DATABASE_URL='{}'", servers.get_database_url("postgres"))?;
        writeln!(output, "export REDIS_URL='{}'", servers.get_redis_url())?;
        output.flush()?;
        match servers.get_module_path() {
            Some(path) => eprintln!("Redis has loaded {}.", path.display()),
            None => eprintln!(
                "libagemem.so was not found, so Redis runs without the module and clients use \
                 Postgres alone. Give its path with --module."
            ),
        }
        eprintln!("Press Ctrl-C to stop both servers and delete their data.");
        loop {
            tokio::select! {
                _ = interrupt.recv() => return Ok(()),
                _ = terminate.recv() => return Ok(()),
                () = tokio::time::sleep(LIVENESS_CHECK_INTERVAL) => servers.ensure_running()?,
            }
        }
    }
}
