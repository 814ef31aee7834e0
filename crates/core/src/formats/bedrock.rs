//! Content blocks of the Amazon Bedrock Converse API. A block has no `type`: its one key names it.

use super::{Json, Message, read_result_content};

pub(super) fn read_block(block: Json, message: &mut Message) -> bool {
    let mut members = block.iter_members();
    let (Some((key, value)), None) = (members.next(), members.next()) else { return false };
    match &*key {
        b"text" | b"json" => message.add_payload(Some(value)),
        b"toolUse" => {
            message.add_call(value.get("toolUseId"));
            message.add_members(value, &["name", "input"]);
        }
        b"toolResult" => {
            message.add_result(value.get("toolUseId"));
            read_result_content(value.get("content"), message);
        }
        b"reasoningContent" => {
            let signature = value.get_path(&["reasoningText", "signature"]);
            let is_signed = signature.or(value.get("redactedContent")).is_some();
            message.add_reasoning(block, value.get_path(&["reasoningText", "text"]), is_signed);
        }
        b"image" | b"video" | b"audio" | b"document" if let Some(source) = value.get("source") => {
            match source.get_any(&["text", "content"]) {
                Some(text) => read_result_content(Some(text), message),
                None => message.add_media(),
            }
        }
        b"citationsContent" => read_result_content(value.get("content"), message),
        b"guardContent" => match value.get("text") {
            Some(guarded) => message.add_payload(guarded.get("text")),
            None => message.add_media(),
        },
        b"cachePoint" => {}
        _ => return false,
    }
    message.requires_alternation = true;
    true
}
