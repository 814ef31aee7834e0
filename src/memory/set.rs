//! `AGEMEM.SET` and `AGEMEM.SETABSENT`.

use std::cell::RefCell;

use agemem_core::entry::contains_credential;
use agemem_core::memory::{Condition, Content, Expiry, LeaseToken, Memory, TtlSource, Write};
use agemem_core::ttl::{JitterSequence, MAX_SECS, MemoryType};

use super::params::{
    ACCESSES, AGE, HALFLIFE, IMPORTANCE, TTL, TYPE, VERSION, parse_attribute, round_to_secs,
};
use super::{learned_ttl, pressure};
use crate::host::{Access, Arg, Args, Command, Context, Error, Kind, Param, Result, Spec};
use crate::settings::{self, Settings};
use crate::stats::{KeyClass, counters};
use crate::{fences, waiters};

const EX: Param = Param::option("EX", "seconds", Kind::Integer);
const LEASE: Param = Param::option("LEASE", "token", Kind::Text);

thread_local! {
    static JITTER_SEQUENCE: RefCell<JitterSequence> = RefCell::new(JitterSequence(fastrand::u64(..)));
}

pub(crate) struct Set;

impl Command for Set {
    const SPEC: Spec = Spec {
        name: "AGEMEM.SET",
        summary: "Stores a memory under a computed or explicit TTL.",
        complexity: "O(1)",
        access: Access::Store,
        params: &[
            Param::KEY,
            Param::new("value", Kind::Text),
            IMPORTANCE,
            TYPE,
            ACCESSES,
            AGE,
            HALFLIFE,
            Param::new(
                "expiration",
                Kind::OneOf(&[
                    EX,
                    Param::option("PX", "milliseconds", Kind::Integer),
                    Param::flag("KEEPTTL"),
                    TTL,
                ]),
            )
            .optional(),
            Param::option("JITTER", "fraction", Kind::Number),
            Param::new("condition", Kind::OneOf(&[Param::flag("NX"), Param::flag("XX")]))
                .optional(),
            Param::flag("SLIDING"),
            Param::option("MAXLIFE", "seconds", Kind::Integer),
            Param::option("STALE", "seconds", Kind::Integer),
            VERSION,
            LEASE,
            Param::flag("REFILL"),
        ],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        let settings = settings::get_settings();
        let (name, value) = (args.next_arg()?, args.next_arg()?);
        let request = SetRequest::parse(args, Write::default(), &settings)?;
        if value.as_ref().len() as u64 > settings.max_value_bytes {
            let limit = settings.max_value_bytes;
            return Err(Error::Invalid(format!(
                "value must be at most {limit} bytes (agemem.max-value-bytes), got {} bytes",
                value.as_ref().len()
            )));
        }
        request.apply(context, name, Some(value), &settings)
    }
}

pub(crate) struct SetAbsent;

impl Command for SetAbsent {
    const SPEC: Spec = Spec {
        name: "AGEMEM.SETABSENT",
        summary: "Caches that a key has no value.",
        complexity: "O(1)",
        access: Access::Store,
        params: &[Param::KEY, EX, LEASE],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        let settings = settings::get_settings();
        let name = args.next_arg()?;
        let ttl_source = TtlSource::Exact(settings.absent_secs * 1000);
        let write = Write { content: Content::Absent, ttl_source, ..Write::default() };
        SetRequest::parse(args, write, &settings)?.apply(context, name, None, &settings)
    }
}

struct SetRequest {
    write: Write,
    /// Whether the write follows a miss that had no `TYPE`.
    is_refill: bool,
    /// The value of `TTL`, which replaces the result of the formula.
    given_secs: Option<u64>,
}

impl SetRequest {
    fn parse(mut args: Args, mut write: Write, settings: &Settings) -> Result<Self> {
        let (max_secs, mut is_refill, mut given_secs) = (settings.policy.max_secs, false, None);
        while let Some(option) = args.next_option()? {
            match option {
                "EX" => {
                    write.ttl_source = TtlSource::Exact(args.next_integer(1..=max_secs)? * 1000)
                }
                "PX" => {
                    write.ttl_source = TtlSource::Exact(args.next_integer(1..=max_secs * 1000)?)
                }
                "KEEPTTL" => write.ttl_source = TtlSource::Keep,
                "TTL" => given_secs = Some(args.next_integer(1..=MAX_SECS)?),
                "JITTER" => write.jitter = Some(args.next_number(0.0..=1.0)?),
                "NX" => write.condition = Condition::IfMissing,
                "XX" => write.condition = Condition::IfPresent,
                "SLIDING" => write.sliding = true,
                "MAXLIFE" => write.max_lifetime_secs = Some(args.next_integer(1..=MAX_SECS)?),
                "STALE" => write.stale_period = args.next_integer(0..=max_secs)? * 1000,
                "VERSION" => write.version = Some(args.next_version()?),
                "LEASE" => write.lease = Some(LeaseToken::parse(args.next_bytes()?)),
                "REFILL" => is_refill = true,
                _ => parse_attribute(option, &mut args, &mut write.attributes)?,
            }
        }
        Ok(Self { write, is_refill, given_secs })
    }

    fn apply(
        &self,
        context: &Context,
        name: &Arg,
        value: Option<&Arg>,
        settings: &Settings,
    ) -> Result<()> {
        let (write, policy, now) = (&self.write, &settings.policy, context.get_command_time());
        let mut key = context.open_for_write::<Memory>(name)?;
        if self.is_refill {
            counters::record_refill(KeyClass::from_type(Some(write.attributes.kind)));
        }
        // A tombstone's version does not show that the key was not erased above it.
        let cached_version =
            key.get_live_memory(now).map(Memory::version).filter(|version| *version > 0);
        let is_fenced =
            |version| fences::is_fenced(context, key.name(), version, cached_version, now);
        if !write.is_allowed(key.state(), now) || write.version.is_some_and(is_fenced) {
            context.reply_null();
            return Ok(());
        }
        let ttl_secs = match write.ttl_source {
            _ if write.attributes.kind == MemoryType::Archival => None,
            TtlSource::Exact(_) => Some(0),
            TtlSource::Keep
                if key.get_live_memory(now).is_some_and(|old| old.expiry() == Expiry::Absolute) =>
            {
                Some(0)
            }
            _ if value.is_some_and(|value| contains_credential(value.as_ref())) => {
                counters::COUNTERS.lock().declined_credentials += 1;
                None
            }
            TtlSource::Keep if key.get_live_memory(now).is_some() => Some(0),
            TtlSource::Computed | TtlSource::Keep => {
                let bytes = value.map_or(0, |value| value.as_ref().len());
                let override_secs = self.given_secs.or_else(|| {
                    learned_ttl::record_write(key.name(), now, &write.attributes, bytes, settings)
                });
                pressure::admit_write(
                    override_secs.unwrap_or_else(|| policy.ttl_secs(&write.attributes)),
                    &write.attributes,
                    policy,
                )
            }
        };
        if let Some(ttl_secs) = ttl_secs {
            let random_fraction = JITTER_SEQUENCE.with_borrow_mut(JitterSequence::next_fraction);
            // A read would extend a computed TTL by the server's formula, not by the caller's.
            let ttl_source =
                self.given_secs.map_or(write.ttl_source, |_| TtlSource::Exact(ttl_secs * 1000));
            let write = Write { ttl_source, ..write.clone() };
            let memory = write.build_memory(key.state(), now, policy, ttl_secs, random_fraction);
            let expires_at = memory.fresh_until();
            key.store_memory(memory, value);
            context.reply_array(2);
            context.reply_integer(round_to_secs(expires_at.saturating_sub(now)));
            context.reply_integer(expires_at);
        } else {
            key.invalidate_memory(write.version.unwrap_or(0), now);
            context.reply_null();
        }
        waiters::signal_write(context, name.as_ref());
        Ok(())
    }
}
