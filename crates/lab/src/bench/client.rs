//! The Rust client beside Postgres alone, and each feature beside going without it.

use std::cell::Cell;

use agemem_client::{Budget, Client, Freshness, Level, NewMemory, PageRange};
use agemem_testkit::{Postgres, Redis};
use anyhow::Result;
use futures_util::future::try_join_all;

use super::measure::{Comparison, Samples, cycle_entries, format_ratio, print_header, time_call};
use super::plain::{self, InvalidatingStore, PlainStore};
use super::{Input, connect_client};
use crate::delay_proxy::DelayedUrls;

const READER_COUNT: usize = 64;
const PEER_CONNECTION_COUNT: usize = 16;
/// The number of sessions that turns and windows use.
const ACTIVE_SESSION_COUNT: usize = 20;

struct Suite<'a> {
    input: Input<'a>,
    postgres: Postgres,
    redis: Redis,
    /// Each is the id of a session of 60 entries, and of a memory of 256 bytes.
    ids: Vec<String>,
}

pub(super) async fn run_suite(input: Input<'_>) -> Result<()> {
    let ids = (0..input.choose_size(1000, 60)).map(|index| format!("s{index}")).collect();
    let suite = Suite { input, postgres: Postgres::start(), redis: Redis::start(), ids };
    let client = suite.connect_client(None).await?;
    for (index, id) in suite.ids.iter().enumerate() {
        client.session(id)?.append(cycle_entries(input.entries, index * 97, 60)).await?;
        let memory = NewMemory { id: Some(id.clone()), ..NewMemory::new("v".repeat(256)) };
        client.remember(memory).await?;
    }
    for statements in [plain::CREATE_TABLE, "vacuum analyze", "checkpoint"] {
        Postgres::run_sql(&suite.postgres.get_url(), statements);
    }
    suite.compare_reads(&client).await?;
    suite.compare_turns().await?;
    suite.compare_windows().await?;
    suite.measure_replace(&client).await
}

impl Suite<'_> {
    /// `None` keeps the default `local_cache_bytes`.
    async fn connect_client(&self, local_cache_bytes: Option<usize>) -> Result<Client> {
        connect_client(&self.postgres.get_url(), Some(&self.redis.get_url()), |config| {
            config.local_cache_bytes = local_cache_bytes.unwrap_or(config.local_cache_bytes);
        })
        .await
    }

    fn create_comparison(&self, task_count: usize) -> Comparison<'_> {
        Comparison {
            postgres: &self.postgres,
            task_count,
            round_count: self.input.choose_size(10, 1),
        }
    }

    async fn compare_reads(&self, client: &Client) -> Result<()> {
        let (ids, database_url) = (&self.ids, self.postgres.get_url());
        let pool = (0..PEER_CONNECTION_COUNT).map(|_| PlainStore::connect(&database_url));
        let (pool, comparison) = (try_join_all(pool).await?, self.create_comparison(READER_COUNT));
        let get_peer = |task_index: usize| &pool[task_index % PEER_CONNECTION_COUNT];
        let choose_index = |call_index: usize| call_index * 7919 % ids.len();

        print_header(
            "64 readers | Ours, per second | Postgres alone | As fast | Share of Postgres CPU",
        );
        for (tier, local_cache_bytes) in [("the local cache", 256 << 20), ("Redis", 0)] {
            let client = self.connect_client(Some(local_cache_bytes)).await?;
            let ours = async |_, call_index| {
                let session = client.session(&ids[choose_index(call_index)])?;
                Ok(session.tail(50, Level::Strict).await.map(drop)?)
            };
            let peer = async |task_index, call_index| {
                get_peer(task_index).read_tail(&ids[choose_index(call_index)]).await.map(drop)
            };
            let samples = comparison.compare_sides(ours, peer).await?;
            print_throughput(&format!("Last 50, `Strict`, from {tier}"), samples);
        }
        for id_count in [1, 50] {
            let choose_ids =
                |call_index| &ids[choose_index(call_index).min(ids.len() - id_count)..][..id_count];
            let peer = async |task_index, call_index| {
                get_peer(task_index).read_memories(choose_ids(call_index)).await.map(drop)
            };
            for freshness in [Freshness::Strict, Freshness::Cached] {
                let ours = async |_, call_index| {
                    Ok(client.recall_many(choose_ids(call_index), freshness).await.map(drop)?)
                };
                let samples = comparison.compare_sides(ours, &peer).await?;
                print_throughput(&format!("Recall {id_count}, `{freshness:?}`"), samples);
            }
        }
        Ok(())
    }

    async fn compare_turns(&self) -> Result<()> {
        print_header(
            "A turn: append 2, read 50 | Ours p50, ms | p99 | Dropping the tail, p50 | p99 | As fast",
        );
        let delayed = DelayedUrls::start_proxies(&self.postgres, &self.redis)?;
        let get_id = |call_index: usize| &self.ids[call_index % ACTIVE_SESSION_COUNT];
        let get_entries = |call_index: usize| cycle_entries(self.input.entries, call_index * 2, 2);
        for (suffix, database_url, redis_url) in [
            ("", self.postgres.get_url(), self.redis.get_url()),
            (", +1 ms", delayed.database_url, delayed.redis_url),
        ] {
            let peer_store = InvalidatingStore::connect(&database_url, &redis_url).await?;
            let peer = async |_, call_index| {
                let bodies: Vec<_> = get_entries(call_index).map(String::as_bytes).collect();
                peer_store.run_turn(get_id(call_index), &bodies).await
            };
            for (name, is_strict, has_local_cache) in [
                ("`Strict`", true, true),
                ("`At` the append's cursor", false, true),
                ("`Strict`, no local cache", true, false),
            ] {
                let client = connect_client(&database_url, Some(&redis_url), |config| {
                    config.local_cache_bytes *= usize::from(has_local_cache);
                })
                .await?;
                let ours = async |_, call_index| {
                    let session = client.session(get_id(call_index))?;
                    let cursor = session.append(get_entries(call_index)).await?;
                    let level = if is_strict { Level::Strict } else { Level::At(cursor) };
                    Ok(session.tail(50, level).await.map(drop)?)
                };
                let samples = self.create_comparison(1).compare_sides(ours, &peer).await?;
                let [[p50, p99], [peer_p50, peer_p99]] = samples.map(Samples::compute_percentiles);
                println!(
                    "| {name}{suffix} | {p50:.2} | {p99:.2} | {peer_p50:.2} | {peer_p99:.2} | {} |",
                    format_ratio(peer_p50 / p50)
                );
            }
        }
        Ok(())
    }

    async fn compare_windows(&self) -> Result<()> {
        print_header("A strict `window` | p50, ms | `tail` of 50 | Times as long");
        let by_entries = Budget { max_tokens: None, max_entries: Some(50) };
        let by_tokens = Budget { max_tokens: Some(8000), max_entries: None };
        let writer = self.connect_client(None).await?;
        let contiguous_ids: Vec<_> =
            (0..ACTIVE_SESSION_COUNT).map(|index| format!("w{index}")).collect();
        for (index, id) in contiguous_ids.iter().enumerate() {
            let entry_count = self.input.choose_size(1000, 100) - index * 3;
            writer
                .session(id)?
                .append(cycle_entries(self.input.entries, index * 47, entry_count))
                .await?;
        }
        // `compare_turns` has distributed the transcript among `self.ids`, so their tool results lack
        // their calls, which a window searches for.
        for (name, budget, local_cache_bytes, ids) in [
            ("50 entries", by_entries, None, &contiguous_ids),
            ("8,000 tokens", by_tokens, None, &contiguous_ids),
            ("50 entries, no local cache", by_entries, Some(0), &contiguous_ids),
            ("50 entries, results without calls", by_entries, None, &self.ids),
            ("8,000 tokens, results without calls", by_tokens, None, &self.ids),
            ("50 entries, results without calls, no local cache", by_entries, Some(0), &self.ids),
        ] {
            let client = self.connect_client(local_cache_bytes).await?;
            let open_session = |index: usize| client.session(&ids[index % ACTIVE_SESSION_COUNT]);
            let read_window = async |_, call_index| {
                Ok(open_session(call_index)?.window(budget, Level::Strict).await.map(drop)?)
            };
            let read_tail = async |_, call_index| {
                Ok(open_session(call_index)?.tail(50, Level::Strict).await.map(drop)?)
            };
            let samples = self.create_comparison(1).compare_sides(read_window, read_tail).await?;
            let [[window_ms, _], [tail_ms, _]] = samples.map(Samples::compute_percentiles);
            println!("| {name} | {window_ms:.3} | {tail_ms:.3} | {:.2} |", window_ms / tail_ms);
        }
        Ok(())
    }

    /// If `replace` held the session's lock throughout, an append would wait for all of it.
    async fn measure_replace(&self, client: &Client) -> Result<()> {
        const BATCH_SIZE: usize = 1000;
        let (session, entry_count) =
            (client.session("long")?, self.input.choose_size(100_000, 1000));
        for start in (0..entry_count).step_by(BATCH_SIZE) {
            session.append(cycle_entries(self.input.entries, start, BATCH_SIZE)).await?;
        }
        Postgres::run_sql(&self.postgres.get_url(), "checkpoint");
        let range = PageRange { after: 99, limit: 1, ..PageRange::default() };
        let upto = session.page(&range).await?.entries.remove(0).cursor;
        let other_session = self.connect_client(None).await?.session("long")?;
        let is_done = Cell::new(false);
        let replace = async {
            time_call(session.replace(&upto, ["{}"])).await.inspect(|_| is_done.set(true))
        };
        let append_repeatedly = async {
            let mut longest_ms = 0f64;
            while !is_done.get() {
                longest_ms = longest_ms.max(time_call(other_session.append(["{}"])).await?);
            }
            Ok(longest_ms)
        };
        let (replace_ms, append_ms) = tokio::try_join!(replace, append_repeatedly)?;
        print_header("`replace` | Longest concurrent append, ms | The `replace` | Share");
        println!(
            "| The first 100 of {entry_count} entries | {append_ms:.0} | {replace_ms:.0} | {:.2} |",
            append_ms / replace_ms
        );
        Ok(())
    }
}

fn print_throughput(name: &str, [ours, peer]: [Samples; 2]) {
    let (our_rate, peer_rate) = (ours.compute_throughput(), peer.compute_throughput());
    let cpu_share = ours.compute_cpu_per_call() / peer.compute_cpu_per_call();
    let ratio = format_ratio(our_rate / peer_rate);
    println!("| {name} | {our_rate:.0} | {peer_rate:.0} | {ratio} | {cpu_share:.2} |");
}
