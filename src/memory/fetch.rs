//! `AGEMEM.FETCH`.

use agemem_core::Millis;
use agemem_core::memory::{FetchStatus, LeaseToken, Memory};
use agemem_core::ttl::MemoryType;

use super::learned_ttl;
use super::params::TYPE;
use crate::host::{Access, Arg, Args, Command, Context, Key, Kind, Param, ReplyFn, Result, Spec};
use crate::settings;
use crate::stats::{KeyClass, counters};
use crate::waiters::{self, BlockedRequest, Poll, WaitState};

/// How often a waiter is polled while the server pauses writes.
const PAUSE_POLL_INTERVAL: Millis = 10;

pub(crate) struct Fetch;

impl Command for Fetch {
    const SPEC: Spec = Spec {
        name: "AGEMEM.FETCH",
        summary: "Returns a memory, and gives one caller at a time a lease to load it.",
        complexity: "O(1)",
        access: Access::BlockingUpdate,
        params: &[Param::KEY, Param::option("BLOCK", "milliseconds", Kind::Integer), TYPE],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        let (name, mut timeout, mut kind) = (args.next_arg()?, 0, None);
        while let Some(option) = args.next_option()? {
            match option {
                "BLOCK" => timeout = args.next_integer(0..=waiters::MAX_TIMEOUT)?,
                _ => kind = Some(MemoryType::parse(args.next_bytes()?)?),
            }
        }
        let (mut key, now) = (context.open_for_write::<Memory>(name)?, context.get_command_time());
        let outcome = try_fetch(context, &mut key, now);
        match outcome.status {
            FetchStatus::Hit | FetchStatus::Stale => {
                counters::record_hit(KeyClass::from_type(key.state().and_then(Memory::kind)))
            }
            FetchStatus::Absent => counters::record_hit(KeyClass::from_type(kind)),
            FetchStatus::Miss | FetchStatus::Wait => {
                counters::record_miss(KeyClass::from_type(kind))
            }
        }
        if outcome.status == FetchStatus::Miss {
            learned_ttl::record_miss(key.name(), now);
        }
        let (retry_at, deadline) = (get_retry_time(&key, now), now + timeout);
        let is_blocked = outcome.status == FetchStatus::Wait
            && timeout > 0
            && waiters::block_client(context, key.name(), BlockedFetch, retry_at, deadline);
        if !is_blocked {
            outcome.reply(context, key.bytes());
        }
        Ok(())
    }
}

struct BlockedFetch;

impl BlockedRequest for BlockedFetch {
    fn poll(&self, context: &Context, name: &Arg, state: WaitState) -> Poll {
        let stop_waiting =
            || Poll::Ready { reply: self.build_timeout_reply(name.as_ref()), reply_bytes: 0 };
        let schedule_retry =
            |retry_at| if state.is_timed_out { stop_waiting() } else { Poll::Pending { retry_at } };
        if !context.can_write() {
            return schedule_retry(state.now + PAUSE_POLL_INTERVAL);
        }
        // In a cluster, a missing key may have migrated with its slot. The client's next fetch gets
        // the redirect, or the error for a key that now has another type.
        let key = context.open_for_write::<Memory>(name).ok();
        let Some(mut key) = key.filter(|key| key.state().is_some() || !context.is_cluster()) else {
            return stop_waiting();
        };
        let outcome = try_fetch(context, &mut key, state.now);
        if outcome.status == FetchStatus::Wait {
            return schedule_retry(get_retry_time(&key, state.now));
        }
        let value = key.bytes().to_vec();
        let reply_bytes = value.len();
        Poll::Ready { reply: Box::new(move |context| outcome.reply(context, &value)), reply_bytes }
    }

    fn build_timeout_reply(&self, _: &[u8]) -> ReplyFn {
        Box::new(|context| FetchOutcome::WAIT.reply(context, &[]))
    }
}

/// When the key's lease expires.
fn get_retry_time(key: &Key<Memory>, now: Millis) -> Millis {
    key.state().and_then(|memory| memory.get_lease_deadline(now)).unwrap_or(now)
}

#[derive(Clone, Copy)]
struct FetchOutcome {
    status: FetchStatus,
    lease: Option<LeaseToken>,
}

impl FetchOutcome {
    const WAIT: Self = Self { status: FetchStatus::Wait, lease: None };

    fn reply(&self, context: &Context, value: &[u8]) {
        context.reply_array(3);
        context.reply_status(self.status.name());
        context.reply_optional(
            matches!(self.status, FetchStatus::Hit | FetchStatus::Stale).then_some(value),
        );
        context.reply_optional(
            self.lease.map(|token| token.to_string()).as_deref().map(str::as_bytes),
        );
    }
}

/// Reads the key for one caller, and grants the lease if that caller should load it.
fn try_fetch(context: &Context, key: &mut Key<Memory>, now: Millis) -> FetchOutcome {
    let settings = settings::get_settings();
    let status = key.state().map_or(FetchStatus::Miss, |memory| memory.get_fetch_status(now));
    let should_load =
        |memory: &Memory| memory.should_load(now, settings.xfetch_beta, fastrand::f64());
    let generate_token = || LeaseToken::new(fastrand::u64(..));
    let mut lease = None;
    match status {
        FetchStatus::Hit | FetchStatus::Stale => key.record_read(now, &settings, |memory| {
            if should_load(memory) {
                memory.grant_lease(*lease.insert(generate_token()), now, settings.lease_ms);
            }
        }),
        // A server that is out of memory cannot store the fill, so it grants no lease.
        FetchStatus::Miss if key.state().is_none() && context.is_out_of_memory() => {}
        FetchStatus::Miss => {
            let mut marker = match key.state() {
                Some(old) if old.kind().is_none() => old.clone(),
                old => Memory::new_tombstone(old.map_or(0, Memory::version), now, 0),
            };
            marker.grant_lease(*lease.insert(generate_token()), now, settings.lease_ms);
            key.store_memory(marker, None);
        }
        FetchStatus::Absent | FetchStatus::Wait => {}
    }
    FetchOutcome { status, lease }
}
