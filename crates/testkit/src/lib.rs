//! Real servers on free loopback ports, proxies that fail on demand, and synthetic data of real sizes.
//! Everything here panics when it cannot do its job: a missing server fails a test.

pub mod data;
mod postgres;
mod proxy;
mod redis_server;
mod standby;
mod tls;
mod topology;

use std::time::{Duration, Instant};

pub use postgres::{PgBouncer, Postgres};
pub use proxy::{Proxy, ProxyMode};
pub use redis_server::{Connection, Redis, get_module_path};
pub use standby::SynchronousPair;
pub use tls::Certificates;
pub use topology::{Cluster, Sentinel};

/// A loopback port that nothing listens on.
pub fn find_free_port() -> u16 {
    agemem_servers::find_free_port().unwrap()
}

/// Polls until `done`, and panics with `description` after 30 seconds.
pub fn wait_until(description: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(30), "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
