//! Redis Cluster and Sentinel.

use crate::{Redis, wait_until};

/// Three primaries that share the slots.
pub struct Cluster {
    /// The nodes, in the order of their first slots.
    pub nodes: Vec<Redis>,
}

impl Cluster {
    /// Starts one.
    pub fn start() -> Self {
        let nodes: Vec<_> = (0..3).map(|_| Redis::start_with("cluster-enabled yes")).collect();
        for (index, node) in nodes.iter().enumerate() {
            let (mut connection, slot) = (node.connect(), |index| 16_384 * index / 3);
            connection.run(&format!(
                "CLUSTER ADDSLOTSRANGE {} {}",
                slot(index),
                slot(index + 1) - 1
            ));
            connection.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (from, to) in [(0, 1), (0, 2), (1, 2)] {
            nodes[from].connect().run(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[to].port));
        }
        let formed =
            |node: &Redis| node.connect().query_text("CLUSTER INFO").contains("cluster_state:ok");
        wait_until("the cluster has formed", || nodes.iter().all(formed));
        Self { nodes }
    }

    /// Moves a slot and its keys between two nodes, as `redis-cli --cluster reshard` does.
    pub fn move_slot(&self, slot: u16, from: usize, to: usize) {
        let (mut source, mut target) = (self.nodes[from].connect(), self.nodes[to].connect());
        let (source_id, target_id) =
            (source.query_text("CLUSTER MYID"), target.query_text("CLUSTER MYID"));
        target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
        source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
        for key in source.get::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100000")) {
            source.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000 REPLACE", self.nodes[to].port));
        }
        for connection in [&mut target, &mut source] {
            connection.run(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
        }
    }
}

/// A primary, its replica, and a sentinel that knows them as `cache`.
pub struct Sentinel {
    /// The first primary.
    pub primary: Redis,
    /// The first replica.
    pub replica: Redis,
    /// The sentinel.
    pub sentinel: Redis,
}

impl Sentinel {
    /// Starts them.
    pub fn start() -> Self {
        let primary = Redis::start();
        let replica = primary.start_replica("");
        let sentinel = Redis::start_sentinel(&format!(
            "sentinel monitor cache 127.0.0.1 {} 1\nsentinel down-after-milliseconds cache 500\n\
             sentinel failover-timeout cache 2000",
            primary.port
        ));
        let mut connection = sentinel.connect();
        wait_until("the sentinel knows the replica", || {
            connection.query_text("SENTINEL REPLICAS cache").contains("master-link-status, ok")
        });
        Self { primary, replica, sentinel }
    }
}
