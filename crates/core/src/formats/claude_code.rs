//! Transcript lines of Claude Code and the Claude Agent SDK, which wrap Anthropic messages.

use super::{Json, Message, Role, read_content, read_result_content};

const UUID_LENGTH: usize = 36;

pub(super) fn read_item(item: Json, message: &mut Message) -> bool {
    let line_type = item.get_string("type");
    match &*line_type {
        b"assistant" if item.is_true("isApiErrorMessage") => {}
        b"user" | b"assistant" if let Some(inner) = item.get("message") => {
            // A line with `isMeta` is injected context, not the question of a turn.
            if !item.is_true("isMeta") {
                message.set_role(&line_type);
            }
            // Each content block of a response is a line of its own.
            if message.role == Role::Model {
                message.set_response_id(inner.get("id"));
            }
            read_content(inner.get("content"), message);
        }
        // `attachment` is the CLI's own state, and `rendered` is what it sent for that.
        b"attachment" if item.get("attachment").is_some() => {
            for part in item.iter_array("rendered") {
                read_result_content(part.get("content"), message);
            }
        }
        b"system" if item.get_any(&["uuid", "subtype"]).is_some() => {
            match &*item.get_string("subtype") {
                // With this role it opens a turn, which ends every search for a turn's start.
                b"compact_boundary" => (message.role, message.is_compaction) = (Role::User, true),
                b"local_command" => message.add_payload(item.get("content")),
                _ => {}
            }
        }
        // No model receives the remaining lines.
        b"summary" if item.get("leafUuid").is_some() => {}
        b"progress" | b"tag" | b"mode" if item.get("sessionId").is_some() => {}
        b"file-history-snapshot" | b"agent_metadata" => {}
        // Releases of the CLI keep adding bookkeeping lines, such as `api-request-blob`.
        name if name.contains(&b'-') && item.get_string("sessionId").len() == UUID_LENGTH => {}
        _ => return false,
    }
    true
}
