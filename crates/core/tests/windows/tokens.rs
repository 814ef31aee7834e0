//! The token estimate.

use agemem_core::window::EntryInfo;
use serde_json::{Value, json};

const FRAMING_TOKENS: u32 = 3;
const MEDIA_TOKENS: u32 = 1000;

/// Texts with their token counts in `o200k_base`, from tiktoken.
const SAMPLES: [(&str, u32); 8] = [
    (
        "The deployment failed because the database migration timed out. I increased the limit, ran it again, and all three services are now healthy. Let me know if you would like a summary of the logs.",
        40,
    ),
    (
        "def load_sessions(path: str, limit: int = 100) -> list[dict]:\n    with open(path) as file:\n        rows = [json.loads(line) for line in file]\n    return sorted(rows, key=lambda row: row['created_at'])[:limit]\n",
        57,
    ),
    (
        "fn find_max(values: &[u32]) -> Option<u32> {\n    let mut best = *values.first()?;\n    for &value in &values[1..] {\n        best = best.max(value);\n    }\n    Some(best)\n}\n",
        51,
    ),
    (
        "Вчера вечером мы обновили сервер, и после этого часть пользователей не смогла войти в систему. Проверьте, пожалуйста, настройки базы данных и пришлите отчёт до конца дня.",
        40,
    ),
    (
        "Учора ввечері ми оновили сервер, і після цього частина користувачів не змогла увійти до системи. Перевірте, будь ласка, налаштування бази даних.",
        49,
    ),
    (
        "昨天晚上我们升级了服务器，之后有一部分用户无法登录系统。请检查数据库的配置，并在今天下班之前把报告发给我。如果问题仍然存在，我们就恢复到旧版本。",
        44,
    ),
    (
        "昨夜サーバーを更新したところ、一部のユーザーがログインできなくなりました。データベースの設定を確認して、今日中に報告してください。",
        39,
    ),
    (
        "2026-03-14,48213,19.75,0.031\n2026-03-15,51007,20.10,0.029\n2026-03-16,47650,18.95,0.034\n",
        54,
    ),
];

fn estimate_tokens(item: &Value) -> u32 {
    EntryInfo::parse(item.to_string().as_bytes()).estimated_tokens()
}

#[test]
fn estimate_is_within_25_percent_of_o200k_base() {
    for (text, expected) in SAMPLES {
        let estimate = estimate_tokens(&json!({"role": "user", "content": text})) - FRAMING_TOKENS;
        assert!(estimate.abs_diff(expected) * 4 <= expected, "{estimate} for {expected}: {text}");
    }
}

#[test]
fn estimate_ignores_escaping_and_whitespace() {
    for text in SAMPLES.map(|(text, _)| text).into_iter().chain(["😀 \"a/b\"\t\\"]) {
        let escaped: String = text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
        let call =
            json!({"type": "tool_use", "id": "a", "name": "f", "input": {"query": [text, 1]}});
        let item = json!({"role": "assistant", "content": [{"type": "text", "text": text}, call]});
        let body = format!("{item:#}").replace(&json!(text).to_string(), &format!("\"{escaped}\""));
        assert_eq!(EntryInfo::parse(body.as_bytes()).estimated_tokens(), estimate_tokens(&item));
    }
}

#[test]
fn estimate_ignores_metadata_in_every_format() {
    let (text, noise) = (SAMPLES[0].0, "9fK2 ".repeat(200));
    let expected = estimate_tokens(&json!({"role": "user", "content": text}));
    let block = json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    for item in [
        json!({"role": "tool", "tool_call_id": noise, "content": text}),
        json!({
            "type": "message",
            "id": noise,
            "role": "assistant",
            "content": [{"type": "output_text", "text": text, "logprobs": [noise]}],
        }),
        json!({
            "type": "function_call_output",
            "call_id": noise,
            "output": text,
            "status": "completed",
        }),
        json!({
            "type": "function_call_result",
            "callId": noise,
            "output": block,
            "providerData": {"a": noise},
        }),
        json!({
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": text}],
            "encrypted_content": noise,
        }),
        json!({
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": text, "signature": noise}],
            "usage": noise,
        }),
        json!({
            "role": "model",
            "parts": [{"text": text, "thoughtSignature": noise, "inlineData": null}],
        }),
        json!({
            "role": "user",
            "content": [{"toolResult": {"toolUseId": noise, "content": [{"text": text}]}}],
        }),
        json!({
            "role": "tool",
            "content": [{
                "type": "tool-result",
                "toolCallId": noise,
                "output": {"type": "text", "value": text},
            }],
        }),
        json!({
            "id": noise,
            "role": "user",
            "parts": [block, {"type": "data-chart", "data": noise}],
        }),
        json!({
            "kind": "request",
            "run_id": noise,
            "parts": [{"part_kind": "tool-return", "content": text, "metadata": noise}],
        }),
        json!({
            "kind": "request",
            "parts": [{
                "part_kind": "user-prompt",
                "content": [{"kind": "structured-content", "content": text, "value": noise}],
            }],
        }),
        json!({"type": "tool", "data": {"content": text, "tool_call_id": "a", "artifact": noise}}),
        json!({
            "type": "message",
            "message": {
                "role": "toolResult",
                "toolCallId": "a",
                "content": [block],
                "details": noise,
            },
        }),
        json!({
            "type": "user",
            "uuid": noise,
            "message": {"role": "user", "content": text},
            "toolUseResult": noise,
        }),
    ] {
        assert_eq!(estimate_tokens(&item), expected, "{item}");
    }
    assert_eq!(estimate_tokens(&json!({"type": "custom", "timestamp": 1, "data": noise})), 0);
    assert_eq!(estimate_tokens(&json!({"type": "agent_metadata", "description": noise})), 0);
    assert_eq!(estimate_tokens(&json!({"type": "file-history-snapshot", "snapshot": noise})), 0);
}

#[test]
fn media_has_a_fixed_cost_in_every_format() {
    let data = "iVBORw0K".repeat(5000);
    let url = format!("data:image/png;base64,{data}");
    let anthropic_image = json!({"type": "image", "source": {"type": "base64", "data": data}});
    let blocks = [
        json!({"type": "image_url", "image_url": {"url": url}}),
        json!({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}),
        json!({"type": "input_file", "file_data": url}),
        json!({"type": "document", "source": {"type": "base64", "data": data}}),
        json!({"type": "tool_result", "tool_use_id": "a", "content": [anthropic_image]}),
        json!({"image": {"format": "png", "source": {"bytes": data}}}),
        json!({"type": "file", "mediaType": "application/pdf", "data": data}),
        json!({
            "type": "tool-result",
            "toolCallId": "a",
            "output": {"type": "content", "value": [{"type": "image-data", "data": data}]},
        }),
        json!({"type": "future_media", "url": url}),
    ];
    let items = [
        json!({"type": "image_generation_call", "id": "a", "result": data}),
        json!({
            "type": "computer_call_output",
            "call_id": "a",
            "output": {"type": "computer_screenshot", "image_url": url},
        }),
        json!({
            "type": "function_call_result",
            "callId": "a",
            "output": {"type": "image", "image": {"data": data}},
        }),
        json!({
            "role": "user",
            "parts": [{"inline_data": {"mime_type": "image/png", "data": data}}],
        }),
        json!({
            "kind": "request",
            "parts": [{"part_kind": "user-prompt", "content": [{"kind": "binary", "data": data}]}],
        }),
        json!({"type": "human", "data": {"content": [{"type": "image", "base64": data}]}}),
        json!({
            "type": "message",
            "message": {"role": "user", "content": [{"type": "image", "data": data}]},
        }),
    ];
    for item in blocks.map(|block| json!({"role": "user", "content": [block]})).iter().chain(&items)
    {
        let description = item.to_string().replace(&data, "");
        assert_eq!(estimate_tokens(item), MEDIA_TOKENS + FRAMING_TOKENS, "{description}");
    }
}

#[test]
fn estimate_counts_tool_arguments_and_unknown_content() {
    let (text, tokens) = SAMPLES[0];
    let arguments = json!({"query": text});
    for item in [
        json!({
            "role": "assistant",
            "tool_calls": [{
                "id": "a",
                "function": {"name": "f", "arguments": arguments.to_string()},
            }],
        }),
        json!({"type": "shell_call", "call_id": "a", "action": {"commands": [text]}}),
        json!({"role": "model", "parts": [{"functionCall": {"name": "f", "args": arguments}}]}),
        json!({"role": "model", "parts": [{"toolCall": {"id": "a", "args": arguments}}]}),
        json!({
            "type": "ai",
            "content": [{"type": "tool_use", "id": "a", "input": arguments}],
            "tool_calls": [{"id": "a", "args": arguments}],
        }),
        json!({
            "role": "user",
            "content": [{"type": "document", "source": {"type": "text", "data": text}}],
        }),
        json!({"type": "future_item", "payload": text}),
        json!({"type": "page-view", "sessionId": "s", "payload": text}),
        arguments.clone(),
    ] {
        assert!((tokens * 3 / 4..tokens * 3 / 2).contains(&estimate_tokens(&item)), "{item}");
    }
}
