//! The server's CPU for each pipelined command, by `INFO cpu`, and its RAM, by `used_memory`.
//! Peers run on a server without the module, whose event handlers would slow them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use agemem_testkit::data::make_cursor;
use agemem_testkit::{Connection, Redis};
use anyhow::Result;
use redis::{Cmd, cmd};

use super::measure::{compute_quantile, cycle_entries, format_ratio, print_header};

/// Many short rounds, so that a change in the machine's speed affects each side equally.
const ROUNDS: usize = 40;
const KEYS: usize = 10_000;
const SESSIONS: usize = 50;

/// A server, and a connection that does not parse replies.
pub(super) struct Driver {
    pub(super) connection: Connection,
    socket: TcpStream,
    _redis: Redis,
}

impl Driver {
    pub(super) fn new(redis: Redis) -> Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", redis.port))?;
        socket.set_nodelay(true)?;
        let mut connection = redis.connect();
        connection.run("CONFIG RESETSTAT");
        Ok(Self { connection, socket, _redis: redis })
    }

    fn get_cpu_secs(&mut self) -> f64 {
        let info = self.connection.get_info("cpu");
        ["used_cpu_sys", "used_cpu_user"]
            .iter()
            .map(|field| info[*field].parse::<f64>().unwrap_or(0.0))
            .sum()
    }

    /// Sends commands, `depth` at a time, and returns the server's microseconds for each.
    pub(super) fn run(&mut self, commands: impl Iterator<Item = Cmd>, depth: usize) -> f64 {
        let (commands, end): (Vec<_>, _) =
            (commands.map(|command| command.get_packed_command()).collect(), b"PING\r\n");
        let pipelines: Vec<_> =
            commands.chunks(depth).map(|chunk| [&chunk.concat()[..], end].concat()).collect();
        let (mut buffer, before) = (vec![0; 1 << 20], self.get_cpu_secs());
        for pipeline in pipelines {
            self.socket.write_all(&pipeline).expect("the server listens");
            let mut last = Vec::new();
            while !last.ends_with(b"+PONG\r\n") {
                let count = self
                    .socket
                    .read(&mut buffer)
                    .ok()
                    .filter(|count| *count > 0)
                    .expect("the server answers");
                last.extend(&buffer[count.saturating_sub(8)..count]);
            }
        }
        let cpu_secs = self.get_cpu_secs() - before;
        let misses = self.connection.get_info("agemem").remove("agemem_ctx_misses");
        assert!(
            self.connection.get_info("errorstats").is_empty()
                && misses.is_none_or(|count| count == "0"),
            "a command failed or missed"
        );
        cpu_secs * 1e6 / commands.len() as f64
    }

    /// The bytes that each of `count` keys takes once `fill` has run and the server is idle.
    fn measure_bytes_per_key(&mut self, count: usize, fill: impl Iterator<Item = Cmd>) -> f64 {
        self.connection.run("FLUSHALL SYNC");
        std::thread::sleep(Duration::from_millis(300));
        let before = self.connection.get_info_number("memory", "used_memory");
        self.run(fill, 16);
        std::thread::sleep(Duration::from_millis(1500));
        (self.connection.get_info_number("memory", "used_memory") - before) / count as f64
    }
}

fn parse_command(words: &str) -> Cmd {
    words.split(' ').fold(Cmd::new(), |mut command, word| command.arg(word).take())
}

fn make_append(key: &str, seq: usize, entry: &str) -> Cmd {
    let (next, prev) = (make_cursor("a", 1, seq as u64 + 1), make_cursor("a", 1, seq as u64));
    parse_command(&format!("CTX.APPEND_CURSOR {key} {next} PREV {prev} ENTRIES")).arg(entry).take()
}

const MODULE: usize = 0;
const PEER: usize = 1;

/// A server index, and a function from the step number, counted over all rounds, to the command.
type Contender<'a> = (usize, &'a dyn Fn(usize) -> Cmd);

/// Microseconds for each command: the median of rounds in which the contenders alternate.
fn compare_cpu<const N: usize>(
    drivers: &mut [Driver; 2],
    count: usize,
    depth: usize,
    contenders: [Contender; N],
) -> [f64; N] {
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|round| {
            contenders.map(|(server, make_command)| {
                drivers[server].run((round * count..(round + 1) * count).map(make_command), depth)
            })
        })
        .collect();
    std::array::from_fn(|side| {
        compute_quantile(&mut rounds.iter().map(|round| round[side]).collect::<Vec<_>>(), 0.5)
    })
}

pub(super) fn run_suite(entries: &[String], lua: &Path) -> Result<()> {
    let standalone = measure_commands(entries, lua, Setup::Standalone)?;
    let replicated = measure_commands(entries, lua, Setup::Replicated)?;
    let with_budget = measure_commands(entries, lua, Setup::LearnedTtls)?;
    print_header("Command | Peer | Ours, µs | Peer, µs | As fast | With a replica | With a budget");
    for ((row, replicated), with_budget) in standalone.iter().zip(replicated).zip(with_budget) {
        let (name, module, peer) = row;
        println!(
            "| {name} | {module:.2} | {peer:.2} | {} | {:.2}x | {:.2}x |",
            format_ratio(peer / module),
            replicated.2 / replicated.1,
            with_budget.2 / with_budget.1
        );
    }

    print_header("Data | Peer | Ours, bytes | Peer, bytes | Ratio");
    let (mut driver, value) = (Driver::new(Redis::start())?, "v".repeat(200));
    let tails = || {
        (0..200).flat_map(|seq| {
            (0..100).map(move |key| (key, seq, &entries[(key * 97 + seq) % entries.len()]))
        })
    };
    let module = driver.measure_bytes_per_key(
        100,
        tails().map(|(key, seq, entry)| make_append(&format!("ctx:{key}"), seq, entry)),
    );
    let peer = driver.measure_bytes_per_key(
        100,
        tails().map(|(key, _, entry)| cmd("RPUSH").arg(format!("ctx:{key}")).arg(entry).take()),
    );
    println!("| A tail of 200 entries | A list | {module:.0} | {peer:.0} | {:.2} |", module / peer);
    let module = driver.measure_bytes_per_key(
        100_000,
        (0..100_000).map(|key| {
            parse_command(&format!("AGEMEM.SET mem:{key} {value} IMPORTANCE 0.7 TYPE semantic"))
        }),
    );
    let hash = |key| {
        [
            format!("HSET mem:{key} v {value} i 0.7 t semantic n 1"),
            format!("EXPIRE mem:{key} 86400"),
        ]
        .map(|text| parse_command(&text))
    };
    let peer = driver.measure_bytes_per_key(100_000, (0..100_000).flat_map(hash));
    println!("| A memory of 200 bytes | A hash | {module:.0} | {peer:.0} | {:.2} |", module / peer);
    Ok(())
}

/// The names of the command and its peer, and the microseconds of each.
type Row = (&'static str, f64, f64);

enum Setup {
    Standalone,
    Replicated,
    LearnedTtls,
}

fn measure_commands(entries: &[String], lua: &Path, setup: Setup) -> Result<Vec<Row>> {
    let (limit, budget) = match setup {
        Setup::LearnedTtls => {
            ("maxmemory 2gb\nmaxmemory-policy volatile-lfu", "agemem.memory-budget 64mb")
        }
        _ => ("", ""),
    };
    let servers =
        [Redis::start_with(&format!("{limit}\n{budget}")), Redis::start_without_module(limit)];
    let _replicas = matches!(setup, Setup::Replicated)
        .then(|| servers.each_ref().map(|redis| redis.start_replica("")));
    let [module, peer] = servers.map(Driver::new);
    let drivers = &mut [module?, peer?];
    let mut rows = measure_memory_commands(drivers, lua)?;
    rows.extend(measure_tail_commands(drivers, entries, lua)?);
    rows.extend(measure_compressed_reads(drivers, entries));
    Ok(rows)
}

/// Loads a script into the peer, and returns its SHA-1.
fn load_script(drivers: &mut [Driver; 2], directory: &Path, name: &str) -> Result<String> {
    let script = std::fs::read_to_string(directory.join(name).with_extension("lua"))?;
    Ok(drivers[PEER].connection.send(&["SCRIPT", "LOAD", &script])?)
}

fn measure_memory_commands(drivers: &mut [Driver; 2], lua: &Path) -> Result<Vec<Row>> {
    let lua_set = load_script(drivers, lua, "memory_set")?;
    let lua_get = load_script(drivers, lua, "memory_get")?;
    let (value, key) = ("v".repeat(256), |step: usize| step * 7919 % KEYS);
    let [set, scripted_set, plain_set, default_set, explicit_set, refused_set] = compare_cpu(
        drivers,
        4_000,
        64,
        [
            (MODULE, &|step| {
                parse_command(&format!(
                    "AGEMEM.SET m:{} {value} IMPORTANCE 0.7 TYPE semantic",
                    key(step)
                ))
            }),
            (PEER, &|step| {
                parse_command(&format!("EVALSHA {lua_set} 1 h:{} {value} 0.7 semantic", key(step)))
            }),
            (PEER, &|step| parse_command(&format!("SET p:{} {value} EX 86400", key(step)))),
            (MODULE, &|step| parse_command(&format!("AGEMEM.SET b:{} {value}", key(step)))),
            (MODULE, &|step| {
                parse_command(&format!("AGEMEM.SET e:{} {value} EX 86400", key(step)))
            }),
            // Parses, finds the key and replies null: a lower bound for any module command of this shape.
            (MODULE, &|step| {
                parse_command(&format!(
                    "AGEMEM.SET m:{} {value} IMPORTANCE 0.7 TYPE semantic NX",
                    key(step)
                ))
            }),
        ],
    );
    let [get, scripted_get] = compare_cpu(
        drivers,
        4_000,
        64,
        [
            (MODULE, &|step| parse_command(&format!("AGEMEM.GET m:{}", key(step)))),
            (PEER, &|step| parse_command(&format!("EVALSHA {lua_get} 1 h:{}", key(step)))),
        ],
    );

    let mut samples = [Vec::new(), Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        let list_keys = |prefix: &str| -> Vec<_> {
            (round * 4000..(round + 1) * 4000)
                .map(|step| format!("{prefix}:{}", key(step)))
                .collect()
        };
        let (keys, plain_keys) = (list_keys("m"), list_keys("p"));
        let mgets = keys.chunks(50).map(|keys| cmd("AGEMEM.MGET").arg(keys).take());
        samples[0].push(drivers[MODULE].run(mgets, 1));
        let gets = keys.iter().map(|key| cmd("AGEMEM.GET").arg(key).take());
        samples[1].push(drivers[MODULE].run(gets, 50));
        // It extends no TTL: a lower bound for `AGEMEM.MGET`.
        let plain_mgets = plain_keys.chunks(50).map(|keys| cmd("MGET").arg(keys).take());
        samples[2].push(drivers[PEER].run(plain_mgets, 1));
    }
    let [mget, pipelined_get, plain_mget] =
        samples.map(|mut samples| compute_quantile(&mut samples, 0.5));
    Ok(vec![
        ("`AGEMEM.SET`, 256 B | `SET EX`", default_set, plain_set),
        ("`AGEMEM.SET EX` | `SET EX`", explicit_set, plain_set),
        ("`AGEMEM.SET IMPORTANCE TYPE` | Lua", set, scripted_set),
        ("`AGEMEM.SET IMPORTANCE TYPE` | `SET EX`", set, plain_set),
        ("`AGEMEM.SET IMPORTANCE TYPE NX`, refused | `SET EX`", refused_set, plain_set),
        ("`AGEMEM.GET` | Lua", get, scripted_get),
        ("`AGEMEM.MGET` 50 | 50 pipelined `AGEMEM.GET`", mget, pipelined_get * 50.0),
        ("`AGEMEM.MGET` 50 | `MGET`", mget, plain_mget),
    ])
}

fn measure_tail_commands(
    drivers: &mut [Driver; 2],
    entries: &[String],
    lua: &Path,
) -> Result<Vec<Row>> {
    const SEQ: usize = 600;
    let lua_append = load_script(drivers, lua, "tail_append")?;
    let lua_tail = load_script(drivers, lua, "tail_get")?;
    let entry = |step: usize| &entries[(step % SESSIONS * 97 + step / SESSIONS) % entries.len()];
    let [appended, scripted_append] = compare_cpu(
        drivers,
        SESSIONS * SEQ / ROUNDS,
        32,
        [
            (MODULE, &|step| {
                make_append(&format!("s:{}", step % SESSIONS), step / SESSIONS, entry(step))
            }),
            (PEER, &|step| {
                let (key, next) =
                    (step % SESSIONS, make_cursor("a", 1, (step / SESSIONS) as u64 + 1));
                parse_command(&format!("EVALSHA {lua_append} 2 c:{key} l:{key} {next}"))
                    .arg(entry(step))
                    .take()
            }),
        ],
    );
    let concatenate_tail = |key: usize| {
        cycle_entries(entries, key * 97 + SEQ - 50, 50).map(String::as_str).collect::<String>()
    };
    drivers[PEER].run(
        (0..SESSIONS)
            .map(|key| cmd("SET").arg(format!("g:{key}")).arg(concatenate_tail(key)).take()),
        1,
    );
    let (head, earlier) = (make_cursor("a", 1, SEQ as u64), make_cursor("a", 1, SEQ as u64 - 2));
    let for_each_session = |text: String| {
        move |step: usize| parse_command(&text.replace('#', &(step % SESSIONS).to_string()))
    };
    let (tailget, lrange) = (
        for_each_session(format!("CTX.TAILGET s:# 50 CURSOR {head}")),
        for_each_session("LRANGE l:# -50 -1".into()),
    );

    // A session that was read in the last second keeps its newest entries uncompressed.
    let first_read_ratio = |_| {
        std::thread::sleep(Duration::from_millis(1100));
        let module = drivers[MODULE].run((0..SESSIONS).map(&tailget), 8);
        drivers[PEER].run((0..SESSIONS).map(&lrange), 8) / module
    };
    let first_read_ratio =
        compute_quantile(&mut (0..5).map(first_read_ratio).collect::<Vec<_>>(), 0.5);
    let [tail, scripted_tail, range, packed, plain_get, since] = compare_cpu(
        drivers,
        200,
        8,
        [
            (MODULE, &tailget),
            (PEER, &for_each_session(format!("EVALSHA {lua_tail} 2 c:# l:# 50 {head}"))),
            (PEER, &lrange),
            (MODULE, &for_each_session(format!("CTX.TAILGET s:# 50 CURSOR {head} PACKED"))),
            (PEER, &for_each_session("GET g:#".into())),
            (
                MODULE,
                &for_each_session(format!("CTX.TAILGET s:# 50 CURSOR {head} SINCE {earlier}")),
            ),
        ],
    );
    let (tail_200, range_200) = (
        for_each_session("CTX.TAILGET s:# 200".into()),
        for_each_session("LRANGE l:# -200 -1".into()),
    );
    let [tail_200, range_200] =
        compare_cpu(drivers, 50, 8, [(MODULE, &tail_200), (PEER, &range_200)]);
    Ok(vec![
        ("`CTX.APPEND_CURSOR` | Lua", appended, scripted_append),
        ("`CTX.TAILGET` 50 | Lua", tail, scripted_tail),
        ("`CTX.TAILGET` 50 | `LRANGE`", tail, range),
        ("`CTX.TAILGET` 50, first read in a second | `LRANGE`", range / first_read_ratio, range),
        ("`CTX.TAILGET` 50 `PACKED` | `GET`", packed, plain_get),
        ("`CTX.TAILGET` 50 `SINCE` | `LRANGE`", since, range),
        ("`CTX.TAILGET` 200 | `LRANGE`", tail_200, range_200),
    ])
}

/// `COMPRESSED` beside `LRANGE`, on sessions that were built by appends and are read in no other way.
fn measure_compressed_reads(drivers: &mut [Driver; 2], entries: &[String]) -> Vec<Row> {
    const LENGTH: usize = 2000;
    let get_entry = |key: usize, seq: usize| &entries[(key * 97 + seq) % entries.len()];
    let make_write = |server: usize, key: usize, seq: usize| match server {
        MODULE => make_append(&format!("long:{key}"), seq, get_entry(key, seq)),
        _ => cmd("RPUSH").arg(format!("long:{key}")).arg(get_entry(key, seq)).take(),
    };
    let make_read = |server: usize, key: usize, limit: usize| match server {
        MODULE => parse_command(&format!("CTX.TAILGET long:{key} {limit} COMPRESSED")),
        _ => parse_command(&format!("LRANGE long:{key} -{limit} -1")),
    };
    let empty = make_cursor("a", 1, 0);
    let set_retention = |key| parse_command(&format!("CTX.TAILSET long:{key} {empty} {LENGTH}"));
    drivers[MODULE].run((0..SESSIONS).map(set_retention), 32);
    for server in [MODULE, PEER] {
        let steps = 0..SESSIONS * LENGTH;
        drivers[server]
            .run(steps.map(|step| make_write(server, step % SESSIONS, step / SESSIONS)), 32);
    }
    let (mut rows, mut seq) = (Vec::new(), LENGTH);
    for (limit, depth, name) in [
        (50, 8, "`CTX.TAILGET` 50 `COMPRESSED`, first read after an append | `LRANGE`"),
        (200, 8, "`CTX.TAILGET` 200 `COMPRESSED`, first read after an append | `LRANGE`"),
        (LENGTH, 1, "`CTX.TAILGET` 2,000 `COMPRESSED`, first read after an append | `LRANGE`"),
    ] {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..if limit == LENGTH { ROUNDS / 8 } else { ROUNDS } {
            for server in [MODULE, PEER] {
                drivers[server].run((0..SESSIONS).map(|key| make_write(server, key, seq)), 32);
                let reads = (0..SESSIONS).map(|key| make_read(server, key, limit));
                samples[server].push(drivers[server].run(reads, depth));
            }
            seq += 1;
        }
        let [module, peer] = samples.map(|mut samples| compute_quantile(&mut samples, 0.5));
        rows.push((name, module, peer));
    }
    rows
}
