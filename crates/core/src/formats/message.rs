//! The format-independent description of an entry, which the format readers fill in.

use std::num::NonZeroU64;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::json::Json;
use crate::tokens::{COST_PER_TOKEN, TextCost};

/// The tokens of an image, an audio clip, a video or a file, whatever its size.
const MEDIA_TOKENS: u64 = 1000;

/// The tokens that delimit a message and name its role.
const FRAMING_TOKENS: u64 = 3;

/// The call id of a result that names no call. It answers the nearest call in its turn.
pub(crate) const ANONYMOUS_CALL_ID: u64 = 0;

/// The part that an entry plays in a conversation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// A user message without tool results. It opens a turn.
    User,
    /// Output of a model.
    Model,
    /// Tool results, under whichever role the format sends them.
    Tool,
    /// An instruction, a metadata line, or an entry of an unknown type.
    #[default]
    Other,
}

#[derive(Default)]
pub(crate) struct Message {
    pub(crate) role: Role,
    /// It holds a system or developer prompt.
    pub(crate) is_instruction: bool,
    /// It is a reasoning item, which the rest of its response requires.
    pub(crate) is_reasoning_item: bool,
    /// It is part of the same response as a model entry just before it.
    pub(crate) continues_response: bool,
    /// A hash of the id that the entries of its response share. Tool results may lie between them.
    pub(crate) response_id: Option<NonZeroU64>,
    /// It marks where a summary replaced the entries before it. No model receives the marker.
    pub(crate) is_compaction: bool,
    /// Its provider rejects two adjacent messages of one role.
    pub(crate) requires_alternation: bool,
    /// A framework wrote it that reads a history once and then runs its own tool loop.
    pub(crate) is_from_agent_loop: bool,
    /// It makes a tool call, with or without an id, that it does not answer itself.
    pub(crate) has_calls: bool,
    /// Hashes of the ids of its calls, sorted by [`finish`](Self::finish).
    pub(crate) call_ids: Vec<u64>,
    /// Hashes of the ids of the calls that it answers or refers to.
    pub(crate) result_ids: Vec<u64>,
    /// The byte ranges of the reasoning blocks that are bound to a prefix.
    pub(crate) signed_reasoning_ranges: Vec<Range<usize>>,
    pub(super) content_depth: u32,
    cost: u64,
    signed_reasoning_cost: u64,
}

fn hash_id(id: Json) -> u64 {
    xxh3_64(&id.decode_string())
}

impl Message {
    pub(crate) fn get_tokens(&self) -> u32 {
        let is_message = self.role != Role::Other || self.is_instruction;
        let framing_tokens = if is_message && !self.is_compaction { FRAMING_TOKENS } else { 0 };
        u32::try_from(self.cost.div_ceil(COST_PER_TOKEN) + framing_tokens).unwrap_or(u32::MAX)
    }

    /// An empty message for content that is nested in this one.
    pub(super) fn create_nested(&self) -> Self {
        Self { content_depth: self.content_depth, ..Self::default() }
    }

    pub(super) fn holds_only_signed_reasoning(&self) -> bool {
        !self.signed_reasoning_ranges.is_empty()
            && self.cost == self.signed_reasoning_cost
            && !self.has_calls
    }

    /// Sets the role from any format's name for it.
    pub(super) fn set_role(&mut self, name: &[u8]) {
        match name {
            b"user" | b"human" => self.role = Role::User,
            b"assistant" | b"model" | b"ai" => self.role = Role::Model,
            b"tool" | b"function" | b"toolResult" => self.role = Role::Tool,
            b"system" | b"developer" => self.is_instruction = true,
            _ => {}
        }
    }

    pub(super) fn set_response_id(&mut self, id: Option<Json>) {
        self.response_id = id.map(hash_id).and_then(NonZeroU64::new);
    }

    pub(super) fn add_call(&mut self, id: Option<Json>) {
        self.has_calls = true;
        self.call_ids.extend(id.map(hash_id));
    }

    pub(super) fn has_call(&self, id: Option<Json>) -> bool {
        id.is_some_and(|id| self.call_ids.contains(&hash_id(id)))
    }

    pub(super) fn add_result(&mut self, id: Option<Json>) {
        self.result_ids.push(id.map_or(ANONYMOUS_CALL_ID, hash_id));
    }

    /// Records that the entry requires the call `id`, if there is one. It does not answer the call.
    pub(super) fn add_reference(&mut self, id: Option<Json>) {
        self.result_ids.extend(id.map(hash_id).filter(|id| !self.call_ids.contains(id)));
    }

    /// Counts a string as its text, and any other value as compact JSON.
    pub(super) fn add_payload(&mut self, payload: Option<Json>) {
        let Some(payload) = payload else { return };
        let is_container = |value: Json| value.is_object() || value.is_array();
        let mut cost = TextCost::new();
        for value in payload.iter_subtree() {
            let is_quoted = is_container(payload) && value.is_string();
            if is_quoted {
                cost.add_char('"'.into());
            }
            value.add_text_to(&mut cost);
            let delimiters = match () {
                () if is_quoted => "\",",
                () if is_container(value) => "{}",
                () if is_container(payload) => ",",
                () => "",
            };
            delimiters.bytes().for_each(|byte| cost.add_char(byte.into()));
        }
        self.cost += cost.get_total();
    }

    /// Counts the members `keys` of `object` as payloads.
    pub(super) fn add_members(&mut self, object: Json, keys: &[&str]) {
        keys.iter().for_each(|key| self.add_payload(object.get(key)));
    }

    pub(super) fn add_media(&mut self) {
        self.cost += MEDIA_TOKENS * COST_PER_TOKEN;
    }

    /// Counts content that cannot be read, at four bytes a token.
    pub(super) fn add_opaque_bytes(&mut self, byte_count: usize) {
        self.cost += byte_count as u64 * COST_PER_TOKEN / 4;
    }

    /// Counts encrypted text that the provider decrypts for the model, by its size before base64.
    pub(super) fn add_ciphertext(&mut self, ciphertext: Option<Json>) {
        let char_count = ciphertext.map_or(0, |text| text.iter_code_points().count());
        self.add_opaque_bytes(char_count / 4 * 3);
    }

    pub(super) fn add_cost_of(&mut self, other: &Self) {
        self.cost += other.cost;
    }

    /// Adds the cost of a `block`, and those of its calls and results that have an id.
    pub(super) fn add_block(&mut self, block: &Self) {
        self.add_cost_of(block);
        self.has_calls |= !block.call_ids.is_empty();
        self.call_ids.extend(&block.call_ids);
        self.result_ids.extend(block.result_ids.iter().filter(|id| **id != ANONYMOUS_CALL_ID));
    }

    /// Counts the `text` of a reasoning `block`. `is_signed` means that it is bound to its prefix.
    pub(super) fn add_reasoning(&mut self, block: Json, text: Option<Json>, is_signed: bool) {
        let previous_cost = self.cost;
        self.add_payload(text);
        if is_signed {
            self.signed_reasoning_cost += self.cost - previous_cost;
            self.signed_reasoning_ranges.push(block.get_range());
        }
    }

    /// Marks everything counted so far as one signed reasoning `item`.
    pub(super) fn mark_as_signed_reasoning(&mut self, item: Json) {
        self.signed_reasoning_cost = self.cost;
        self.signed_reasoning_ranges = vec![item.get_range()];
    }

    pub(super) fn finish(&mut self) {
        if self.role == Role::User && !self.result_ids.is_empty() {
            self.role = Role::Tool;
        }
        self.call_ids.sort_unstable();
        // A provider-executed tool has its call and its result in one entry.
        if !self.call_ids.is_empty() && !self.result_ids.is_empty() {
            self.result_ids.sort_unstable();
            let result_ids = self.result_ids.clone();
            self.result_ids.retain(|id| self.call_ids.binary_search(id).is_err());
            self.call_ids.retain(|id| result_ids.binary_search(id).is_err());
            self.has_calls = !self.call_ids.is_empty();
        }
    }
}
