//! Removing checkpoints from a log.

use agemem_core::checkpoint::{Removal, rebuild_log, start_empty_segment};

use super::log::{CheckpointLog, convert_error};
use super::queue::to_entries;
use crate::store::ReplaceMode;
use crate::{Cursor, Error, Result};

impl CheckpointLog {
    /// Removes checkpoints, with every value that only they used, in one transaction. That does not
    /// count as activity. `delta_channels` are those whose value the ancestors' writes determine.
    pub async fn remove_checkpoints(
        &self,
        removal: &Removal,
        delta_channels: &[String],
    ) -> Result<()> {
        let rebuild = |loaded: &super::log::LoadedIndex| {
            Ok((rebuild_log(&loaded.index, removal, delta_channels)?, loaded.cursor.clone()))
        };
        loop {
            let (Some((records, keeps_latest)), cursor) = self.query_whole_log(rebuild).await?
            else {
                return Ok(());
            };
            // Records that follow the latest checkpoint depend on it.
            if self.replace_log(&cursor, records, Some(&cursor)).await?
                || (keeps_latest && self.rewrite_under_writes(removal, delta_channels).await?)
            {
                return Ok(());
            }
        }
    }

    /// Ends the segment first. Later records then refer to nothing before them, and can stay.
    async fn rewrite_under_writes(
        &self,
        removal: &Removal,
        delta_channels: &[String],
    ) -> Result<bool> {
        let mut slot = self.state.loaded.lock().await;
        let sealed = loop {
            self.refresh_index(&mut slot, usize::MAX).await?;
            let Some(loaded) =
                slot.take_if(|loaded| loaded.is_complete() && loaded.cursor.seq() > 0)
            else {
                return Ok(false);
            };
            let entries = to_entries(start_empty_segment(&loaded.index).into_records());
            match self.session.append_at(&loaded.cursor, entries).await {
                Err(Error::Conflict { .. }) => *slot = Some(loaded),
                result => break result.map(|_| loaded)?,
            }
        };
        drop(slot);
        match rebuild_log(&sealed.index, removal, delta_channels)
            .map_err(|error| convert_error(error, &sealed.cursor))?
        {
            Some((records, true)) => self.replace_log(&sealed.cursor, records, None).await,
            rebuilt => Ok(rebuilt.is_none()),
        }
    }

    /// Returns false after a conflict.
    async fn replace_log(
        &self,
        upto: &Cursor,
        records: Vec<Vec<u8>>,
        expected: Option<&Cursor>,
    ) -> Result<bool> {
        match self
            .session
            .replace_prefix(upto, to_entries(records), ReplaceMode::Maintenance(expected))
            .await
        {
            Err(Error::Conflict { .. }) => Ok(false),
            result => result.map(|_| true),
        }
    }
}
