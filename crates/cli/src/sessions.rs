//! The commands that change, list and erase sessions.

use std::io::{self, Write};
use std::time::Duration;

use agemem_client::{
    AppendOptions, Client, Cursor, Erased, NewEntry, SessionFilter, SessionInfo, SessionOrder,
    jsonl,
};
use anyhow::{Context, Result};
use clap::{ArgGroup, Args, Subcommand};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::arguments::{SessionArguments, parse_duration, resolve_cursor};
use crate::output::{
    escape_field, format_precise_timestamp, format_timestamp, print_json_line, to_raw_json,
};

/// The number of sessions that one query lists.
const PAGE_SIZE: usize = 2000;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Append JSON Lines from stdin, all or none, and print the cursor
    Append {
        #[command(flatten)]
        target: SessionArguments,
        /// Fail unless the session is at this cursor
        #[arg(long, value_name = "CURSOR")]
        expect: Option<Cursor>,
        /// Include these entries in every window
        #[arg(long)]
        pinned: bool,
        /// Store this session row in the same transaction
        #[arg(long, value_name = "JSON")]
        row: Option<String>,
    },
    /// Copy a session to a new one, and print the new one's cursor
    Fork {
        #[command(flatten)]
        source: SessionArguments,
        /// The id of the new session
        new_id: String,
        /// Copy the history at this cursor [default: the current one]
        #[arg(long, value_name = "CURSOR")]
        at: Option<Cursor>,
    },
    /// Remove the entries after a cursor, and print the new cursor
    Truncate {
        #[command(flatten)]
        target: SessionArguments,
        /// The cursor of the last entry to keep
        #[arg(long, value_name = "CURSOR")]
        at: Cursor,
    },
    /// Transfer a session with its children, or a memory, to another owner
    SetOwner {
        /// The id of the session or memory
        id: String,
        /// The new owner
        new_owner: String,
        /// The id is a memory's
        #[arg(long)]
        memory: bool,
    },
    /// List sessions: id, entries, last change and owner
    Sessions(ListArguments),
    /// List the tenants that have a session or a memory
    Tenants,
    /// Remove a session, idle sessions, or all data of an owner or a tenant, from both stores
    #[command(group(ArgGroup::new("selection").required(true)))]
    Erase {
        /// The session's id
        #[arg(group = "selection")]
        session: Option<String>,
        /// This owner's sessions and memories
        #[arg(long, group = "selection")]
        owner: Option<String>,
        /// The sessions that have not changed for this long, such as 90d
        #[arg(long, group = "selection", value_name = "DURATION", value_parser = parse_duration)]
        idle: Option<Duration>,
        /// The sessions and memories of the --tenant
        #[arg(long, group = "selection")]
        all: bool,
    },
}

#[derive(Args)]
pub(crate) struct ListArguments {
    /// Only this owner's
    #[arg(long)]
    owner: Option<String>,
    /// The children of this session [default: the sessions without a parent]
    #[arg(long, value_name = "SESSION")]
    parent: Option<String>,
    /// Only those whose id starts with this
    #[arg(long)]
    prefix: Option<String>,
    /// Order by last append, newest first [default: by id]
    #[arg(long)]
    recent: bool,
    /// At most this many [default: all]
    #[arg(short = 'n', long, value_name = "COUNT")]
    limit: Option<usize>,
    /// Print every field, as JSON Lines
    #[arg(long)]
    json: bool,
}

impl Command {
    pub(crate) async fn execute(
        self,
        client: &Client,
        tenant: Option<&str>,
        output: &mut dyn Write,
    ) -> Result<()> {
        match self {
            Self::Append { target, expect, pinned, row } => {
                let session = target.open_session(client)?;
                let expected = resolve_cursor(&session, expect).await?;
                let options = AppendOptions {
                    expected,
                    row: row.map(Into::into),
                    ..AppendOptions::default()
                };
                writeln!(output, "{}", session.append_with(read_entries(pinned)?, options).await?)?;
            }
            Self::Fork { source, new_id, at } => {
                let session = source.open_session(client)?;
                let at = resolve_cursor(&session, at).await?;
                let fork = session.fork(&new_id, at.as_ref()).await?;
                writeln!(output, "{}", fork.cursor().await?)?;
            }
            Self::Truncate { target, at } => {
                let session = target.open_session(client)?;
                let at = session.resolve_cursor(at).await?;
                writeln!(output, "{}", session.truncate(&at).await?)?;
            }
            Self::SetOwner { id, new_owner, memory: true } => {
                client.set_memory_owner(&id, &new_owner).await?;
            }
            Self::SetOwner { id, new_owner, memory: false } => {
                let session = client.session(&id)?;
                let entry_count = session.set_owner(&new_owner).await?.cursor().await?.seq();
                eprintln!("{id:?}, with {entry_count} entries, belongs to {new_owner:?}");
            }
            Self::Sessions(arguments) => arguments.print_sessions(client, output).await?,
            Self::Tenants => {
                for name in client.list_tenants().await? {
                    writeln!(output, "{}", escape_field(&name))?;
                }
            }
            Self::Erase { session: Some(id), .. } => match client.session(&id)?.erase().await? {
                true => eprintln!("erased {id:?}"),
                false => eprintln!("there is no session {id:?}"),
            },
            Self::Erase { idle: Some(idle_time), .. } => {
                eprintln!("erased {} sessions", client.erase_idle_sessions(idle_time).await?);
            }
            Self::Erase { owner, .. } => {
                let Erased { sessions, memories } = match owner {
                    Some(owner) => client.erase_owner(&owner).await?,
                    None => client.erase_tenant(tenant.context("--all needs --tenant")?).await?,
                };
                eprintln!("erased {sessions} sessions and {memories} memories");
            }
        }
        Ok(())
    }
}

fn read_entries(is_pinned: bool) -> Result<Vec<NewEntry>> {
    let (mut entries, mut byte_count) = (Vec::new(), 0);
    for line in jsonl::read_lines(io::stdin().lock()) {
        let entry = entries.push_mut(line?.into_entry());
        entry.pinned = is_pinned;
        byte_count += entry.get_data_length();
        NewEntry::check_call_size(entries.len(), byte_count)?;
    }
    Ok(entries)
}

impl ListArguments {
    async fn print_sessions(self, client: &Client, output: &mut dyn Write) -> Result<()> {
        let Self { owner, parent, prefix, recent, limit, json } = self;
        let order = if recent { SessionOrder::Recent } else { SessionOrder::Id };
        let mut filter = SessionFilter { owner, parent, prefix, order, after: None, limit: 0 };
        let mut remaining_count = limit.unwrap_or(usize::MAX);
        while remaining_count > 0 {
            filter.limit = remaining_count.min(PAGE_SIZE);
            let page = client.sessions(&filter).await?;
            for session in &page {
                if json {
                    print_json_line(&SessionRecord::new(session)?, output)?;
                    continue;
                }
                let [id, owner] =
                    [&session.id, session.owner.as_deref().unwrap_or("")].map(escape_field);
                let updated_at = format_timestamp(session.updated_at);
                writeln!(output, "{id}\t{}\t{updated_at}\t{owner}", session.entries)?;
            }
            let Some(last) = page.last() else { break };
            filter.after = Some(last.page_token.clone());
            remaining_count -= page.len();
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct SessionRecord<'a> {
    id: &'a str,
    owner: Option<&'a str>,
    parent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<&'a str>,
    entries: u64,
    created_at: Option<String>,
    appended_at: String,
    updated_at: String,
    row: Option<Box<RawValue>>,
    cursor: Box<RawValue>,
}

impl<'a> SessionRecord<'a> {
    fn new(session: &'a SessionInfo) -> Result<Self> {
        Ok(Self {
            id: &session.id,
            owner: session.owner.as_deref(),
            parent: session.parent.as_deref(),
            kind: session.kind.as_deref(),
            entries: session.entries,
            created_at: session.created_at.map(format_precise_timestamp),
            appended_at: format_precise_timestamp(session.appended_at),
            updated_at: format_precise_timestamp(session.updated_at),
            row: session.row.as_ref().map(|row| to_raw_json(&row.json)).transpose()?,
            cursor: to_raw_json(session.cursor.as_str())?,
        })
    }
}
