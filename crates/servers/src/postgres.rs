//! A private Postgres.

use std::io::{Error, ErrorKind, Result};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Signal, geteuid};

use crate::process::{
    ServerProcess, TempDirectory, build_unprivileged_command, find_free_port, run_command,
};

/// A program in the directory `AGEMEM_POSTGRES_BIN`, or else of the newest Postgres in Debian's
/// layout, or else on the `PATH`.
pub fn find_postgres_program(name: &str) -> PathBuf {
    if let Some(directory) = std::env::var_os("AGEMEM_POSTGRES_BIN") {
        return PathBuf::from(directory).join(name);
    }
    let installations = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest = installations
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path())))
        .filter(|(_, path)| path.join("bin/initdb").exists())
        .max();
    newest.map(|(_, path)| path.join("bin")).unwrap_or_default().join(name)
}

/// A database cluster with the superuser `postgres`. Any other user needs a password.
pub struct PostgresServer {
    /// `None` while it is stopped.
    pub process: Option<ServerProcess>,
    directory: TempDirectory,
    password: Option<String>,
    /// Its port on 127.0.0.1.
    pub port: u16,
}

impl PostgresServer {
    /// Creates the cluster without starting it. Without `password`, the superuser needs none.
    pub fn create(password: Option<&str>) -> Result<Self> {
        let (directory, password) = (TempDirectory::new()?, password.map(str::to_owned));
        let server = Self { process: None, directory, password, port: find_free_port()? };
        let mut initdb = server.build_command("initdb")?;
        initdb.args("-D data -U postgres -E UTF8 --locale=C --no-sync".split(' '));
        if let Some(password) = &server.password {
            server.write_file("password", password)?;
            initdb.arg("--pwfile=password");
        }
        run_command(&mut initdb).map_err(add_remedy)?;
        let method = if server.password.is_some() { "password" } else { "trust" };
        let rules = format!(
            "host all postgres 127.0.0.1/32 {method}\nhost all all 127.0.0.1/32 scram-sha-256\n"
        );
        server.write_file("data/pg_hba.conf", &rules)?;
        Ok(server)
    }

    /// Copies this running cluster as a standby that streams from it, without starting the copy.
    pub fn create_standby(&self) -> Result<Self> {
        let (directory, password) = (TempDirectory::new()?, self.password.clone());
        let standby = Self { process: None, directory, password, port: find_free_port()? };
        let mut backup = standby.build_command("pg_basebackup")?;
        backup.args("-D data -R -c fast --no-sync -d".split(' ')).arg(self.get_url("postgres"));
        run_command(&mut backup)?;
        Ok(standby)
    }

    /// Writes a file that only the server's user can read. Its data directory is `data`.
    pub fn write_file(&self, relative_path: &str, text: &str) -> Result<()> {
        let (path, metadata) =
            (self.directory.path.join(relative_path), std::fs::metadata(&self.directory.path)?);
        std::fs::write(&path, text)?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        chown(&path, Some(metadata.uid()), None)
    }

    /// Stops it as a crash would if it runs, starts it, and waits until it accepts connections.
    pub fn restart(&mut self) -> Result<()> {
        self.process = None;
        let mut command = self.build_command("postgres")?;
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-N", "300"]);
        command.args(["-p", &self.port.to_string()]);
        let log_path = self.directory.path.join("log");
        let process = ServerProcess::start(&mut command, &log_path, Signal::QUIT)?;
        let (process_id, pid_path) =
            (process.get_id().to_string(), self.directory.path.join("data/postmaster.pid"));
        // As `pg_ctl` does. A connection could reach another server that took the port first.
        self.process.insert(process).wait_until_ready("Postgres", || {
            let pid_file = std::fs::read_to_string(&pid_path).unwrap_or_default();
            let mut lines = pid_file.lines().map(str::trim);
            lines.next() == Some(&process_id) && matches!(lines.nth(6), Some("ready" | "standby"))
        })
    }

    /// The URL of one of its databases. The first is `postgres`.
    pub fn get_url(&self, database: &str) -> String {
        let password = self.password.as_ref().map(|text| format!(":{text}")).unwrap_or_default();
        format!("postgres://postgres{password}@127.0.0.1:{}/{database}", self.port)
    }

    /// Runs one statement as the superuser, whatever the `PG*` environment variables say.
    pub(crate) fn run_statement(&self, statement: &str) -> Result<()> {
        let mut psql = Command::new(find_postgres_program("psql"));
        remove_postgres_variables(&mut psql);
        psql.args(["-Xqw", "-h", "127.0.0.1", "-U", "postgres", "-p", &self.port.to_string()]);
        psql.args(["-c", statement]).envs(self.password.iter().map(|text| ("PGPASSWORD", text)));
        run_command(&mut psql).map(drop)
    }

    fn build_command(&self, program: &str) -> Result<Command> {
        let mut command =
            build_unprivileged_command(find_postgres_program(program), &self.directory.path)?;
        remove_postgres_variables(&mut command);
        Ok(command)
    }
}

fn remove_postgres_variables(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(name);
        }
    }
}

fn add_remedy(error: Error) -> Error {
    let remedy = match error.kind() {
        ErrorKind::NotFound => "Install the Postgres server, and put its `initdb` on the PATH",
        _ if geteuid().is_root() => {
            "Postgres refuses root, so it runs as `nobody`, who needs access to its programs and to TMPDIR"
        }
        _ => return error,
    };
    Error::new(error.kind(), format!("{error}. {remedy}"))
}
