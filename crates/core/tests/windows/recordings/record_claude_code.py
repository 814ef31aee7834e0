"""Writes claude_code.jsonl: a transcript of the Claude Agent SDK's CLI, run against a mock API.

Requires claude-agent-sdk. Each line is {"line": <transcript line>, "is_sent": <bool>}, where
`is_sent` says whether the line's content appeared in the messages of a request.
"""

import asyncio
import json
import os
import re
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

THINKING = {"type": "thinking", "thinking": "hm"}
API_ERROR = None


def make_text(text):
    return {"type": "text", "text": text}


def make_call(file_name):
    return {"type": "tool_use", "name": "Read", "input": {"file_path": file_name}}


# Each prompt with its first responses. A further request receives a short text.
TURNS = [
    ("Read three files.", [[THINKING, make_text("Reading."), *map(make_call, "abc")]]),
    ("/cost", []),
    ("Fail.", [API_ERROR] * 5),
    ("Read two more.", [[make_call("d"), THINKING, make_text("One more."), make_call("e")]]),
    ("/compact", [[make_text("<summary>Five files were read.</summary>")]]),
    ("Read the last two.", [[THINKING, *map(make_call, "fg")]]),
    ("Thanks.", []),
]


class MockApi(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_event(self, event_type, **fields):
        data = json.dumps({"type": event_type, **fields})
        self.wfile.write(f"event: {event_type}\ndata: {data}\n\n".encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request["messages"])
        number = len(self.server.requests)
        responses = self.server.responses
        blocks = responses.pop(0) if responses else [make_text(f"Answer {number}.")]
        if blocks is API_ERROR:
            return self.send_error(400)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        usage = {"input_tokens": 10, "output_tokens": 5}
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
        self.send_event("message_start", message=dict(message, model="mock", usage=usage))
        for index, block in enumerate(blocks):
            if block["type"] == "tool_use":
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                block = dict(block, id=f"toolu_{number}_{index}", input={})
            elif block["type"] == "thinking":
                delta = {"type": "signature_delta", "signature": f"signature-{number}-end"}
                block = dict(block, signature="")
            else:
                delta, block = dict(block, type="text_delta"), make_text("")
            self.send_event("content_block_start", index=index, content_block=block)
            self.send_event("content_block_delta", index=index, delta=delta)
            self.send_event("content_block_stop", index=index)
            # The CLI runs a tool, and writes its result, while the response is still streaming.
            time.sleep(0.7 if block["type"] == "tool_use" else 0)
        stop_reason = "tool_use" if block["type"] == "tool_use" else "end_turn"
        self.send_event("message_delta", delta={"stop_reason": stop_reason}, usage=usage)
        self.send_event("message_stop")


async def record_transcript(server, directory):
    for file_name in "abcdefg":
        (directory / file_name).write_text(f"File {file_name}.")
    os.environ.clear()
    os.environ.update(
        PATH=os.defpath,
        HOME=str(directory),
        CLAUDE_CONFIG_DIR=str(directory / "config"),
        ANTHROPIC_API_KEY="fake",
        ANTHROPIC_BASE_URL=f"http://127.0.0.1:{server.server_port}",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    options = ClaudeAgentOptions(cwd=directory, allowed_tools=["Read"], system_prompt="Be brief.")
    async with ClaudeSDKClient(options) as client:
        for prompt, responses in TURNS:
            server.responses = list(responses)
            await client.query(prompt)
            async for _ in client.receive_response():
                pass
    [path] = directory.glob("config/projects/*/*.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_sent(line, requests):
    """Lines without a uuid are not in the conversation, though some hold copies of its text."""
    parts = line.get("rendered", [line.get("message", line)]) if "uuid" in line else []
    content = parts[0].get("content") if parts else None
    if isinstance(content, list):
        block = content[0]
        content = next(
            block[key] for key in ("text", "signature", "id", "tool_use_id") if key in block
        )
    content = re.sub("</?system-reminder>", "", content or "").strip()[:60]
    return bool(content) and json.dumps(content)[1:-1] in json.dumps(requests)


def redact_value(value, key=""):
    """Replaces prompts, paths, addresses and machine details, and shortens lists."""
    if isinstance(value, dict) and key not in ("input_schema", "schema"):
        return {key: redact_value(member, key) for key, member in value.items()}
    if isinstance(value, list):
        return [redact_value(element, key) for element in value[: 4 if key == "content" else 1]]
    if isinstance(value, dict):
        return {}
    if isinstance(value, str) and (
        len(value) > 64 or key == "osVersion" or re.search(r"tmp|@|://", value)
    ):
        return "filler " * min(len(value) // 7, 12)
    return value


def main():
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockApi)
    server.requests = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        lines = asyncio.run(record_transcript(server, Path(directory)))
    # No request follows the last response.
    last_index = max(index for index, line in enumerate(lines) if line["type"] == "assistant")
    with Path(__file__).with_name("claude_code.jsonl").open("w") as output:
        for line in lines[:last_index]:
            record = {"is_sent": is_sent(line, server.requests), "line": redact_value(line)}
            print(json.dumps(record, separators=(",", ":")), file=output)


if __name__ == "__main__":
    main()
