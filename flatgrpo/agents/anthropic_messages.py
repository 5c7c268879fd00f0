"""Anthropic's messages. protocol.py says what the four functions do."""

import json
from collections.abc import Iterator

from flatgrpo.agents.protocol import Completion, Json, Refusal, TooLong, function_tool, named_event, tool_call

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def read(body: Json) -> Json:
    messages = [{"role": "system", "content": _parts(body["system"])}] if body.get("system") else []
    for message in body["messages"]:
        messages += _messages(message["role"], message["content"])
    request = body | {"messages": messages, "stop": body.get("stop_sequences"), "n": 1}
    request["tools"] = [function_tool(tool, "input_schema") for tool in body.get("tools", ())]
    if choice := body.get("tool_choice"):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        request["tool_choice"] = {"any": "required", "tool": named}.get(choice["type"], choice["type"])
    if output := body.get("output_config", {}).get("format") or body.get("output_format"):
        request["response_format"] = {"type": output["type"], "json_schema": output}
    return request


def _messages(role: str, content: str | list[Json]) -> list[Json]:
    """Each tool's result is a message of its own, before the rest."""
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results, calls, others = [], [], []
    for block in content:
        if block["type"] == "tool_result":
            parts = _parts(block.get("content") or "")
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts})
        elif block["type"] == "tool_use":
            calls.append(tool_call(block["id"], block["name"], block["input"]))
        elif block["type"] != "redacted_thinking":
            others.append(block)
    rest = [{"role": role, "content": _parts(others), "tool_calls": calls}]
    return results + (rest if others or calls or not results else [])


def _parts(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = []
    for block in content:
        match block:
            case {"type": "text", "text": text}:
                parts.append({"type": "text", "text": text})
            case {"type": "image", "source": source}:
                url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
                parts.append({"type": "image_url", "image_url": url})
            case _:  # thinking, or what the session will refuse
                parts.append(block)
    return parts or ""


def write(completion: Completion, body: Json) -> Json:
    (choice,) = completion.choices
    blocks: list[Json] = []
    if choice.reasoning:
        blocks.append({"type": "thinking", "thinking": choice.reasoning, "signature": completion.id})
    if choice.content or not choice.calls:
        blocks.append({"type": "text", "text": choice.content})
    blocks += [{"type": "tool_use", "id": id_, "name": name, "input": input_} for id_, name, input_ in choice.calls]
    by_string = choice.stop_string and not choice.calls
    return {
        "id": f"msg_{completion.id}",
        "type": "message",
        "role": "assistant",
        "model": completion.model,
        "content": blocks,
        "stop_reason": "stop_sequence" if by_string else STOP_REASONS[choice.finish_reason],
        "stop_sequence": choice.stop_string if by_string else None,
        "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": choice.tokens},
    }


def events(response: Json, body: Json) -> Iterator[str]:
    ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
    yield named_event("message_start", message=response | dict.fromkeys(ending) | {"content": []})
    for index, block in enumerate(response["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty: Json = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield named_event("content_block_start", index=index, content_block=block | empty)
        yield named_event("content_block_delta", index=index, delta=delta)
        yield named_event("content_block_stop", index=index)
    yield named_event("message_delta", delta=ending, usage=response["usage"])
    yield named_event("message_stop")


def error(refusal: Refusal) -> Json:
    message = str(refusal)
    if isinstance(refusal, TooLong):
        message = f"prompt is too long: {refusal.tokens} tokens > {refusal.limit - 1} maximum"
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
