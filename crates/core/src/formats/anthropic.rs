//! Content blocks of the Anthropic Messages API.

use super::{Json, Message, read_result_content};

pub(super) fn read_block(block: Json, message: &mut Message) -> bool {
    match &*block.get_string("type") {
        b"thinking" => {
            let is_signed = !block.get_string("signature").is_empty();
            message.add_reasoning(block, block.get("thinking"), is_signed);
        }
        b"redacted_thinking" => message.add_reasoning(block, None, true),
        b"document" if let Some(source) = block.get("source") => {
            message.add_members(block, &["title", "context"]);
            match &*source.get_string("type") {
                b"text" => message.add_payload(source.get("data")),
                b"content" => read_result_content(source.get("content"), message),
                _ => message.add_media(),
            }
        }
        b"compaction" => message.add_payload(block.get("content")),
        name if name.ends_with(b"tool_use") => {
            message.add_call(block.get("id"));
            // A call made from code execution requires that `server_tool_use` block.
            message.add_reference(block.get_path(&["caller", "tool_id"]));
            // LangChain leaves a streamed input in `partial_json`.
            message.add_members(block, &["name", "input", "partial_json"]);
        }
        name if name.ends_with(b"tool_result") && block.get("tool_use_id").is_some() => {
            message.add_result(block.get("tool_use_id"));
            read_result_content(block.get("content"), message);
        }
        _ => return false,
    }
    true
}
