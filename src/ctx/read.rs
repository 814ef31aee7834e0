//! `CTX.TAILGET` and `CTX.CURSOR`.

use agemem_core::cursor::Cursor;
use agemem_core::session::{Chunks, Miss, Session, TailRange};
use agemem_core::{Millis, packed};

use super::compaction::{self, SCRATCH};
use super::params::{AT_CURSOR, LIMIT, parse_limit};
use crate::host::{
    self, Access, Arg, Args, Command, Context, Error, Key, Kind, OwnedString, Param, ReplyFn,
    Result, Spec,
};
use crate::stats::{KeyClass, counters};
use crate::waiters::{self, BlockedRequest, Poll, WaitState};

pub(crate) struct TailGet;

impl Command for TailGet {
    const SPEC: Spec = Spec {
        name: "CTX.TAILGET",
        summary: "Returns the newest entries of a session, with their cursor.",
        complexity: "O(N) in the bytes of the entries returned",
        access: Access::BlockingRead,
        params: &[
            Param::KEY,
            LIMIT,
            AT_CURSOR,
            Param::option("SINCE", "cursor", Kind::Text),
            Param::option("BLOCK", "milliseconds", Kind::Integer),
            Param::new("format", Kind::OneOf(&[Param::flag("PACKED"), Param::flag("COMPRESSED")]))
                .optional(),
        ],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        let (name, limit) = (args.next_arg()?, parse_limit(&mut args)?);
        let mut key = context.open_for_read::<Session>(name)?;
        let mut request = TailRequest { limit, at: None, since: None, format: Format::Array };
        let mut timeout = None;
        while let Some(option) = args.next_option()? {
            match option {
                "CURSOR" => request.at = Some(key.resolve_cursor(args.next_bytes()?)?),
                "SINCE" => request.since = Some(key.resolve_cursor(args.next_bytes()?)?),
                "BLOCK" => timeout = Some(args.next_integer(0..=waiters::MAX_TIMEOUT)?),
                "PACKED" => request.format = Format::Packed,
                _ => request.format = Format::Compressed,
            }
        }
        if let Some(timeout) = timeout {
            if request.since.is_none() {
                return Err(Error::Invalid(format!("BLOCK {timeout} requires SINCE")));
            }
            let deadline = host::get_time() + timeout;
            if timeout > 0
                && request.should_wait(key.get_session())
                && waiters::block_client(context, key.name(), request.clone(), deadline, deadline)
            {
                return Ok(());
            }
        }
        request.reply(context, &mut key);
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Array,
    Packed,
    Compressed,
}

#[derive(Clone)]
struct TailRequest {
    limit: usize,
    at: Option<Cursor>,
    since: Option<Cursor>,
    format: Format,
}

impl TailRequest {
    fn should_wait(&self, session: &Session) -> bool {
        self.since.as_ref().is_some_and(|since| session.has_nothing_after(since))
    }

    fn find_range(&self, session: &Session) -> Result<TailRange, Miss> {
        session.find_range(self.limit, self.at.as_ref(), self.since.as_ref())
    }

    fn reply(&self, context: &Context, key: &mut Key<Session>) {
        let range = self.find_range(key.get_session());
        match range {
            Ok(range) if range.is_partial => counters::record_tail_miss(Miss::Short),
            Ok(_) => counters::record_hit(KeyClass::Session),
            Err(reason) => counters::record_tail_miss(reason),
        }
        match range {
            Ok(range) if self.format == Format::Compressed => {
                reply_chunks(context, key.get_session(), range)
            }
            Ok(range) if !range.is_partial => self.reply_entries(context, key, range),
            _ => context.reply_null(),
        }
    }

    fn reply_entries(&self, context: &Context, key: &mut Key<Session>, range: TailRange) {
        let (scratch, had_raw_copy) = (&mut *SCRATCH.lock(), key.get_session().has_raw_copy());
        key.update_local(|session| {
            session.record_packed_read(range.count, host::get_time(), scratch)
        });
        if !had_raw_copy && key.get_session().has_raw_copy() {
            compaction::schedule_raw_copy_check(context, key);
        }
        let entries = key.get_session().read_packed(range.count, scratch);
        context.reply_array(2 + usize::from(self.since.is_some()));
        reply_cursor(context, key.get_session());
        if self.format == Format::Packed {
            context.reply_bytes(entries);
        } else {
            context.reply_array(range.count);
            for entry in packed::iter_entries(entries).flatten() {
                context.reply_optional(Some(entry).filter(|entry| !entry.is_empty()));
            }
        }
        if self.since.is_some() {
            reply_range_status(context, range);
        }
    }
}

impl BlockedRequest for TailRequest {
    fn poll(&self, context: &Context, name: &Arg, state: WaitState) -> Poll {
        let mut reply_bytes = 0;
        if let Ok(key) = context.open_for_read::<Session>(name) {
            let session = key.get_session();
            if self.should_wait(session) && !state.is_timed_out && !state.was_deleted {
                return Poll::Pending { retry_at: Millis::MAX };
            }
            reply_bytes =
                self.find_range(session).map_or(0, |range| session.count_bytes(range.count));
        }
        Poll::Ready { reply: self.build_timeout_reply(name.as_ref()), reply_bytes }
    }

    fn build_timeout_reply(&self, name: &[u8]) -> ReplyFn {
        // The reply is written from the key itself, which avoids a copy for each waiter.
        let (request, name) = (self.clone(), name.to_vec());
        Box::new(move |context: &Context| match context.open_for_read(&OwnedString::new(&name)) {
            Ok(mut key) => request.reply(context, &mut key),
            Err(error) => context.reply_error(&error),
        })
    }
}

fn reply_chunks(context: &Context, session: &Session, range: TailRange) {
    let scratch = &mut *SCRATCH.lock();
    let Chunks { entry_count, chunks } = session.read_chunks(range, scratch);
    context.reply_array(4);
    reply_cursor(context, session);
    context.reply_integer(entry_count as u64);
    context.reply_array(chunks.len());
    chunks.iter().for_each(|chunk| context.reply_bytes(chunk));
    reply_range_status(context, range);
}

fn reply_range_status(context: &Context, range: TailRange) {
    context.reply_status(if range.is_delta { "delta" } else { "full" });
}

fn reply_cursor(context: &Context, session: &Session) {
    context.reply_optional(session.cursor().map(|cursor| cursor.as_str().as_bytes()));
}

pub(crate) struct GetCursor;

impl Command for GetCursor {
    const SPEC: Spec = Spec {
        name: "CTX.CURSOR",
        summary: "Returns a session's cached cursor.",
        complexity: "O(1)",
        access: Access::Read,
        params: &[Param::KEY],
    };

    fn run(context: &Context, mut args: Args) -> Result<()> {
        reply_cursor(context, context.open_for_read::<Session>(args.next_arg()?)?.get_session());
        Ok(())
    }
}
