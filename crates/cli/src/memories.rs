//! The commands on memories.

use std::io::{self, Write};
use std::time::Duration;

use agemem_client::{
    CacheClient, Client, Config, Freshness, Importance, Memory, MemoryAttributes, MemoryFilter,
    MemoryType, NewMemory,
};
use agemem_core::ttl::DEFAULT_HALF_LIFE_DAYS;
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::arguments::parse_duration;
use crate::output::{create_progress_bar, format_timestamp, print_json_line, to_raw_json};

/// The number of memories that one query lists.
const PAGE_SIZE: usize = 2000;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Store a memory, and print its id
    Remember {
        /// Its text [default: stdin]
        content: Option<String>,
        /// Replaces a memory that has this id [default: a new one]
        #[arg(long)]
        id: Option<String>,
        /// Its owner
        #[arg(long)]
        owner: Option<String>,
        /// Never cache it
        #[arg(long)]
        sensitive: bool,
        /// A JSON object to filter by
        #[arg(long, value_name = "JSON")]
        metadata: Option<String>,
        /// Delete it after this time, such as 30d
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        expires_in: Option<Duration>,
        #[command(flatten)]
        attributes: AttributeArguments,
    },
    /// Print memories' text
    Recall {
        /// Their ids
        #[arg(required = true)]
        ids: Vec<String>,
        /// Print every field, as JSON Lines
        #[arg(long)]
        json: bool,
        /// Trust Redis without asking Postgres
        #[arg(long)]
        cached: bool,
        /// Refuse a memory with another owner or none
        #[arg(long)]
        owner: Option<String>,
    },
    /// Remove a memory from both stores
    Forget {
        /// Its id
        id: String,
        /// Refuse a memory with another owner or none
        #[arg(long)]
        owner: Option<String>,
    },
    /// List memories, as JSON Lines
    Memories(FilterArguments),
    /// Print the memories that match a question, best first, as JSON Lines
    Search {
        /// The question, as a user would type it
        query: String,
        /// At most this many
        #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 10)]
        limit: usize,
        #[command(flatten)]
        filter: FilterArguments,
    },
    /// Move memories with low retention to the archival type, and print their number
    Archive {
        /// The retention threshold, from 0 to 1
        #[arg(long, default_value_t = 0.1)]
        below: f64,
    },
    /// Cache the most valuable memories, and print how many were added
    Warm {
        /// The most Redis memory that they may use
        #[arg(long, default_value = "64MiB")]
        budget: ByteSize,
    },
}

#[derive(Args)]
pub(crate) struct AttributeArguments {
    /// working, episodic, semantic, procedural or archival
    #[arg(long = "type", value_name = "TYPE", default_value = "episodic")]
    kind: MemoryType,
    /// From 0 to 1
    #[arg(long, default_value = "0.5")]
    importance: Importance,
    /// Its age
    #[arg(long = "age", value_name = "DAYS", default_value_t = 0.0)]
    age_days: f64,
    /// The time in which its retention halves
    #[arg(long = "half-life", value_name = "DAYS", default_value_t = DEFAULT_HALF_LIFE_DAYS)]
    half_life_days: f64,
}

#[derive(Args)]
pub(crate) struct FilterArguments {
    /// Only this owner's
    #[arg(long)]
    owner: Option<String>,
    /// Only those of this type
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<MemoryType>,
    /// Only those whose metadata contains this JSON object
    #[arg(long, value_name = "JSON")]
    metadata: Option<String>,
    /// Only those whose id starts with this
    #[arg(long)]
    prefix: Option<String>,
}

impl FilterArguments {
    fn into_filter(self, limit: usize) -> MemoryFilter {
        let Self { owner, kind, metadata, prefix } = self;
        MemoryFilter { owner, kind, metadata, prefix, limit, ..MemoryFilter::default() }
    }
}

fn narrow_client(client: &Client, owner: Option<String>) -> Result<Client> {
    Ok(owner.iter().try_fold(client.clone(), |client, owner| client.with_owner(owner))?)
}

impl Command {
    pub(crate) async fn execute(self, client: &Client, output: &mut dyn Write) -> Result<()> {
        match self {
            Self::Remember { content, id, owner, sensitive, metadata, expires_in, attributes } => {
                let read_stdin = || io::read_to_string(io::stdin()).context("stdin");
                let memory = NewMemory {
                    id,
                    owner,
                    kind: attributes.kind,
                    importance: attributes.importance.get(),
                    half_life_days: attributes.half_life_days,
                    age_days: attributes.age_days,
                    sensitive,
                    metadata,
                    expires_in,
                    content: content.map_or_else(read_stdin, Ok)?,
                };
                writeln!(output, "{}", client.remember(memory).await?.id)?;
            }
            Self::Recall { ids, json, cached, owner } => {
                let client = narrow_client(client, owner)?;
                let freshness = if cached { Freshness::Cached } else { Freshness::Strict };
                let mut missing_ids = Vec::new();
                for (id, memory) in ids.iter().zip(client.recall_many(&ids, freshness).await?) {
                    match memory {
                        Some(memory) if json => print_memory(&memory, output)?,
                        Some(memory) => writeln!(output, "{}", memory.content)?,
                        None => missing_ids.push(format!("{id:?}")),
                    }
                }
                let id_list = missing_ids.join(" or ");
                ensure!(missing_ids.is_empty(), "there is no memory with the id {id_list}");
            }
            Self::Forget { id, owner } => match narrow_client(client, owner)?.forget(&id).await? {
                true => eprintln!("forgot {id:?}"),
                false => eprintln!("there is no memory {id:?}"),
            },
            Self::Memories(arguments) => {
                let mut filter = arguments.into_filter(PAGE_SIZE);
                loop {
                    let mut page = client.list(&filter).await?;
                    page.iter().try_for_each(|memory| print_memory(memory, output))?;
                    let Some(last) = page.pop() else { break };
                    filter.after = Some(last.id);
                }
            }
            Self::Search { query, limit, filter } => {
                let memories = client.search_memories(&query, &filter.into_filter(limit)).await?;
                memories.iter().try_for_each(|memory| print_memory(memory, output))?;
            }
            Self::Archive { below } => writeln!(output, "{}", client.archive(below).await?)?,
            Self::Warm { budget } => {
                let progress_bar = create_progress_bar(1);
                let report_progress = |done_count, total_count| {
                    progress_bar.set_length(total_count as u64);
                    progress_bar.set_position(done_count as u64);
                };
                let added_count = client.warm(budget.as_u64(), report_progress).await?;
                drop(progress_bar);
                writeln!(output, "{added_count}")?;
            }
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct MemoryRecord<'a> {
    id: &'a str,
    owner: Option<&'a str>,
    content: &'a str,
    r#type: &'a str,
    importance: f64,
    half_life_days: f64,
    sensitive: bool,
    version: u64,
    formed_at: String,
    accesses: Option<u64>,
    metadata: Option<Box<RawValue>>,
    expires_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    score: Option<f64>,
}

fn print_memory(memory: &Memory, output: &mut dyn Write) -> Result<()> {
    let record = MemoryRecord {
        id: &memory.id,
        owner: memory.owner.as_deref(),
        content: &memory.content,
        r#type: memory.kind.name(),
        importance: memory.importance,
        half_life_days: memory.half_life_days,
        sensitive: memory.sensitive,
        version: memory.version,
        formed_at: format_timestamp(memory.formed_at),
        accesses: memory.accesses,
        metadata: memory.metadata.as_ref().map(to_raw_json).transpose()?,
        expires_at: memory.expires_at.map(format_timestamp),
        score: memory.score,
    };
    print_json_line(&record, output)
}

#[derive(Args)]
pub(crate) struct TtlArguments {
    #[command(flatten)]
    attributes: AttributeArguments,
    /// Its access count
    #[arg(long, default_value_t = 0)]
    accesses: u32,
}

impl TtlArguments {
    /// By the server's settings, or by the defaults if there is no Redis URL.
    pub(crate) async fn print_ttl(self, config: &Config, output: &mut dyn Write) -> Result<()> {
        let AttributeArguments { kind, importance, age_days, half_life_days } = self.attributes;
        let attributes = MemoryAttributes {
            kind,
            importance,
            accesses: self.accesses,
            age_days,
            half_life_days,
        };
        let seconds = CacheClient::new(config)?.calculate_ttl(&attributes).await?;
        Ok(writeln!(output, "{seconds}")?)
    }
}
