//! Message formats: what an entry is to a model, whichever provider or framework wrote it.
//!
//! Each format has `read_item` for whole entries, `read_block` for content blocks, or both. They
//! return false, and record nothing, for a value of another format. Blocks are dispatched apart from
//! items because frameworks embed providers' blocks in their own messages. Only members that a format
//! defines are interpreted, never a tool's payload.

mod anthropic;
mod bedrock;
mod claude_code;
mod gemini;
mod json;
mod langchain;
mod message;
mod openai_chat;
mod openai_responses;
mod openclaw;
mod pydantic_ai;
mod unknown;
mod vercel_ai;

use std::ops::Range;

use json::{Document, Json};
pub(crate) use message::{ANONYMOUS_CALL_ID, Message, Role};

type Reader = fn(Json, &mut Message) -> bool;

/// Wrappers come before the formats that they could be mistaken for.
const ITEM_READERS: [Reader; 8] = [
    claude_code::read_item,
    openclaw::read_item,
    langchain::read_item,
    pydantic_ai::read_item,
    vercel_ai::read_item,
    gemini::read_item,
    openai_responses::read_item,
    openai_chat::read_item,
];

const BLOCK_READERS: [Reader; 6] = [
    openai_chat::read_block,
    openclaw::read_block,
    anthropic::read_block,
    vercel_ai::read_block,
    langchain::read_block,
    bedrock::read_block,
];

/// Content nested deeper than this is counted as plain JSON, which bounds the recursion.
const MAX_CONTENT_DEPTH: u32 = 16;

/// Reads an entry. Any bytes are accepted.
pub(crate) fn parse_message(body: &[u8]) -> Message {
    let mut message = Message::default();
    match Document::parse(body) {
        Some(document) => {
            let item = document.get_root();
            if !ITEM_READERS.iter().any(|read| read(item, &mut message)) {
                unknown::read_value(item, &mut message);
            }
        }
        None => message.add_opaque_bytes(body.len()),
    }
    message.finish();
    message
}

/// Reads a string, a content block, or an array of either.
fn read_content(content: Option<Json>, message: &mut Message) {
    let Some(content) = content else { return };
    if message.content_depth == MAX_CONTENT_DEPTH {
        return message.add_payload(Some(content));
    }
    message.content_depth += 1;
    if content.is_array() {
        content.iter_elements().for_each(|block| read_content(Some(block), message));
    } else if !content.is_object() {
        message.add_payload(Some(content));
    } else if !BLOCK_READERS.iter().any(|read| read(content, message)) {
        unknown::read_value(content, message);
    }
    message.content_depth -= 1;
}

/// Reads the content of a tool result. It is counted, but calls and reasoning in it are only data.
fn read_result_content(content: Option<Json>, message: &mut Message) {
    let mut nested = message.create_nested();
    read_content(content, &mut nested);
    message.add_cost_of(&nested);
}

/// Whether a provider, API or model name refers to Claude, whose reasoning is bound to its prefix.
fn is_claude_provider(name: &[u8]) -> bool {
    let name = name.to_ascii_lowercase();
    ["anthropic", "bedrock", "claude"]
        .iter()
        .any(|keyword| name.windows(keyword.len()).any(|part| part == keyword.as_bytes()))
}

/// Returns `body` without the reasoning blocks that are bound to a prefix, or `None` if the entry
/// holds nothing else. All other bytes are unchanged.
pub fn remove_signed_reasoning(body: &[u8]) -> Option<Vec<u8>> {
    let mut message = parse_message(body);
    if message.holds_only_signed_reasoning() {
        return None;
    }
    message.signed_reasoning_ranges.sort_by_key(|range| range.start);
    let mut output = Vec::with_capacity(body.len());
    let mut offset = 0;
    for Range { start, end } in message.signed_reasoning_ranges {
        output.extend_from_slice(&body[offset.min(start)..start]);
        if output.trim_ascii_end().ends_with(b":") {
            // The block is a member's whole value.
            output.extend_from_slice(b"[]");
            offset = end;
            continue;
        }
        // An array element is removed with the comma after it or, if it is last, the one before.
        offset = match body[end..].trim_ascii_start() {
            [b',', rest @ ..] => body.len() - rest.len(),
            _ => {
                if let [before @ .., b','] = output.trim_ascii_end() {
                    output.truncate(before.len());
                }
                end
            }
        };
    }
    output.extend_from_slice(&body[offset..]);
    Some(output)
}
