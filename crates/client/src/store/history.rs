//! Reading histories.

use bytes::Bytes;
use tokio_postgres::Row;

use super::{Store, to_bigint};
use crate::model::{EntryBody, Head, Page, PageRange, SessionRef, StoredEntry};
use crate::{Cursor, Error, Result};
use agemem_postgres::BatchRequest;
use agemem_postgres::Record;
use agemem_postgres::{Params, Sql};
use agemem_postgres::{Pool, StatementKind};

/// The maximum number of entries that one statement reads.
const MAX_ENTRIES_PER_READ: usize = 10_000;

/// If the cursor is unchanged, as it usually is, the prepared form calls no function.
const READ_ONE_HEAD_SQL: Sql = Sql {
    text: "select agemem.read_heads(array[$1], array[$2], array[$3], array[$4])",
    prepared_text: Some(
        "select agemem.read_heads(array[$1], array[$2], array[$3], array[$4]) where not exists ( \
        select from agemem.sessions where tenant = $1 and id = $2 and cursor = $4 and not agemem.is_other_owner(owner, $3))",
    ),
};

/// How a session has changed since a known cursor.
pub(crate) enum HeadChange {
    Unchanged,
    /// Only appends followed. It holds the first of their entries, and all if they are few.
    Extended(Head, Vec<EntryBody>),
    /// A rewrite has kept this many entries. It holds the next ones as `Extended` does.
    Edited(Head, u64, Vec<EntryBody>),
    Changed(Head),
}

pub(super) struct HeadRequest {
    session: SessionRef,
    known_cursor: Option<Cursor>,
}

impl BatchRequest for HeadRequest {
    type Response = Result<HeadChange>;
    const MAX_BATCH_SIZE: usize = 512;

    async fn run_batch(
        pool: &Pool,
        requests: &[Self],
    ) -> agemem_postgres::Result<Vec<Self::Response>> {
        let (tenants, ids, owners, known_cursors): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = (requests
            .iter())
        .map(|Self { session, known_cursor }| {
            (
                &*session.key.tenant,
                &*session.key.id,
                session.scope.owner.as_deref(),
                known_cursor.as_ref().map(Cursor::as_str),
            )
        })
        .collect();
        let (sql, params): (_, &Params) = match known_cursors[..] {
            [Some(_)] => (
                READ_ONE_HEAD_SQL,
                params![tenants[0] => TEXT, ids[0] => TEXT, owners[0] => TEXT, known_cursors[0] => TEXT],
            ),
            _ => (
                "select agemem.read_heads($1, $2, $3, $4)".into(),
                params![tenants => TEXT_ARRAY, ids => TEXT_ARRAY, owners => TEXT_ARRAY, known_cursors => TEXT_ARRAY],
            ),
        };
        let rows = pool.run_query(sql, params, StatementKind::Idempotent).await?;

        let mut changes: Vec<_> = requests.iter().map(|_| Ok(HeadChange::Unchanged)).collect();
        for row in &rows {
            let mut record: Record = row.get(0);
            let index = record.read_field::<i32>() as usize;
            let (status, cursor, owner): (Option<&str>, Option<&[u8]>, _) =
                (record.read_field(), record.read_field(), record.read_field());
            let head = match cursor.map(Cursor::parse).transpose() {
                Ok(cursor) => cursor.map(|cursor| Head { cursor, owner }),
                Err(cause) => {
                    changes[index] = Err(cause.into());
                    continue;
                }
            };
            match (status, head, &mut changes[index]) {
                (Some("extended"), Some(head), change) => {
                    *change = Ok(HeadChange::Extended(head, Vec::new()))
                }
                (Some("edited"), Some(head), change) => {
                    *change =
                        Ok(HeadChange::Edited(head, record.read_field::<i32>() as u64, Vec::new()))
                }
                // A session that does not exist has no row to compare the cursor with.
                (_, Some(head), _)
                    if requests[index].known_cursor.as_ref() == Some(&head.cursor) => {}
                (_, Some(head), change) => *change = Ok(HeadChange::Changed(head)),
                (
                    None,
                    None,
                    Ok(HeadChange::Extended(_, entries) | HeadChange::Edited(.., entries)),
                ) => entries.push(decode_entry(&mut record)),
                (_, None, change) => {
                    *change = Err(Error::from_owner_mismatch(ids[index], owners[index]));
                }
            }
        }
        Ok(changes)
    }
}

fn decode_entry(record: &mut Record) -> EntryBody {
    let tokens = record.read_field();
    EntryBody::from_stored(record.read_field::<Option<&[u8]>>().unwrap_or_default(), tokens)
}

/// Decodes an entry's row of `agemem.read_page`.
pub(super) fn decode_stored_entry(row: &Row) -> Result<StoredEntry> {
    Ok(StoredEntry {
        cursor: row.get::<_, &str>(0).parse()?,
        seq: row.get::<_, i64>(1) as u64,
        id: row.get(2),
        tokens: row.get::<_, Option<i32>>(3).map(|tokens| tokens.max(0) as u32),
        pinned: row.get(4),
        created_at: row.get(5),
        body: Bytes::copy_from_slice(row.get(6)),
    })
}

/// An entry that was read by its seq.
pub(crate) struct SelectedEntry {
    pub(crate) seq: u64,
    pub(crate) is_pinned: bool,
    pub(crate) body: EntryBody,
}

/// What [`Store::read_entries`] returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EntrySelection {
    /// The requested entries, with empty bodies.
    TokenCounts,
    Bodies,
    /// The requested entries and all pinned ones, in order of seq.
    BodiesWithPinned,
}

impl Store {
    pub(crate) async fn read_head(&self, session: &SessionRef) -> Result<Head> {
        self.ensure_schema().await?;
        match self
            .head_batcher
            .submit_request(HeadRequest { session: session.clone(), known_cursor: None })
            .await??
        {
            HeadChange::Changed(head)
            | HeadChange::Extended(head, _)
            | HeadChange::Edited(head, ..) => Ok(head),
            HeadChange::Unchanged => Err(Error::Internal("a session has no head".into())),
        }
    }

    pub(crate) async fn read_head_change(
        &self,
        session: &SessionRef,
        known_cursor: &Cursor,
    ) -> Result<HeadChange> {
        self.ensure_schema().await?;
        let request =
            HeadRequest { session: session.clone(), known_cursor: Some(known_cursor.clone()) };
        self.head_batcher.submit_request(request).await?
    }

    /// The session's head, and the `entry_count` entries that precede the newest `skip_count` of the
    /// history at `at`, or else at that head.
    pub(crate) async fn read_tail(
        &self,
        session: &SessionRef,
        at: Option<&Cursor>,
        entry_count: usize,
        skip_count: usize,
    ) -> Result<(Head, Vec<EntryBody>)> {
        let (head, mut entries) = self.read_tail_part(session, at, entry_count, skip_count).await?;
        let at = at.unwrap_or(&head.cursor);
        let entry_count = entry_count.min((at.seq() as usize).saturating_sub(skip_count));
        let (mut older_parts, mut read_count) = (Vec::new(), entries.len());
        while read_count < entry_count {
            let (_, part) = self
                .read_tail_part(
                    session,
                    Some(at),
                    entry_count - read_count,
                    skip_count + read_count,
                )
                .await?;
            if part.is_empty() {
                return Err(Error::Database(format!(
                    "the session {:?} lacks some of its entries",
                    session.key.id
                )));
            }
            read_count += older_parts.push_mut(part).len();
        }
        entries.splice(..0, older_parts.into_iter().rev().flatten());
        Ok((head, entries))
    }

    async fn read_tail_part(
        &self,
        session: &SessionRef,
        at: Option<&Cursor>,
        entry_count: usize,
        skip_count: usize,
    ) -> Result<(Head, Vec<EntryBody>)> {
        let params = params![
            &*session.key.id => TEXT, at.map(Cursor::as_str) => TEXT,
            to_bigint(entry_count.min(MAX_ENTRIES_PER_READ)) => INT8, to_bigint(skip_count) => INT8,
        ];
        let rows = self
            .run_read(
                &session.scope,
                "select * from agemem.read_tail($1, $5, $2, $6, $7, $8)",
                params,
            )
            .await?;
        let head = Head { cursor: rows[0].get::<_, &str>(0).parse()?, owner: rows[0].get(1) };
        Ok((
            head,
            rows[1..].iter().map(|row| EntryBody::from_stored(row.get(3), row.get(2))).collect(),
        ))
    }

    /// The entries with these seqs in the history at `at`.
    pub(crate) async fn read_entries(
        &self,
        session: &SessionRef,
        at: &Cursor,
        seqs: &[i64],
        selection: EntrySelection,
    ) -> Result<Vec<SelectedEntry>> {
        let params = params![
            &*session.key.id => TEXT, at.as_str() => TEXT, seqs => INT8_ARRAY,
            selection != EntrySelection::TokenCounts => BOOL, selection == EntrySelection::BodiesWithPinned => BOOL,
        ];
        let rows = self
            .run_read(
                &session.scope,
                "select agemem.read_entries($1, $5, $2, $6, $7, $8, $9)",
                params,
            )
            .await?;
        let decode_row = |row: &Row| {
            let mut record: Record = row.get(0);
            SelectedEntry {
                seq: record.read_field::<i64>() as u64,
                is_pinned: record.read_field(),
                body: decode_entry(&mut record),
            }
        };
        Ok(rows.iter().map(decode_row).collect())
    }

    /// With `base`, it fails with [`Error::HistoryGone`] unless only appends followed that cursor.
    pub(crate) async fn read_page(
        &self,
        session: &SessionRef,
        range: &PageRange,
        base: Option<&Cursor>,
    ) -> Result<Page> {
        let params = params![
            &*session.key.id => TEXT,
            range.at.as_ref().map(Cursor::as_str) => TEXT, to_bigint(range.after) => INT8, range.before.map(to_bigint) => INT8,
            to_bigint(range.limit.min(MAX_ENTRIES_PER_READ)) => INT8, base.map(Cursor::as_str) => TEXT,
        ];
        let rows = self
            .run_read(
                &session.scope,
                "select * from agemem.read_page($1, $5, $2, $6, $7, $8, $9, $10)",
                params,
            )
            .await?;
        let mut entries = rows[1..].iter().map(decode_stored_entry).collect::<Result<Vec<_>>>()?;
        if range.before.is_some() {
            entries.reverse();
        }
        Ok(Page { cursor: rows[0].get::<_, &str>(0).parse()?, entries })
    }
}
