"""The one form of a request and of its reply. A request is that of OpenAI's chat completions.

Each API is a module with four functions: `read` turns its request into this one, `write` turns a `Completion` into its
response, `events` replays that response as a stream, and `error` is its body for a `Refusal`.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

Json = dict[str, Any]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str = Field("", max_length=200)  # any name will do. With several roles, it says whose call this is.
    messages: list[Json] = Field(min_length=1, max_length=20_000)
    tools: list[Json] = Field([], max_length=1000)
    tool_choice: str | Json = "auto"
    response_format: Json = {"type": "text"}
    max_tokens: PositiveInt | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = []
    n: int = Field(1, ge=1, le=128)

    def output_schema(self) -> Json | None:
        match self.response_format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
        raise Refusal('response_format must be of the type "text", "json_object", or "json_schema" with a schema.')


@dataclass
class Choice:
    content: str
    reasoning: str
    calls: list[tuple[str, str, Json]]  # each one's id, name and arguments
    finish_reason: str  # "stop", "length" or "tool_calls"
    stop_string: str | None  # the request's, if one ended it
    tokens: int
    hit_our_limit: bool  # it was cut off, and not because the request asked for so few tokens

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.content or (None if self.calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [tool_call(*call) for call in self.calls]
        return message


@dataclass
class Completion:
    id: str
    model: str
    prompt_tokens: int
    choices: list[Choice]


class Refusal(Exception):
    """A request that gets an HTTP error, and leaves no trace in its episode."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class TooLong(Refusal):
    """Agents look for each API's own words for this, and then shorten their history."""

    def __init__(self, tokens: int, limit: int) -> None:
        message = f"This model's maximum context length is {limit} tokens. However, your messages have {tokens} tokens."
        super().__init__(message, code="context_length_exceeded")
        self.tokens, self.limit = tokens, limit


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def function_tool(tool: Json, parameters_key: str = "parameters") -> Json:
    """From the flat form that Anthropic's API and Responses have."""
    if parameters_key not in tool and tool.get("type") != "function":
        raise Refusal(f"The tool {tool.get('type')!r:.80} is not a function with a schema, and only those are served.")
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": tool.get(parameters_key)}
    return {"type": "function", "function": without_nulls(function)}


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"
