//! The session data type, and the operations on an open key.

use std::ffi::CStr;

use agemem_core::cursor::Cursor;
use agemem_core::session::{Change, Session, Update};
use agemem_core::{InvalidInput, Millis};
use once_cell::sync::Lazy;

use super::compaction;
use crate::host::{Context, DataType, Key, Result};
use crate::stats::{KeyClass, KeyFootprint, counters};
use crate::{fences, waiters};

impl DataType for Session {
    const NAME: &'static CStr = c"agemem-cx";
    const APPLY_COMMAND: &'static CStr = c"ctx.apply";
    const HAS_BYTES: bool = false;
    const INDEX: usize = 1;

    type Footprint = KeyFootprint;

    fn encode(&self, output: &mut Vec<u8>) {
        self.encode(output);
    }

    fn decode(bytes: &[u8]) -> Result<Self, InvalidInput> {
        Self::decode(bytes)
    }

    fn get_footprint(&self, bytes: usize) -> KeyFootprint {
        KeyFootprint { class: KeyClass::Session, bytes, deadline: self.deadline() }
    }

    fn on_unlink(&self, db: i32, name: &[u8]) {
        counters::record_unlink(name, KeyClass::Session);
        waiters::signal_deletion(db, name);
    }

    fn heap_bytes(&self) -> usize {
        self.heap_bytes()
    }

    fn key_deadline(&self) -> Millis {
        self.deadline()
    }

    fn adopt_deadline(&mut self, deadline: Millis) {
        self.set_deadline(deadline);
    }

    fn iter_buffers(&mut self) -> impl Iterator<Item = &mut Vec<u8>> {
        self.iter_buffers()
    }
}

impl Key<'_, Session> {
    /// The session, or an empty one.
    pub(super) fn get_session(&self) -> &Session {
        static EMPTY: Lazy<Session> = Lazy::new(Session::default);
        self.state().unwrap_or(&EMPTY)
    }

    pub(super) fn parse_cursor(&self, json: &[u8]) -> Result<Cursor> {
        Ok(Cursor::parse_with_hint(json, self.get_session().cursor())?)
    }

    /// As `parse_cursor`, but a partial cursor stands for the cached one that it abbreviates.
    pub(super) fn resolve_cursor(&self, json: &[u8]) -> Result<Cursor> {
        let cursor = self.parse_cursor(json)?;
        let cached = self.get_session().cursor();
        Ok(cached
            .filter(|cached| cursor != **cached && cursor.abbreviates(cached))
            .cloned()
            .unwrap_or(cursor))
    }

    /// Whether a recent `AGEMEM.ERASE` refuses a write with this epoch or row version.
    pub(super) fn is_fenced(&self, context: &Context, version: u64, now: Millis) -> bool {
        fences::is_fenced(context, self.name(), version, self.get_session().get_min_version(), now)
    }

    /// Applies the changes and sets the deadline, here and on replicas.
    pub(super) fn commit_changes(
        &mut self,
        context: &Context,
        deadline: Millis,
        changes: Vec<Change>,
    ) {
        self.apply_update(context, &Update { deadline, changes });
    }

    pub(super) fn apply_update(&mut self, context: &Context, update: &Update) {
        let had_backlog = self.get_session().has_compression_backlog();
        if self.state().is_some() {
            self.update(|session| session.apply(update));
        } else {
            let mut session = Session::default();
            session.apply(update);
            self.set_value(session, &[]);
        }
        if !had_backlog && self.get_session().has_compression_backlog() {
            compaction::schedule_compression(context, self);
        }
        self.set_lfu_counter(agemem_core::pressure::SESSION_FREQUENCY);
        self.replicate(|output| update.encode(output), None);
        self.signal_modified();
        self.notify(match update.changes.last() {
            Some(Change::Projection { .. }) => c"ctx.projection",
            Some(Change::Row { .. }) => c"ctx.row",
            _ => c"ctx.tail",
        });
        waiters::signal_write(context, self.name());
    }
}
