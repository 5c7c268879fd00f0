"""Tools: load the user's functions, find the calls in what the model wrote, and answer them.

What the model wrote is only ever data: a name to look up, and arguments for the function of that name.
"""

import copy
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import chat_template_utils

from support.errands import awaited
from support.userfiles import load_function
from support.utils import UserError, brief

Message = dict[str, Any]
HERMES_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
MALFORMED = "Error: malformed tool call. It needs a name, and its arguments by name."
_schema = cache(chat_template_utils.get_json_schema)


@dataclass
class Tool:
    function: Callable[..., Any]
    schema: dict[str, Any]


@dataclass
class Reply:
    """One turn of the model, parsed."""

    message: Message  # for reward functions and people: well-formed calls are under "tool_calls"
    for_template: Message  # as written where possible, so that the next context extends this one
    calls: list[dict[str, Any] | None]  # each a name and arguments, or None if malformed


def load(specs: Sequence[str]) -> dict[str, Tool]:
    tools = {}
    for spec in specs:
        function = load_function(spec, "chat.tools")
        try:
            schema = _schema(function)
        except Exception as error:  # transformers has no one type for these
            raise UserError(
                f"Cannot describe {spec} of chat.tools to the model ({brief(error)}). Give the function type hints, "
                'and a docstring with each argument under "Args:".'
            ) from None
        if (name := schema["function"]["name"]) in tools:
            raise UserError(f'chat.tools has two functions called "{name}". Rename one.')
        tools[name] = Tool(function, schema)
    return tools


def parse(text: str, end: str, context: str, tools: dict[str, Tool], tokenizer: Tokenizer) -> Reply:
    """Read a turn: its `text`, then its `end` token, written after `context`."""
    written = {"role": "assistant", "content": text}
    if not tools:
        return Reply(written, written, [])
    if parses_itself(tokenizer):
        schemas: list[Any] = [tool.schema for tool in tools.values()]
        try:
            message = {"role": "assistant", "content": ""}
            message |= tokenizer.parse_response(text + end, prefix=context, tools=schemas)
            calls = [_checked(call["function"]) for call in message.get("tool_calls") or ()]  # type: ignore[index]
        except Exception:  # whatever the model wrote, the run goes on
            calls = [None]
        return Reply(message, message, calls) if all(calls) else Reply(written, written, [None])

    # A call that the model only thinks about is not made.
    reasoning, closing, answer = text.rpartition("</think>")
    if not closing and (text.lstrip().startswith("<think>") or context.rstrip().endswith("<think>")):
        return Reply(written, written, [])
    calls = hermes_calls(answer)
    if not any(calls):
        return Reply(written, written, calls)
    for block, call in zip(HERMES_CALL.finditer(answer), calls, strict=True):
        answer = answer.replace(block[0], "", 1) if call else answer
    tool_calls = [{"type": "function", "function": call} for call in calls if call]
    parsed = written | {"content": (reasoning + closing + answer).strip(), "tool_calls": tool_calls}
    return Reply(parsed, written, calls)


def parses_itself(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer knows its model's syntax. If not, we look for that of Hermes and Qwen."""
    return bool(getattr(tokenizer, "response_template", None))


def hermes_calls(text: str) -> list[dict[str, Any] | None]:
    return [_checked(_json(body)) if closed else None for body, closed in HERMES_CALL.findall(text)]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _checked(call: Any) -> dict[str, Any] | None:
    if isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict):
        return {"name": call["name"], "arguments": call.get("arguments", {})}
    return None


def answer(call: dict[str, Any] | None, tools: dict[str, Tool], tokenizer: Tokenizer) -> Message:
    """The tool's result as a message. Whatever goes wrong is text for the model to read."""
    if call is None:  # templates with a syntax of their own may refuse a result that follows no parsed call
        return {"role": "user" if parses_itself(tokenizer) else "tool", "content": MALFORMED}
    try:
        if call["name"] not in tools:
            raise LookupError(f"there is no such tool. The tools: {', '.join(tools)}.")
        result = awaited(tools[call["name"]].function(**copy.deepcopy(call["arguments"])))
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (Exception, SystemExit) as error:
        text = f"Error: {type(error).__name__}: {error}"
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    name, text = (part.encode(errors="replace").decode() for part in (call["name"], text))
    return {"role": "tool", "name": name, "content": text}
