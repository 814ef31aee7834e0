//! `AGEMEM.EXTEND`.

use agemem_core::memory::Memory;
use agemem_core::ttl::{MAX_SECS, MemoryAttributes, MemoryType, Policy};

use super::params::{ACCESSES, IMPORTANCE, TTL, TYPE, parse_attribute, round_to_secs};
use crate::host::{Access, Args, Command, Context, Param, Result, Spec};
use crate::{settings, waiters};

pub(crate) struct Extend;

impl Command for Extend {
    const SPEC: Spec = Spec {
        name: "AGEMEM.EXTEND",
        summary: "Extends a memory's TTL as an access does, with new attributes if given.",
        complexity: "O(1)",
        access: Access::Update,
        params: &[Param::KEY, ACCESSES, IMPORTANCE, TYPE, TTL],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        let name = args.next_arg()?;
        let (mut key, now) = (context.open_for_write::<Memory>(name)?, context.get_command_time());
        let current = key
            .get_live_memory(now)
            .map(|memory| (memory.get_attributes(now), memory.fresh_until()));
        let mut attributes =
            current.map_or_else(MemoryAttributes::default, |(attributes, _)| attributes);
        attributes.accesses = attributes.accesses.saturating_add(1);
        let mut policy = settings::get_settings().policy;
        while let Some(option) = args.next_option()? {
            if option == "TTL" {
                let base_secs = args.next_integer(1..=MAX_SECS)?;
                let min_secs = policy.min_secs.min(base_secs);
                policy = Policy { enabled: false, base_secs, min_secs, ..policy };
            } else {
                parse_attribute(option, &mut args, &mut attributes)?;
            }
        }
        match current {
            None => context.reply_null(),
            Some(_) if attributes.kind == MemoryType::Archival => {
                key.invalidate_memory(0, now);
                waiters::signal_write(context, name.as_ref());
                context.reply_null();
            }
            Some((_, old_fresh_until)) => {
                key.update_memory(now, |memory| memory.extend_ttl(now, &policy, &attributes));
                key.update_lfu_counter();
                key.signal_modified();
                key.notify(c"agemem.extend");
                context.reply_array(2);
                for fresh_until in [key.state().map_or(now, Memory::fresh_until), old_fresh_until] {
                    context.reply_integer(round_to_secs(fresh_until.saturating_sub(now)));
                }
            }
        }
        Ok(())
    }
}
