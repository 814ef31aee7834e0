//! `Content` of the Gemini API, in the REST API's camelCase and the Python SDK's snake_case.
//!
//! Thought signatures are never marked for removal: Gemini rejects a function call of the current
//! turn that lacks its signature.

use super::{Json, Message, Role, unknown};

pub(super) fn read_item(item: Json, message: &mut Message) -> bool {
    let Some(parts) = item.get("parts").filter(|parts| parts.is_array()) else { return false };
    let role = item.get_string("role");
    // The role is optional and defaults to the user, but other data may have `parts` too.
    if role.is_empty() && item.iter_members().count() > 1 {
        return false;
    }
    message.set_role(if role.is_empty() { b"user" } else { &role });
    parts.iter_elements().for_each(|part| read_part(part, message));
    // A streamed response is stored as consecutive model contents.
    message.continues_response = message.role == Role::Model && message.has_calls;
    true
}

fn read_part(part: Json, message: &mut Message) {
    if part.is_string() {
        message.add_payload(Some(part));
    }
    for (key, value) in part.iter_members() {
        match &*key {
            b"text" => message.add_payload(Some(value)),
            // Ids are optional on both sides, and responses directly follow their calls.
            b"functionCall" | b"function_call" => {
                message.add_call(None);
                message.add_members(value, &["name", "args"]);
            }
            b"functionResponse" | b"function_response" => {
                message.add_result(None);
                message.add_members(value, &["name", "response"]);
                value.iter_array("parts").for_each(|_| message.add_media());
            }
            // The server runs these tools, and both parts are in model contents.
            b"toolCall" | b"tool_call" => {
                message.add_call(value.get("id"));
                message.add_payload(value.get("args"));
            }
            b"toolResponse" | b"tool_response" => {
                value.get("id").inspect(|id| message.add_result(Some(*id)));
                message.add_payload(value.get("response"));
            }
            b"inlineData" | b"inline_data" | b"fileData" | b"file_data" => message.add_media(),
            b"thought" | b"thoughtSignature" | b"thought_signature" => {}
            b"mediaResolution" | b"media_resolution" | b"mediaProcessing" | b"media_processing" => {
            }
            name if name.ends_with(b"etadata") => {}
            _ => unknown::read_value(value, message),
        }
    }
}
