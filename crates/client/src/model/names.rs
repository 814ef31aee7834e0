//! Ids, owners and tenants.

use std::sync::Arc;

use crate::Result;
use crate::error::ensure_valid;

const MAX_NAME_BYTES: usize = 512;

/// Validates an id, an owner or a tenant. `parameter` names it in the error.
pub(crate) fn check_name(parameter: &str, name: &str) -> Result<()> {
    let length = name.len();
    ensure_valid!(
        (1..=MAX_NAME_BYTES).contains(&length),
        "{parameter} must be 1 to {MAX_NAME_BYTES} bytes long, but has {length}"
    );
    check_text(parameter, Some(name))
}

pub(crate) fn check_optional_name(parameter: &str, name: Option<&str>) -> Result<()> {
    name.map_or(Ok(()), |name| check_name(parameter, name))
}

/// Validates a value that Postgres receives as `text`.
pub(crate) fn check_text(parameter: &str, text: Option<&str>) -> Result<()> {
    ensure_valid!(text.is_none_or(|text| !text.contains('\0')), "{parameter} must not contain NUL");
    Ok(())
}

/// A new id. Later ones sort higher, which keeps indexes compact.
pub(crate) fn generate_id() -> String {
    uuid::Uuid::now_v7().simple().encode_lower(&mut uuid::Uuid::encode_buffer()).to_owned()
}

/// An id within its tenant, which is empty for none.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ScopedId {
    pub(crate) tenant: Arc<str>,
    pub(crate) id: Arc<str>,
}
