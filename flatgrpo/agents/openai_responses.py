"""OpenAI's Responses. protocol.py says what the four functions do."""

import time
from collections.abc import Iterator
from itertools import count

from flatgrpo.agents.openai_chat import error as error
from flatgrpo.agents.protocol import Completion, Json, Refusal, function_tool, named_event, tool_call


def read(body: Json) -> Json:
    if body.keys() & {"conversation", "prompt"} or body.get("background"):
        raise Refusal('"conversation", "prompt" and "background" are not served. Send the history as "input".')
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in items(body["input"]):
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _parts(item["output"])})
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": _parts(item["content"])})
        else:  # a turn of the model comes as several items
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_item(messages[-1], kind, item)
    request = body | {"messages": messages, "max_tokens": body.get("max_output_tokens"), "n": 1}
    request["tools"] = list(map(function_tool, body.get("tools", ())))
    if isinstance(choice := body.get("tool_choice"), dict):
        request["tool_choice"] = {"type": choice["type"], "function": choice}
    if output := body.get("text", {}).get("format"):
        request["response_format"] = {"type": output["type"], "json_schema": output}
    return request


def items(given: str | list[Json]) -> list[Json]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _add_item(turn: Json, kind: str, item: Json) -> None:
    if kind == "message":
        turn["content"] += [item["content"]] if isinstance(item["content"], str) else item["content"]
    elif kind == "function_call":
        turn["tool_calls"].append(tool_call(item["call_id"], item["name"], item["arguments"]))
    elif kind == "reasoning":
        turn["reasoning_content"] = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
    else:
        raise Refusal(f"An input item of the type {kind!r:.80} is not served. Send messages and function calls.")


def _parts(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [{key: part[key] for key in ("type", "text", "image_url") if key in part} for part in content]


def write(completion: Completion, body: Json) -> Json:
    (choice,) = completion.choices
    output: list[Json] = []
    if choice.reasoning:
        parts = [{"type": "reasoning_text", "text": choice.reasoning}]
        output.append({"type": "reasoning", "summary": [], "content": parts})
    if choice.content or not choice.calls:
        text = {"type": "output_text", "text": choice.content, "annotations": [], "logprobs": []}
        output.append({"type": "message", "role": "assistant", "content": [text]})
    for call in choice.message().get("tool_calls", ()):
        output.append({"type": "function_call", "call_id": call["id"]} | call["function"])
    is_cut = choice.finish_reason == "length"
    return {
        "id": f"resp_{completion.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": completion.model,
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [item | {"id": f"item_{completion.id}_{i}", "status": "completed"} for i, item in enumerate(output)],
        "parallel_tool_calls": True,
        "tool_choice": body.get("tool_choice", "auto"),
        "tools": body.get("tools", []),
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": choice.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_tokens + choice.tokens,
        },
    }


def events(response: Json, body: Json) -> Iterator[str]:
    numbers = count()

    def event(kind: str, **fields: object) -> str:
        return named_event(f"response.{kind}", sequence_number=next(numbers), **fields)

    yield event("created", response=response | {"status": "in_progress", "output": [], "usage": None})
    for index, item in enumerate(response["output"]):
        place = {"item_id": item["id"], "output_index": index}
        if item["type"] == "function_call":
            yield event("output_item.added", output_index=index, item=item | {"arguments": ""})
            yield event("function_call_arguments.delta", delta=item["arguments"], **place)
            yield event("function_call_arguments.done", arguments=item["arguments"], name=item["name"], **place)
        else:
            (part,), place["content_index"] = item["content"], 0
            yield event("output_item.added", output_index=index, item=item | {"content": []})
            yield event("content_part.added", part=part | {"text": ""}, **place)
            yield event(f"{part['type']}.delta", delta=part["text"], logprobs=[], **place)
            yield event(f"{part['type']}.done", text=part["text"], logprobs=[], **place)
            yield event("content_part.done", part=part, **place)
        yield event("output_item.done", output_index=index, item=item)
    yield event(response["status"], response=response)
