//! Accesses of memories that Postgres does not know of yet. They only affect TTLs, so a batch whose
//! outcome is unknown is dropped rather than counted twice.

use parking_lot::Mutex;

use crate::model::ScopedId;
use crate::store::Store;
use crate::{Error, Result};

const BATCH_SIZE: usize = 1000;
const MAX_PENDING_COUNTS: usize = 200_000;

#[derive(Default)]
pub(crate) struct AccessCounts(Mutex<foldhash::HashMap<ScopedId, u64>>);

impl AccessCounts {
    /// Adds to a memory's access count, and returns how much of it Postgres does not know of yet.
    pub(crate) fn add_accesses(&self, key: &ScopedId, count: u64) -> u64 {
        let mut counts = self.0.lock();
        if let Some(pending_count) = counts.get_mut(key) {
            *pending_count += count;
            return *pending_count;
        }
        if counts.len() < MAX_PENDING_COUNTS {
            counts.insert(key.clone(), count);
        }
        count
    }

    pub(crate) fn remove_count(&self, key: &ScopedId) {
        self.0.lock().remove(key);
    }

    pub(crate) async fn flush_counts(&self, store: &Store) -> Result<()> {
        let counts: Vec<_> = std::mem::take(&mut *self.0.lock()).into_iter().collect();
        for (index, batch) in counts.chunks(BATCH_SIZE).enumerate() {
            store.add_access_counts(batch).await.inspect_err(|error| {
                if matches!(error, Error::Unavailable(_) | Error::Overloaded) {
                    let unsent = &counts[index * BATCH_SIZE..];
                    unsent.iter().for_each(|(key, count)| _ = self.add_accesses(key, *count));
                }
            })?;
        }
        Ok(())
    }
}
