//! The commands that move data between files and the store.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use agemem_client::{ArchiveCounts, Client, PageRange, Session, jsonl};
use anyhow::{Context, Result};
use clap::{ArgGroup, Subcommand};
use tempfile::NamedTempFile;

use crate::arguments::SessionArguments;
use crate::output::{create_progress_bar, print_entries};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add the entries of a file that the session lacks, and print the cursor
    Import {
        #[command(flatten)]
        target: SessionArguments,
        /// One JSON value a line, or one JSON array of objects
        file: PathBuf,
    },
    /// Print a whole history, one entry a line, or an archive of an owner's data
    #[command(group(ArgGroup::new("selection").required(true)))]
    Export {
        /// The session's id
        #[arg(group = "selection")]
        session: Option<String>,
        /// A lossless archive of this owner's sessions and memories, for `restore`
        #[arg(long, group = "selection")]
        owner: Option<String>,
        /// Write the archive to this file, with mode 0600 [default: stdout]
        #[arg(short, long = "output", value_name = "FILE", conflicts_with = "session")]
        output_path: Option<PathBuf>,
    },
    /// Add what is missing from an archive of `export --owner`
    Restore {
        /// The archive
        file: PathBuf,
    },
}

impl Command {
    pub(crate) async fn execute(self, client: &Client, output: &mut dyn Write) -> Result<()> {
        match self {
            Self::Import { target, file } => {
                let session = target.open_session(client)?;
                let result = import_transcript(&session, &file, output).await;
                result.with_context(|| file.display().to_string())
            }
            Self::Export { owner: Some(owner), output_path, .. } => {
                export_archive(client, &owner, output_path.as_deref(), output).await
            }
            Self::Export { session, .. } => {
                export_transcript(&client.session(&session.unwrap_or_default())?, output).await
            }
            Self::Restore { file } => {
                let copy = copy_if_pipe(&file).with_context(|| file.display().to_string())?;
                let path = copy.as_ref().map_or(&*file, NamedTempFile::path);
                print_counts("restored", client.import_archive(path).await?);
                Ok(())
            }
        }
    }
}

/// An import and a restore read their input twice, which a pipe does not allow.
fn copy_if_pipe(path: &Path) -> io::Result<Option<NamedTempFile>> {
    if path.metadata()?.is_file() {
        return Ok(None);
    }
    let mut copy = NamedTempFile::new()?;
    io::copy(&mut File::open(path)?, copy.as_file_mut())?;
    Ok(Some(copy))
}

async fn import_transcript(session: &Session, path: &Path, output: &mut dyn Write) -> Result<()> {
    let file = copy_if_pipe(path)?.map_or_else(|| File::open(path), |copy| Ok(copy.into_file()))?;
    let progress_bar = create_progress_bar(file.metadata()?.len() * 2);
    let imported =
        session.import_file(&file, |byte_count| progress_bar.set_position(byte_count)).await?;
    drop(progress_bar);
    let (added, skipped, total) = (imported.added, imported.skipped, imported.cursor.seq());
    eprintln!("added {added} entries, {skipped} were already stored, and the session has {total}");
    Ok(writeln!(output, "{}", imported.cursor)?)
}

async fn export_transcript(session: &Session, output: &mut dyn Write) -> Result<()> {
    let mut range = PageRange { limit: usize::MAX, ..PageRange::default() };
    loop {
        let page = session.page(&range).await?;
        let Some(last) = page.entries.last() else { break };
        if page.cursor.seq() == 1 && jsonl::is_array_of_objects(&last.body) {
            output.write_all(b" ")?;
        }
        print_entries(page.entries.iter().map(|entry| &entry.body), output)?;
        (range.after, range.at) = (last.seq, Some(page.cursor));
    }
    if range.after == 0 {
        eprintln!("the session {:?} has no entries", session.get_id());
    }
    Ok(())
}

async fn export_archive(
    client: &Client,
    owner: &str,
    output_path: Option<&Path>,
    output: &mut dyn Write,
) -> Result<()> {
    let counts = match output_path {
        Some(path) => client.export_owner(owner, path).await?,
        None => {
            let directory = tempfile::tempdir()?;
            let path = directory.path().join("archive");
            let counts = client.export_owner(owner, &path).await?;
            let mut archive = File::open(path)?;
            drop(directory);
            io::copy(&mut archive, output)?;
            counts
        }
    };
    print_counts("exported", counts);
    Ok(())
}

fn print_counts(action: &str, counts: ArchiveCounts) {
    let ArchiveCounts { sessions, entries, memories, .. } = counts;
    eprintln!("{action} {sessions} sessions, {entries} entries and {memories} memories");
}
