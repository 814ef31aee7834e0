//! What window selection needs to know about an entry.

use std::num::NonZeroU64;

use crate::formats::{Role, parse_message};

/// The role, token estimate and tool-call references of an entry. Parse it once and cache it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EntryInfo {
    estimated_tokens: u32,
    is_instruction: bool,
    pub(super) role: Role,
    pub(super) is_reasoning_item: bool,
    pub(super) continues_response: bool,
    pub(super) response_id: Option<NonZeroU64>,
    pub(super) is_compaction: bool,
    pub(super) requires_alternation: bool,
    pub(super) is_from_agent_loop: bool,
    pub(super) has_calls: bool,
    pub(super) has_signed_reasoning: bool,
    pub(super) call_ids: Box<[u64]>,
    pub(super) result_ids: Box<[u64]>,
}

impl EntryInfo {
    /// Reads an entry in any supported format. Any other bytes, JSON or not, are an entry of an
    /// unknown type.
    pub fn parse(body: &[u8]) -> Self {
        let message = parse_message(body);
        Self {
            estimated_tokens: message.get_tokens(),
            is_instruction: message.is_instruction,
            role: message.role,
            is_reasoning_item: message.is_reasoning_item,
            continues_response: message.continues_response,
            response_id: message.response_id,
            is_compaction: message.is_compaction,
            requires_alternation: message.requires_alternation,
            is_from_agent_loop: message.is_from_agent_loop,
            has_calls: message.has_calls,
            has_signed_reasoning: !message.signed_reasoning_ranges.is_empty(),
            call_ids: message.call_ids.into(),
            result_ids: message.result_ids.into(),
        }
    }

    /// The estimated tokens of what a model receives from the entry.
    #[inline]
    pub fn estimated_tokens(&self) -> u32 {
        self.estimated_tokens
    }

    /// Whether both entries carry the id of one response.
    pub(super) fn shares_response_id(&self, other: &Self) -> bool {
        self.response_id.is_some() && self.response_id == other.response_id
    }

    /// The bytes that this value owns beyond `size_of::<EntryInfo>()`.
    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.call_ids) + size_of_val(&*self.result_ids)
    }

    /// Whether the entry holds a system or developer message.
    pub fn is_instruction(&self) -> bool {
        self.is_instruction
    }
}
