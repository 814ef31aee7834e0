"""Writes langchain.jsonl: turns as LangChain's provider packages build them from API responses.

Requires langchain-openai, -anthropic, -aws, -google-genai, -mistralai and -groq. Each line is one
turn in one `output_version`. An id that links a call with its result is `link_` and one letter.
PAYLOAD marks text that a model receives, and MEDIAAAA marks base64 data.
"""

import copy
import functools
import json
import operator
import warnings
from pathlib import Path

from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from google.genai.types import Candidate
from langchain_anthropic import ChatAnthropic
from langchain_aws.chat_models.bedrock_converse import _parse_response
from langchain_core.language_models._utils import _update_message_content_to_blocks
from langchain_core.load import dumpd
from langchain_core.messages import HumanMessage, ToolMessage, message_to_dict
from langchain_google_genai.chat_models import _parse_response_candidate
from langchain_groq.chat_models import _convert_dict_to_message
from langchain_mistralai.chat_models import _convert_mistral_chat_message_to_message
from langchain_openai.chat_models._compat import _convert_to_v03_ai_message
from langchain_openai.chat_models.base import _construct_lc_result_from_responses_api
from openai.types.responses import Response
from pydantic import TypeAdapter

TEXT, MEDIA, SIGNATURE = "PAYLOAD", "MEDIAAAA", "signature-1-end"
ARGS = {"query": TEXT}
ARGUMENTS = json.dumps(ARGS)
IMAGE_URL = f"data:image/png;base64,{MEDIA}"
CLAUDE = ChatAnthropic(model="claude-sonnet-4-5", api_key="fake")


def make_block(block_type, **fields):
    return {"type": block_type, **fields}


def make_result(call_id="link_a", content=TEXT, **fields):
    return ToolMessage(content, tool_call_id=call_id, **fields)


def make_item(item_type, **fields):
    return {"type": item_type, "id": "item_1", "status": "completed", **fields}


def parse_openai(*items):
    response = Response.construct(id="resp_1", output=list(items))
    return _construct_lc_result_from_responses_api(response).generations[0].message


def parse_anthropic(*blocks):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = BetaMessage.construct(content=list(blocks), usage=usage)
    return CLAUDE._format_output(message).generations[0].message


def stream_anthropic(block):
    chunks, start_event = [], None
    for event in [
        make_block("content_block_start", content_block=dict(block, input={})),
        make_block(
            "content_block_delta", delta=make_block("input_json_delta", partial_json=ARGUMENTS)
        ),
    ]:
        event = TypeAdapter(BetaRawMessageStreamEvent).validate_python(dict(event, index=0))
        chunk, start_event = CLAUDE._make_message_chunk_from_anthropic_event(
            event, coerce_content_to_string=False, block_start_event=start_event
        )
        chunks.append(chunk)
    chunks[-1].chunk_position = "last"
    return functools.reduce(operator.add, chunks)


def parse_bedrock(*blocks):
    message = _parse_response({"output": {"message": {"content": list(blocks)}}, "usage": {}})
    message.response_metadata["model_provider"] = "bedrock_converse"
    return message


def parse_gemini(*parts):
    return _parse_response_candidate(
        Candidate(content={"parts": list(parts)}), model_name="gemini-3"
    )


def iter_openai_turns():
    """Yields each turn's name, its messages, and its numbers of payloads and of media."""
    mcp = {"name": "f", "server_label": "s", "arguments": ARGUMENTS}
    search = {"arguments": ARGS, "execution": "client", "call_id": "link_a"}
    tools = [make_block("function", name="f", description=TEXT)]
    patch = make_block("create_file", path="a", diff=TEXT)
    patch_call = make_item("apply_patch_call", call_id="link_a", operation=patch)
    patch_output = make_block("apply_patch_call_output", call_id="link_a", output=TEXT)
    computer_call = make_item(
        "computer_call", call_id="link_a", action=make_block("type", text=TEXT)
    )
    screenshot = {"additional_kwargs": {"type": "computer_call_output"}}
    image = [make_block("input_image", image_url=IMAGE_URL)]
    function_call = make_item("function_call", call_id="link_a", name="f", arguments=ARGUMENTS)
    custom_call = make_item("custom_tool_call", call_id="link_a", name="f", input=TEXT)
    custom_output = make_block("custom_tool_call_output", output=TEXT)
    wrapped_output = make_block("non_standard", value=patch_output)
    search_call = make_item("tool_search_call", **search)
    search_output = make_block("tool_search_output", call_id="link_a", tools=tools)
    for name, call, result, media_count in [
        ("function_call", function_call, make_result(), 0),
        ("invalid_call", dict(function_call, arguments=TEXT), make_result(), 0),
        ("custom_tool_call", custom_call, make_result(content=[custom_output]), 0),
        ("computer_call", computer_call, make_result(content=image, **screenshot), 1),
        ("computer_call_url", computer_call, make_result(content=IMAGE_URL, **screenshot), 1),
        ("apply_patch_call", patch_call, HumanMessage([patch_output]), 0),
        ("apply_patch_wrapped", patch_call, HumanMessage([wrapped_output]), 0),
        ("tool_search_call", search_call, HumanMessage([search_output]), 0),
    ]:
        yield name, [parse_openai(call), result], 2 - media_count, media_count
    approval = make_block("mcp_approval_response", approval_request_id="link_a", approve=True)
    messages = [
        parse_openai(make_item("mcp_list_tools", tools=[{"name": "f", "description": TEXT}])),
        parse_openai(make_item("mcp_approval_request", id="link_a", **mcp)),
        HumanMessage([approval]),
        parse_openai(make_item("mcp_call", approval_request_id="link_a", output=TEXT, **mcp)),
    ]
    yield "mcp_approval_request", messages, 4, 0
    message = parse_openai(
        make_item("reasoning", summary=[make_block("summary_text", text=TEXT)]),
        make_item("web_search_call", action=make_block("search", query=TEXT)),
        make_item("file_search_call", queries=[TEXT], results=[{"text": TEXT}]),
        make_item("code_interpreter_call", code=TEXT, outputs=[make_block("logs", logs=TEXT)]),
        make_item("image_generation_call", result=MEDIA),
        make_item("tool_search_call", arguments=ARGS, execution="server"),
        make_item("tool_search_output", id="item_2", tools=tools, execution="server"),
        make_item("clock_call", call_id="link_a"),
        make_item("clock_call_output", call_id="link_a", output="noon"),
        make_item("current_time_reminder", current_time=1),
        make_item("reasoning_deadline", deadline=1, reason="time"),
        make_item("compaction", encrypted_content="abcd"),
        make_item("message", content=[make_block("refusal", refusal=TEXT)]),
    )
    yield "server_tools", [message], 9, 1


def iter_anthropic_turns():
    call = make_block("tool_use", id="link_a", name="f", input=ARGS)
    thinking = make_block("thinking", thinking=TEXT, signature=SIGNATURE)
    redacted = make_block("redacted_thinking", data=SIGNATURE)
    yield "tool_use", [parse_anthropic(thinking, redacted, call), make_result()], 3, 0
    yield "streamed_tool_use", [stream_anthropic(call), make_result()], 2, 0
    # After `pause_turn`, a server tool's result is in the next message.
    output = make_block("code_execution_result", stdout=TEXT)
    for name in ["web_search", "web_fetch", "advisor", "bash_code_execution", "tool_search", "mcp"]:
        call_type = "mcp_tool_use" if name == "mcp" else "server_tool_use"
        server_call = make_block(call_type, id="link_b", name=name, input=ARGS)
        result = make_block(f"{name}_tool_result", tool_use_id="link_b", content=output)
        yield name, [parse_anthropic(server_call), parse_anthropic(result)], 2, 0
    program = make_block("server_tool_use", id="link_b", name="code_execution", input=ARGS)
    caller = make_block("code_execution_20250825", tool_id="link_b")
    messages = [
        parse_anthropic(program, dict(call, caller=caller)),
        make_result(),
        parse_anthropic(dict(call, id="link_c", caller=caller)),
        make_result("link_c"),
        parse_anthropic(
            make_block("code_execution_tool_result", tool_use_id="link_b", content=output)
        ),
    ]
    yield "programmatic_calls", messages, 6, 0
    compaction = make_block("compaction", content=TEXT)
    yield (
        "compaction",
        [parse_anthropic(compaction, make_block("container_upload", file_id="a"))],
        1,
        0,
    )


def iter_other_turns():
    message = parse_bedrock(
        {"reasoningContent": {"reasoningText": {"text": TEXT, "signature": SIGNATURE}}},
        {"reasoningContent": {"redactedContent": SIGNATURE}},
        {"citationsContent": {"content": [{"text": TEXT}]}},
        {"image": {"format": "png", "source": {"bytes": b"0@\xc8\0\0\0"}}},
        {"document": {"format": "pdf", "name": "a", "source": {"bytes": MEDIA}}},
        {"toolUse": {"toolUseId": "link_a", "name": "f", "input": ARGS}},
    )
    yield "bedrock_tool_use", [message, make_result()], 4, 2
    messages = [
        parse_bedrock({"serverToolUse": {"toolUseId": "link_a", "name": "f", "input": ARGS}}),
        parse_bedrock({"serverToolResult": {"toolUseId": "link_a", "content": [{"text": TEXT}]}}),
    ]
    yield "bedrock_server_tool", messages, 2, 0
    message = parse_gemini(
        {"thought": True, "text": TEXT, "thought_signature": b"abc"},
        {"executable_code": {"code": TEXT, "language": "PYTHON"}},
        {"code_execution_result": {"output": TEXT}},
        {"tool_call": {"id": "link_b", "args": ARGS}},
        {"tool_response": {"id": "link_b", "response": ARGS}},
        {"inline_data": {"mime_type": "image/png", "data": MEDIA}},
        {"function_call": {"id": "link_a", "name": "f", "args": ARGS}},
    )
    yield "gemini", [message, make_result()], 7, 1
    call = make_block("function", id="link_a", function={"name": "f", "arguments": ARGUMENTS})
    reply = {"role": "assistant", "tool_calls": [call]}
    thinking = make_block("thinking", thinking=[make_block("text", text=TEXT)])
    message = _convert_mistral_chat_message_to_message(dict(reply, content=[thinking]))
    yield "mistral", [message, make_result()], 3, 0
    yield "groq", [_convert_dict_to_message(dict(reply, reasoning=TEXT)), make_result()], 3, 0


def convert_message(message, output_version):
    message = copy.deepcopy(message)
    if isinstance(message, HumanMessage | ToolMessage) or output_version == "default":
        return message
    if output_version == "v0":
        return _convert_to_v03_ai_message(message)
    return _update_message_content_to_blocks(message, "v1")


def main():
    warnings.simplefilter("ignore")
    turns = [(turn, version) for turn in iter_openai_turns() for version in ("v0", "default", "v1")]
    for turn in [*iter_anthropic_turns(), *iter_other_turns()]:
        turns += [(turn, "default"), (turn, "v1")]
    serializers = [message_to_dict, dumpd, lambda message: message.model_dump()]
    with Path(__file__).with_name("langchain.jsonl").open("w") as output:
        for index, ((name, messages, payload_count, media_count), version) in enumerate(turns):
            serialize = serializers[(index + index // 3) % 3]
            record = {
                "name": f"{name} {version}",
                "payload_count": payload_count,
                "media_count": media_count,
                "messages": [serialize(convert_message(message, version)) for message in messages],
            }
            print(json.dumps(record, separators=(",", ":")), file=output)


if __name__ == "__main__":
    main()
