//! LangChain messages, as `message_to_dict`, `dumpd` and `model_dump` write them.

use super::{
    Json, Message, Role, is_claude_provider, openai_responses, read_content, read_result_content,
};

pub(super) fn read_item(item: Json, message: &mut Message) -> bool {
    let (class_name, fields) = match item.get("kwargs") {
        Some(fields) if item.get("lc").is_some() => (item.iter_array("id").last(), fields),
        _ => (item.get("type"), item.get("data").unwrap_or(item)),
    };
    let class_name = class_name.map(Json::decode_string).unwrap_or_default();
    let class_name = class_name.strip_suffix(b"Chunk").unwrap_or(&class_name);
    match class_name.strip_suffix(b"Message").unwrap_or(class_name) {
        b"human" | b"Human" => message.role = Role::User,
        b"ai" | b"AI" => message.role = Role::Model,
        b"system" | b"System" if fields.get("content").is_some() => message.is_instruction = true,
        b"chat" | b"Chat" | b"generic" if fields.get("role").is_some() => {
            message.set_role(&fields.get_string("role"));
        }
        b"tool" | b"Tool" | b"function" | b"Function"
            if fields.get_any(&["content", "tool_call_id"]).is_some() =>
        {
            message.role = Role::Tool;
            message.add_result(fields.get("tool_call_id"));
            let output_type = fields.get_path(&["additional_kwargs", "type"]);
            match output_type.map(Json::decode_string).as_deref() {
                Some(b"computer_call_output") => message.add_media(),
                _ => read_result_content(fields.get("content"), message),
            }
            return true;
        }
        _ => return false,
    }
    message.is_from_agent_loop = true;
    read_message_content(fields, message);
    let extras = fields.get("additional_kwargs");
    if let Some(extras) = extras {
        // With `output_version="v0"`, OpenAI's items are here and not in the content.
        read_content(extras.get("tool_outputs"), message);
        read_result_content(extras.get_path(&["reasoning", "summary"]), message);
        message.add_payload(extras.get("refusal"));
        if !fields.get("content").is_some_and(Json::is_array) {
            message.add_payload(extras.get("reasoning_content"));
        }
    }
    // The provider packages merge adjacent messages of one role.
    message.requires_alternation = false;
    for call in fields.iter_array("tool_calls").chain(fields.iter_array("invalid_tool_calls")) {
        // The content may hold the same call as a provider's block.
        if !message.has_call(call.get("id")) {
            message.add_call(call.get("id"));
            message.add_members(call, &["name", "args"]);
        }
    }
    if !message.has_calls
        && let Some(extras) = extras
    {
        for call in extras.iter_array("tool_calls").chain(extras.get("function_call")) {
            message.add_call(call.get("id"));
            message.add_members(call.get("function").unwrap_or(call), &["name", "arguments"]);
        }
    }
    true
}

/// A standard reasoning block does not say who signed it, so it is read with its message.
fn read_message_content(fields: Json, message: &mut Message) {
    let Some(blocks) = fields.get("content").filter(|content| content.is_array()) else {
        return read_content(fields.get("content"), message);
    };
    let provider = fields.get_path(&["response_metadata", "model_provider"]);
    let is_claude = provider.is_none_or(|name| is_claude_provider(&name.decode_string()));
    for block in blocks.iter_elements() {
        match &*block.get_string("type") {
            b"reasoning" | b"thinking" => {
                let is_signed = block.get("extras").into_iter().chain([block]).any(has_signature);
                let text = block.get_any(&["reasoning", "thinking", "summary"]);
                message.add_reasoning(block, text, is_claude && is_signed);
            }
            _ => read_content(Some(block), message),
        }
    }
}

/// langchain-aws writes an empty signature for the models that sign nothing.
fn has_signature(reasoning: Json) -> bool {
    !reasoning.get_string("signature").is_empty() || reasoning.get("redacted_content").is_some()
}

pub(super) fn read_block(block: Json, message: &mut Message) -> bool {
    let mut nested = message.create_nested();
    match &*block.get_string("type") {
        b"tool_call" | b"invalid_tool_call" | b"server_tool_call" => {
            message.add_call(block.get("id"));
            message.add_reference(block.get_path(&["extras", "caller", "tool_id"]));
            message.add_reference(block.get_path(&["extras", "approval_request_id"]));
            message.add_members(block, &["name", "args"]);
        }
        b"server_tool_result" => {
            // Gemini's code results and OpenAI's tool search results do not name their call.
            let id = block.get("tool_call_id").filter(|id| !id.decode_string().is_empty());
            if id.is_some() && block.get_path(&["extras", "name"]).is_none() {
                message.add_result(id);
            }
            read_result_content(block.get("output"), message);
        }
        b"reasoning_content" if let Some(reasoning) = block.get("reasoning_content") => {
            message.add_reasoning(block, reasoning.get("text"), has_signature(reasoning));
        }
        b"document" if block.get_path(&["document", "source", "bytes"]).is_some() => {
            message.add_media();
        }
        b"non_standard" if let Some(value) = block.get("value") => {
            if *value.get_string("type") == *b"redacted_thinking" {
                message.add_reasoning(block, None, true);
            }
            read_content(Some(value), &mut nested);
        }
        // langchain-openai stores items of the Responses API as blocks, in messages of any role.
        _ if openai_responses::read_item(block, &mut nested) => {}
        _ => return false,
    }
    message.add_block(&nested);
    true
}
