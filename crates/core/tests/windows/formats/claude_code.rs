//! Claude Code transcripts, in which each content block of a response is a line.

use std::fmt::Display;

use serde_json::{Value, json};

use super::{Format, Validation, anthropic, get_elements};
use crate::conversation::Event;

pub(crate) const FORMAT: Format = Format { encode_event, validate_input };

const SESSION_ID: &str = "869243b1-9407-4ef1-85e4-59bb9e6c31b1";

fn encode_line(message: Value) -> Value {
    json!({"type": message["role"], "uuid": "u", "sessionId": SESSION_ID, "message": message})
}

fn encode_block(response_id: impl Display, block: Value) -> Value {
    encode_line(
        json!({"id": format!("msg_{response_id}"), "role": "assistant", "content": [block]}),
    )
}

/// The CLI runs a call while the response streams, so each later call follows a result.
fn encode_event(event: &Event) -> Vec<Value> {
    match event {
        Event::Instruction(_) => vec![json!({"type": "atis-latch", "sessionId": SESSION_ID})],
        Event::Reminder(text) => vec![json!({
            "type": "attachment",
            "attachment": {"type": "date"},
            "rendered": [{"content": text}],
        })],
        Event::User(text) => vec![encode_line(json!({"role": "user", "content": text}))],
        Event::Response(response) => {
            let mut response = response.clone();
            response.calls.truncate(1);
            let blocks = anthropic::encode_blocks(&response).into_iter();
            blocks.map(|block| encode_block(response.id, block)).collect()
        }
        Event::Results(calls, text) => (calls.iter())
            .flat_map(|call| {
                let block = json!({"type": "tool_use", "id": call.id, "name": "f", "input": {}});
                let result = anthropic::encode_result(&call.id, text);
                [
                    encode_block(call.id.split('_').nth(1).unwrap(), block),
                    encode_line(json!({"role": "user", "content": [result]})),
                ]
            })
            .skip(1)
            .collect(),
        Event::Metadata => vec![json!({"type": "last-prompt", "sessionId": SESSION_ID})],
    }
}

/// Consecutive lines of one role are one Anthropic message.
fn validate_input(lines: &[&Value]) -> Validation {
    // An `api-request-blob` line has a `message` too.
    let is_sent = |line: &&&Value| {
        line["type"] == line["message"]["role"] && line["isApiErrorMessage"] != true
    };
    let messages: Vec<_> = lines.iter().filter(is_sent).map(|line| &line["message"]).collect();
    let merged: Vec<_> = (messages.chunk_by(|message, next| message["role"] == next["role"]))
        .map(|run| {
            let blocks: Vec<_> =
                run.iter().flat_map(|message| get_elements(&message["content"])).collect();
            json!({"role": run[0]["role"], "content": blocks})
        })
        .collect();
    ensure!(!merged.is_empty(), "there is no message");
    anthropic::validate_input(&merged.iter().collect::<Vec<_>>())
}
