//! The scope of a client. Every statement and every cached read takes one.

use std::sync::Arc;
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::names::{ScopedId, check_name};
use crate::{Error, Result};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Scope {
    /// Empty for none.
    pub(crate) tenant: Arc<str>,
    /// `None` for the whole tenant.
    pub(crate) owner: Option<Arc<str>>,
    /// Empty for the default kind.
    pub(crate) kind: Arc<str>,
    /// When a call of many writes began, on the server's clock. An erasure of the owner or the
    /// tenant since then ends it.
    pub(crate) started_at: Option<SystemTime>,
}

impl Scope {
    /// The scope of `owner` within this one. `None` leaves it as it is.
    pub(crate) fn narrow_to(&self, owner: Option<&str>) -> Result<Self> {
        let Some(owner) = owner else { return Ok(self.clone()) };
        check_name("owner", owner)?;
        match &self.owner {
            None => Ok(Self { owner: Some(owner.into()), ..self.clone() }),
            Some(current) if **current == *owner => Ok(self.clone()),
            Some(current) => Err(Error::OwnerMismatch(format!(
                "owner={owner:?} is outside the scope of owner={current:?}"
            ))),
        }
    }

    /// Whether data with this owner is in the scope.
    pub(crate) fn contains_owner(&self, stored_owner: Option<&str>) -> bool {
        self.owner.as_deref().is_none_or(|owner| stored_owner == Some(owner))
    }

    /// Refuses `call` in an owner's scope.
    pub(crate) fn check_spans_owners(&self, call: &str) -> Result<()> {
        self.owner.as_ref().map_or(Ok(()), |owner| {
            Err(Error::OwnerMismatch(format!(
                "{call} spans owners, and is refused in the scope of owner={owner:?}"
            )))
        })
    }

    /// Validates `id`, which `parameter` names in the error.
    pub(crate) fn qualify_id(&self, parameter: &str, id: &str) -> Result<ScopedId> {
        check_name(parameter, id)?;
        Ok(ScopedId { tenant: self.tenant.clone(), id: id.into() })
    }

    /// The start of the ids of the values that `get_or_load` caches in this scope.
    pub(crate) fn format_loaded_prefix(&self) -> String {
        self.owner.as_ref().map_or_default(|owner| {
            let digest = Sha256::digest(owner.as_bytes());
            let (hash, _) = digest.split_first_chunk().expect("a digest has 32 bytes");
            format!("owner:{:032x}:", u128::from_be_bytes(*hash))
        })
    }

    pub(crate) fn qualify_loaded_key(&self, key: &str) -> Result<ScopedId> {
        check_name("key", key)?;
        let hash = key
            .strip_prefix("owner:")
            .and_then(|rest| rest.split_once(':'))
            .map_or("", |(hash, _)| hash);
        if self.owner.is_none()
            && hash.len() == 32
            && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            return Err(Error::Invalid("a key that starts with owner:<32 hexadecimal digits>: is reserved for owners' scopes".into()));
        }
        Ok(ScopedId { tenant: self.tenant.clone(), id: (self.format_loaded_prefix() + key).into() })
    }
}
