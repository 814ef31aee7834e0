//! The commands that read a session's history.

use std::io::Write;

use agemem_client::{Budget, Client, Cursor, Level, PageRange, Session, StoredEntry};
use anyhow::Result;
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::arguments::{SessionArguments, resolve_cursor};
use crate::output::{format_precise_timestamp, print_entries, print_json_line, to_raw_json};

const DEFAULT_ENTRY_COUNT: usize = 50;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print the last entries, one a line
    Tail {
        #[command(flatten)]
        source: SessionArguments,
        /// The number of entries
        #[arg(short = 'n', long, default_value_t = DEFAULT_ENTRY_COUNT)]
        entries: usize,
        #[command(flatten)]
        level: LevelArguments,
    },
    /// Print a context window: valid model input, with the pinned entries
    Window {
        #[command(flatten)]
        source: SessionArguments,
        /// At most this many entries [default: 50, or no limit with --tokens]
        #[arg(short = 'n', long)]
        entries: Option<u64>,
        /// At most this many tokens
        #[arg(long)]
        tokens: Option<u64>,
        #[command(flatten)]
        level: LevelArguments,
    },
    /// Print entries with their seqs, ids, times and cursors, as JSON Lines, oldest first
    Page {
        #[command(flatten)]
        source: SessionArguments,
        /// At most this many entries
        #[arg(short = 'n', long, default_value_t = DEFAULT_ENTRY_COUNT)]
        entries: usize,
        /// The entries just before this seq [default: the newest]
        #[arg(long, value_name = "SEQ")]
        before: Option<u64>,
        /// The entries just after this seq
        #[arg(long, value_name = "SEQ")]
        after: Option<u64>,
        /// Read exactly the history at this cursor
        #[arg(long, value_name = "CURSOR")]
        at: Option<Cursor>,
    },
    /// Print entries as they are appended, one a line
    Follow {
        #[command(flatten)]
        source: SessionArguments,
        /// Start after this cursor [default: the current one]
        #[arg(long, value_name = "CURSOR")]
        after: Option<Cursor>,
        /// Exit after this many entries [default: never]
        #[arg(long, value_name = "COUNT")]
        count: Option<u64>,
        /// Print each with its seq, id, time and cursor, as `page` does
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(crate) struct LevelArguments {
    /// Read exactly the history at this cursor
    #[arg(long, value_name = "CURSOR")]
    at: Option<Cursor>,
    /// Trust Redis without asking Postgres
    #[arg(long, conflicts_with = "at")]
    cached: bool,
}

impl LevelArguments {
    async fn resolve_level(self, session: &Session) -> Result<Level> {
        let default = if self.cached { Level::Cached } else { Level::Strict };
        Ok(resolve_cursor(session, self.at).await?.map_or(default, Level::At))
    }
}

impl Command {
    pub(crate) async fn execute(self, client: &Client, output: &mut dyn Write) -> Result<()> {
        match self {
            Self::Tail { source, entries, level } => {
                let session = source.open_session(client)?;
                let tail = session.tail(entries, level.resolve_level(&session).await?).await?;
                print_entries(tail.entries, output)?;
            }
            Self::Window { source, entries, tokens, level } => {
                let default_entries = tokens.is_none().then_some(DEFAULT_ENTRY_COUNT as u64);
                let budget =
                    Budget { max_tokens: tokens, max_entries: entries.or(default_entries) };
                let session = source.open_session(client)?;
                let window = session.window(budget, level.resolve_level(&session).await?).await?;
                if window.over_budget {
                    eprintln!("the window exceeds its budget, because no smaller window is valid");
                }
                print_entries(window.get_model_input(), output)?;
            }
            Self::Page { source, entries, before, after, at } => {
                let before = before.or(after.is_none().then_some(u64::MAX));
                let session = source.open_session(client)?;
                let at = resolve_cursor(&session, at).await?;
                let range = PageRange { at, after: after.unwrap_or(0), before, limit: entries };
                for entry in session.page(&range).await?.entries {
                    print_json_line(&EntryRecord::new(&entry)?, output)?;
                }
            }
            Self::Follow { source, after, count, json } => {
                let session = source.open_session(client)?;
                let after = resolve_cursor(&session, after).await?;
                let mut follower = session.follow(after.as_ref()).await?;
                for _ in 0..count.unwrap_or(u64::MAX) {
                    let entry = follower.receive_entry().await?;
                    match json {
                        true => print_json_line(&EntryRecord::new(&entry)?, output)?,
                        false => print_entries([entry.body], output)?,
                    }
                    output.flush()?;
                }
            }
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct EntryRecord<'a> {
    seq: u64,
    id: &'a str,
    created_at: Option<String>,
    tokens: Option<u32>,
    pinned: bool,
    entry: Box<RawValue>,
    cursor: Box<RawValue>,
}

impl<'a> EntryRecord<'a> {
    fn new(entry: &'a StoredEntry) -> Result<Self> {
        Ok(Self {
            seq: entry.seq,
            id: &entry.id,
            created_at: entry.created_at.map(format_precise_timestamp),
            tokens: entry.tokens,
            pinned: entry.pinned,
            entry: to_raw_json(&entry.body)?,
            cursor: to_raw_json(entry.cursor.as_str())?,
        })
    }
}
