//! `CTX.PROJSET` and `CTX.PROJGET`.

use agemem_core::session::Session;

use super::params::{AT_CURSOR, CURSOR, EX, parse_ttl_option};
use crate::host::{Access, Args, Command, Context, Kind, Param, Result, Spec};
use crate::settings;

const TYPE: Param = Param::new("type", Kind::Text);

pub(crate) struct ProjSet;

impl Command for ProjSet {
    const SPEC: Spec = Spec {
        name: "CTX.PROJSET",
        summary: "Caches data that was derived from a session at a cursor.",
        complexity: "O(1)",
        access: Access::Store,
        params: &[Param::KEY, TYPE, CURSOR, Param::new("payload", Kind::Text), EX],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        let settings = settings::get_settings();
        let (name, kind, cursor, payload) =
            (args.next_arg()?, args.next_bytes()?, args.next_bytes()?, args.next_bytes()?);
        let ttl_secs = parse_ttl_option(args, &settings)?;
        let mut key = context.open_for_write::<Session>(name)?;
        let (cursor, now) = (key.resolve_cursor(cursor)?, context.get_command_time());
        let is_fenced = key.is_fenced(context, cursor.position().epoch, now);
        let (is_stored, changes) =
            key.get_session().plan_projection(kind, cursor, payload, &settings.get_limits())?;
        if !is_fenced && !changes.is_empty() {
            key.commit_changes(context, now + ttl_secs * 1000, changes);
        }
        context.reply_integer((is_stored && !is_fenced).into());
        Ok(())
    }
}

pub(crate) struct ProjGet;

impl Command for ProjGet {
    const SPEC: Spec = Spec {
        name: "CTX.PROJGET",
        summary: "Returns a projection, if the session is still at the cursor it was built from.",
        complexity: "O(1)",
        access: Access::Read,
        params: &[Param::KEY, TYPE, AT_CURSOR],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        let key = context.open_for_read::<Session>(args.next_arg()?)?;
        let mut payload = key.get_session().get_projection(args.next_bytes()?);
        while args.next_option()?.is_some() {
            if Some(&key.resolve_cursor(args.next_bytes()?)?) != key.get_session().cursor() {
                payload = None;
            }
        }
        context.reply_optional(payload);
        Ok(())
    }
}
