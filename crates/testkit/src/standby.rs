//! A Postgres primary with a synchronous standby.

use crate::{Postgres, wait_until};

/// Two servers. A commit on the primary waits until the standby has flushed it.
pub struct SynchronousPair {
    /// The first primary.
    pub primary: Postgres,
    /// Its standby, with the same databases.
    pub standby: Postgres,
}

impl SynchronousPair {
    /// Starts both, and waits until the standby is synchronous.
    pub fn start() -> Self {
        let primary = Postgres::start();
        primary.write(
            "pg_hba.conf",
            "host all,replication postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n",
        );
        primary.set_parameter("wal_keep_size", "1GB");
        let standby = primary.start_standby();
        primary.set_parameter("synchronous_standby_names", "*");
        let pair = Self { primary, standby };
        pair.wait_for_standby();
        pair
    }

    /// Kills the standby. Commits on the primary wait from now on.
    pub fn stop_standby(&mut self) {
        self.standby.kill();
    }

    /// Starts the standby again, and waits until it is synchronous.
    pub fn restart_standby(&mut self) {
        self.standby.restart();
        self.wait_for_standby();
    }

    /// Kills the primary, and promotes the standby with the WAL that it has received.
    pub fn promote_standby(&mut self) {
        self.primary.kill();
        self.standby.restart();
        assert_eq!(Postgres::run_sql(&self.standby.get_url(), "select pg_promote()"), "t");
    }

    /// Replaces the primary's port in `url` with the standby's.
    pub fn to_standby_url(&self, url: &str) -> String {
        url.replace(&format!(":{}", self.primary.port), &format!(":{}", self.standby.port))
    }

    fn wait_for_standby(&self) {
        const SQL: &str = "select count(*) from pg_stat_replication where sync_state = 'sync' and state = 'streaming'";
        wait_until("the standby is synchronous", || {
            Postgres::run_sql(&self.primary.get_url(), SQL) == "1"
        });
    }
}
