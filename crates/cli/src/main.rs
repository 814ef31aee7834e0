//! The `agemem` command. Data goes to stdout, and everything else to stderr.

mod arguments;
mod deployment;
mod health;
mod history;
mod memories;
mod output;
mod sessions;
mod simulate;
mod trace;
mod transfer;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

use arguments::ClientArguments;
use output::escape_if_terminal;

/// Working memory and conversation history for AI agents.
#[derive(Parser)]
#[command(name = "agemem", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientArguments,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Session(sessions::Command),
    #[command(flatten)]
    History(history::Command),
    #[command(flatten)]
    Transfer(transfer::Command),
    #[command(flatten)]
    Memory(memories::Command),
    /// Print the TTL in seconds that the formula gives a memory
    Ttl(memories::TtlArguments),
    /// Report on the cache
    Health(health::Arguments),
    /// Check the deployment, and say how to fix each problem
    Doctor,
    /// Create or upgrade the schema, and print its version
    Migrate,
    /// Run a private Postgres and Redis until interrupted, and print their URLs
    Dev(deployment::DevArguments),
    /// Replay an access log under each TTL policy, with no server
    Simulate(simulate::Options),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

async fn run_command(
    Cli { command, client: arguments }: Cli,
    output: &mut dyn Write,
) -> Result<()> {
    let tenant = arguments.tenant.as_deref();
    match command {
        Command::Session(command) => {
            arguments.use_client(async |client| command.execute(client, tenant, output).await).await
        }
        Command::History(command) => {
            arguments.use_client(async |client| command.execute(client, output).await).await
        }
        Command::Transfer(command) => {
            arguments.use_client(async |client| command.execute(client, output).await).await
        }
        Command::Memory(command) => {
            arguments.use_client(async |client| command.execute(client, output).await).await
        }
        Command::Ttl(ttl) => ttl.print_ttl(&arguments.resolve_config()?, output).await,
        Command::Health(health) => health.print_report(&arguments.resolve_config()?, output).await,
        Command::Doctor => deployment::print_checks(&arguments.resolve_config()?, output).await,
        Command::Migrate => deployment::migrate_schema(arguments.resolve_config()?, output).await,
        Command::Dev(dev) => dev.run_servers(output).await,
        Command::Simulate(options) => options.run(output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "agemem", &mut script);
            Ok(output.write_all(&script)?)
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let logger = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN);
    logger.with_writer(io::stderr).without_time().with_target(false).init();
    let mut output = BufWriter::with_capacity(1 << 16, escape_if_terminal(io::stdout().lock()));
    let result = run_command(Cli::parse(), &mut output).await;
    let flush_result = output.flush();
    match result.and_then(|()| Ok(flush_result?)) {
        Err(error) if !is_broken_pipe(&error) => {
            let _ = writeln!(escape_if_terminal(io::stderr()), "agemem: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
