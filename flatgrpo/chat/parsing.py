"""Tools: load the user's functions, find the calls in what the model wrote, and answer them.

What the model wrote is only ever data: a name to look up, and arguments for the function of that name.
"""

import copy
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import chat_template_utils

from flatgrpo.chat import syntaxes, templates
from flatgrpo.chat.syntaxes import Call, Syntax
from flatgrpo.envs import arguments
from flatgrpo.errors import UserError, brief
from flatgrpo.user_code import load_function
from flatgrpo.workers import awaited

Message = syntaxes.Message
HERMES_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
MALFORMED = "Error: malformed tool call. It needs a name, and its arguments by name."
_schema = cache(chat_template_utils.get_json_schema)


class NotText(UserError):
    """The user's fault, not the model's."""


@dataclass
class Tool:
    function: Callable[..., Any]
    schema: dict[str, Any]


@dataclass
class Reply:
    """One turn of the model, parsed."""

    message: Message  # for reward functions and people: well-formed calls are under "tool_calls"
    for_template: Message  # as written where possible, so that the next context extends this one
    calls: list[Call | None]  # None if malformed


def load(specs: Sequence[str]) -> dict[str, Tool]:
    tools = {}
    for spec in specs:
        tool = described(load_function(spec, "chat.tools"), f"{spec} of chat.tools")
        if (name := tool.schema["function"]["name"]) in tools:
            raise UserError(f'chat.tools has two functions called "{name}". Rename one.')
        tools[name] = tool
    return tools


def described(function: Callable[..., Any], name: str, way_out: str = "") -> Tool:
    try:
        return Tool(function, _schema(function))
    except Exception as error:  # transformers has no one type for these
        raise UserError(
            f"Cannot describe {name} to the model ({brief(error)}). Give the function type hints, "
            f'and a docstring with each argument under "Args:".{way_out}'
        ) from None


def parse(text: str, end: str, context: str, tools: dict[str, Tool], tokenizer: Tokenizer) -> Reply:
    """Read a turn: its `text`, then its `end` token, written after `context`."""
    written, habits = {"role": "assistant", "content": text}, templates.habits(tokenizer)
    syntax, schemas = habits.syntax, [tool.schema for tool in tools.values()]
    if syntax is syntaxes.CHANNELS:
        return _parse_channels(text + end, context, bool(tools))
    if not tools:
        return Reply(written, written, [])
    if parses_itself(tokenizer):
        try:
            message = {"role": "assistant", "content": ""}
            message |= tokenizer.parse_response(text + end, prefix=context, tools=list(schemas))
            calls = [syntaxes.checked(call["function"]) for call in message.get("tool_calls") or ()]  # type: ignore[index]
        except Exception:  # whatever the model wrote, the run goes on
            calls = [None]
        return Reply(message, message, calls) if all(calls) else Reply(written, written, [None])

    # A call that the model only thinks about is not made.
    reasoning, closing, answer = text.rpartition("</think>")
    if not closing and (text.lstrip().startswith("<think>") or context.rstrip().endswith("<think>")):
        reasoning, answer = text, ""
    if syntax is syntaxes.BARE_JSON:
        content, calls = syntaxes.bare_call(answer, end, tools)
    else:
        content, calls = _tagged_calls(answer, syntax, schemas)
    if syntax is None:
        return Reply(_message("", reasoning + closing + content, calls) if any(calls) else written, written, calls)
    reasoning = reasoning.lstrip().removeprefix("<think>")
    if closing and habits.needs_reasoning_apart:
        written |= {"content": answer.lstrip(), "reasoning_content": reasoning.strip()}
    elif text.lstrip().startswith("<think>"):  # the template writes any white space before the tag itself
        written["content"] = text.lstrip()
    return Reply(_message(reasoning, content, calls), written, calls)


def parses_itself(tokenizer: Tokenizer) -> bool:
    """Whether we leave the reading of turns to the tokenizer: it knows its model's syntax, and we do not."""
    return bool(getattr(tokenizer, "response_template", None)) and not templates.habits(tokenizer).syntax


def hermes_calls(text: str) -> list[Call | None]:
    return _tagged_calls(text, None, [])[1]


def _tagged_calls(text: str, syntax: Syntax | None, schemas: list[Any]) -> tuple[str, list[Call | None]]:
    """The text without its well-formed calls, and all its calls. With no `syntax`, they are Hermes's JSON."""
    calls: list[Call | None] = []

    def take(block: re.Match[str]) -> str:
        body, closed = block.groups()
        call = syntaxes.tagged_call(body, syntax, schemas) if syntax else syntaxes.checked(syntaxes.loaded(body))
        calls.append(call if closed else None)
        return "" if calls[-1] else block[0]

    return HERMES_CALL.sub(take, text), calls


def _parse_channels(text: str, context: str, has_tools: bool) -> Reply:
    """These templates take no turn as it was written, and no result without a call to name it after."""
    reasoning, content, sent = syntaxes.channels(text, context)
    ended = text.endswith("<|call|>")
    if not (has_tools and (sent or ended)):
        shown = {"role": "assistant", "content": content} | ({"thinking": reasoning} if reasoning else {})
        return Reply(_message(reasoning, content, []), shown, [])
    name, body = sent[-1] if sent else ("", "")
    given = syntaxes.loaded(body)
    call = syntaxes.checked({"name": name, "arguments": given}) if name and ended and len(sent) == 1 else None
    readable = call and not re.search("[\ud800-\udfff]", json.dumps(given, ensure_ascii=False))  # to a tokenizer
    shown = _message("", "", [{"name": name, "arguments": given if readable else body}])
    if before := "\n".join(filter(None, (reasoning, content))):  # they have room for one text before a call
        shown["thinking"] = before
    return Reply(_message(reasoning, content if call else f"{content}\n{body}", [call]), shown, [call])


def _message(reasoning: str, content: str, calls: list[Call | None]) -> Message:
    tool_calls = [{"type": "function", "function": call} for call in calls if call]
    optional = {"reasoning_content": reasoning.strip(), "tool_calls": tool_calls}
    return {"role": "assistant", "content": content.strip()} | {key: value for key, value in optional.items() if value}


def answer(
    call: Call | None,
    tools: dict[str, Tool],
    tokenizer: Tokenizer,
    run: Callable[[Callable[[], Any]], Any] = lambda function: awaited(function()),
    max_chars: int | None = None,
) -> Message:
    """The tool's result as a message. Whatever goes wrong is text for the model to read. `run` makes the call."""
    if call is None:  # a template whose syntax we do not know may refuse a result that follows no parsed call
        alone = templates.habits(tokenizer).syntax in (syntaxes.BARE_JSON, syntaxes.CHANNELS)
        text = f"{MALFORMED} Make one call, and end the turn with it." if alone else MALFORMED
        return {"role": "user" if parses_itself(tokenizer) else "tool", "content": text}
    try:
        if call["name"] not in tools:
            raise LookupError(f"there is no such tool. The tools: {', '.join(tools)}.")
        function = tools[call["name"]].function
        arguments.check(getattr(function, "__func__", function), call["arguments"])
        result = joined(run(partial(function, **copy.deepcopy(call["arguments"]))), f"The tool {call['name']}")
        text = _as_text(result)
    except NotText:
        raise
    except (Exception, SystemExit) as error:
        text = f"Error: {type(error).__name__}: {error}"
    if max_chars and len(text) > max_chars:
        text = f"{text[:max_chars]}\n[Cut: {len(text) - max_chars} more characters.]"
    return {"role": "tool", "name": tokenisable(call["name"]), "content": tokenisable(text)}


def _as_text(result: Any) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # such as a board whose keys are pairs
        return str(result)


def joined(result: Any, who: str) -> Any:
    """TRL lets a tool or `reset` return a message's parts. They become their text, and all else stays as it is."""
    parts = result if isinstance(result, list) and all(isinstance(part, dict) for part in result) else []
    if any(part.get("type") == "image" and "image" in part for part in parts):
        raise NotText(f"{who} returned an image, and the model gets only those of the dataset. Return text.")
    is_text = parts and all(part.keys() == {"type", "text"} and part["type"] == "text" for part in parts)
    return "".join(str(part["text"]) for part in parts) if is_text else result


def tokenisable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
