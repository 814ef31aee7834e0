//! The memory that stays resident after large calls. It is the only test of its process.

use std::process::Command;
use std::time::{Duration, Instant};

use agemem_client::{Client, Config, Freshness, Level, NewMemory};
use agemem_testkit::{Postgres, Redis};
use futures_util::future::join_all;

const MAX_GROWTH_MIB: usize = 24;
const TIMEOUT: Duration = Duration::from_mins(1);
/// Makes glibc return large freed blocks to the system, so that only live memory is measured.
const MMAP_THRESHOLD_VARIABLE: &str = "MALLOC_MMAP_THRESHOLD_";

fn get_resident_mib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() >> 10
}

async fn assert_released(description: &str, baseline_mib: usize) {
    let started_at = Instant::now();
    while get_resident_mib() > baseline_mib + MAX_GROWTH_MIB && started_at.elapsed() < TIMEOUT {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let resident_mib = get_resident_mib();
    println!("after {description}: {resident_mib} MiB, from {baseline_mib} MiB");
    assert!(resident_mib <= baseline_mib + MAX_GROWTH_MIB, "after {description}");
}

#[tokio::test]
async fn connection_buffers_are_released_after_large_calls() {
    if std::env::var_os(MMAP_THRESHOLD_VARIABLE).is_none() {
        let mut test = Command::new(std::env::current_exe().unwrap());
        test.args(std::env::args_os().skip(1)).env(MMAP_THRESHOLD_VARIABLE, "131072");
        return assert!(test.status().unwrap().success());
    }
    let (postgres, redis) = (Postgres::start(), Redis::start());
    let mut config = Config::new(postgres.get_url()).with_redis(redis.get_url());
    (config.statement_timeout, config.redis_timeout) = (TIMEOUT, TIMEOUT);
    config.local_cache_bytes = 0;
    let client = Client::connect(config).await.unwrap();
    let open_session = |index: usize| client.session(&index.to_string()).unwrap();
    let build_text = |byte_count| format!("\"{}\"", "a".repeat(byte_count));
    let baseline_mib = get_resident_mib();

    let append = async |index| open_session(index).append([build_text(40 << 20)]).await.unwrap();
    join_all((0..2).map(append)).await;
    assert_released("appends", baseline_mib).await;

    let read_tail =
        async |_| open_session(0).tail(1, Level::Strict).await.unwrap().entries[0].len();
    assert_eq!(join_all((0..16).map(read_tail)).await, [(40 << 20) + 2; 16]);
    assert_released("reads", baseline_mib).await;

    let memories = (0..100).map(|_| NewMemory::new(build_text(900 << 10)));
    let ids: Vec<_> = client
        .remember_many(memories.collect(), &[] as &[&str], None)
        .await
        .unwrap()
        .into_iter()
        .map(|memory| memory.id)
        .collect();
    assert_released("writes to Redis", baseline_mib).await;

    client.recall_many(&ids, Freshness::Cached).await.unwrap();
    assert_eq!(client.stats().memories_from_cache, 100);
    assert_released("replies from Redis", baseline_mib).await;
}
