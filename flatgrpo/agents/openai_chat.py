"""OpenAI's chat completions. protocol.py says what the four functions do."""

import json
import time
from collections.abc import Iterator

from flatgrpo.agents.protocol import Completion, Json, Refusal


def read(body: Json) -> Json:
    if "functions" in body:
        raise Refusal('"functions" is not served. Send them as "tools".')
    return body | {"max_tokens": body.get("max_completion_tokens", body.get("max_tokens"))}


def write(completion: Completion, body: Json) -> Json:
    read, written = completion.prompt_tokens, sum(choice.tokens for choice in completion.choices)
    return {
        "id": f"chatcmpl-{completion.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": completion.model,
        "choices": [
            {"index": index, "message": choice.message(), "finish_reason": choice.finish_reason, "logprobs": None}
            for index, choice in enumerate(completion.choices)
        ],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def events(response: Json, body: Json) -> Iterator[str]:
    def chunk(*choices: Json, usage: Json | None = None) -> str:
        fields = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(response | fields)}\n\n"

    for choice in response["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        yield chunk({"index": choice["index"], "delta": delta, "finish_reason": None})
        yield chunk({"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]})
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        yield chunk(usage=response["usage"])
    yield "data: [DONE]\n\n"


def error(refusal: Refusal) -> Json:
    return {"error": {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}}
