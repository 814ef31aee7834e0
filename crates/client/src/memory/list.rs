//! Listing and searching memories, from Postgres. None of it counts an access.

use crate::error::ensure_valid;
use crate::metrics::Operation;
use crate::model::{Memory, MemoryFilter, PrefixFilter, StoredMemory, check_name};
use crate::{Client, Result};

/// The part of a query that is searched for.
const MAX_QUERY_BYTES: usize = 10_000;

impl Client {
    /// The memories that pass `filter`, in its order.
    pub async fn list(&self, filter: &MemoryFilter) -> Result<Vec<Memory>> {
        let _timer = self.shared.metrics.start_timer(Operation::List);
        filter.validate_fields()?;
        let scope = self.scope.narrow_to(filter.owner.as_deref())?;
        let stored = self.shared.store.list_memories(&scope, filter, false).await?;
        Ok(stored.into_iter().map(StoredMemory::into_listed).collect())
    }

    /// The distinct starts of memory ids, in order: each is `filter.prefix` and what follows it up
    /// to and with the first `delimiter`. Ids without that delimiter are left out.
    pub async fn list_memory_prefixes(
        &self,
        delimiter: &str,
        filter: &PrefixFilter,
    ) -> Result<Vec<String>> {
        let _timer = self.shared.metrics.start_timer(Operation::List);
        check_name("delimiter", delimiter)?;
        filter.validate_fields()?;
        let scope = self.scope.narrow_to(filter.owner.as_deref())?;
        self.shared.store.list_memory_prefixes(&scope, delimiter, filter).await
    }

    /// The memories that share a word with `query`: by BM25, and then by importance, use and decay.
    /// Operators and punctuation in `query` are text.
    pub async fn search_memories(&self, query: &str, filter: &MemoryFilter) -> Result<Vec<Memory>> {
        let _timer = self.shared.metrics.start_timer(Operation::Search);
        filter.validate_fields()?;
        let scope = self.scope.narrow_to(filter.owner.as_deref())?;
        ensure_valid!(
            filter.after.is_none(),
            "a search does not accept after: page it with offset"
        );
        let query = query[..query.floor_char_boundary(MAX_QUERY_BYTES)].replace('\0', " ");
        self.shared.store.search_memories(&scope, &query, filter).await
    }
}
