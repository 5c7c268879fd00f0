"""Bring conversations and tool schemas into one form, as they come in from a dataset.

In that form a role is in lower case, content is text, a call is {"type", "function": {"name", "arguments"}} with its
arguments as an object, and no key is null. An image part leaves a mark in the text, and waits under a key of its
message for images.py. `where` names the row for an error.
"""

import ast
import json
import re
import uuid
from typing import Any

from flatgrpo.chat.replies import Message, Schema, tool_name
from flatgrpo.chat.template import ChatTemplate
from flatgrpo.errors import UserError

ROLES = ("system", "developer", "user", "assistant", "tool")
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE = uuid.uuid4().hex  # holds an image's place in the text. It is also the key of a message's image parts.
PART_KEYS = {"type", "text", "image", "image_url", "input_audio", "audio", "video", "url", "source", "cache_control"}
IMAGE_KEYS = PART_KEYS | {"path", "bytes", "index", "detail"}
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
Content = str | list[Message]  # of a prompt


class BadPrompt(Exception):
    """A row that `data.bad_prompts` refuses or skips. The message goes on from "The prompt of row 7"."""

    def __init__(self, message: str, kind: str = "unreadable", tokens: int = 0) -> None:
        super().__init__(message)
        self.kind = kind  # "empty", "too long" or "unreadable"
        self.tokens = tokens  # if it is too long


def is_spelled_out(text: str) -> bool:
    """Whether a text is messages, as a CSV cell holds them. A question that goes on after quoting some is not."""
    if not LIST_OF_OBJECTS.match(text):
        return False
    keys = set(re.findall(r"""['"](role|content|from|value)['"]\s*:""", text))
    goes_on = not text.rstrip().endswith("]") and re.search(r"\}\s*\]", text)
    return (keys >= {"role", "content"} or keys >= {"from", "value"}) and not goes_on


def parse(cell: Any, template: ChatTemplate, where: str, complaint: str = "{}") -> list[Message]:
    """A cell's messages. `complaint` says what the cell must be, with {} for "a list of messages, not this"."""
    value = data(cell, where, "messages")
    if not (isinstance(value, list) and all(map(_is_message, cell if isinstance(cell, list) else value))):
        found = f'a list of {{"role", "content"}} messages, not {json.dumps(value, default=str)[:80]}'
        raise UserError(f"{where}: {complaint.format(found)}")
    return [_message(message, template, where) for message in value]


def schemas(cell: Any, where: str) -> list[Schema]:
    """The tools that a row describes."""
    if not any(isinstance(x, dict) or (isinstance(x, str) and re.match(r"[\s\['\"]*\{", x)) for x in as_list(cell)):
        return []  # nothing, or words such as "hammer" that are for a reward
    value = data(cell, where, "tools")
    if isinstance(value, list):  # parquet files often hold each as JSON text
        value = [data(schema, where, "tools") if isinstance(schema, str) else schema for schema in value]
    if not (isinstance(value, list) and all(isinstance(x, dict) and isinstance(tool_name(x), str) for x in value)):
        raise UserError(
            f"{where}: the tools are {json.dumps(value, default=str)[:80]}, not a list of JSON schemas with a name. "
            'If that column is not for the chat template, set data.tools_column to "".'
        )
    functions = [x.get("function") or {key: item for key, item in x.items() if key != "type"} for x in value]
    return [{"type": "function", "function": function} for function in functions]


def as_chat(content: Content) -> list[Message]:
    """Text becomes the user's message."""
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_missing(cell: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return cell is None or (isinstance(cell, float) and cell != cell)


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else is_missing(cell)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and bool({"content", "tool_calls", "function_call"} & {*value})


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS and part.keys() <= IMAGE_KEYS


def _role(given: Any, template: ChatTemplate, where: str) -> str:
    role = str(given).strip().lower()
    if role == "developer" and role in template.drops:
        return "system"
    if role in ROLES or f"'{role}'" in template.source or f'"{role}"' in template.source:
        return role
    if role == "function":  # OpenAI's older name
        return "tool"
    raise UserError(f'{where} has the role "{role}". Use one of {", ".join(ROLES)}.')


def _message(given: Message, template: ChatTemplate, where: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"] = _role(given.get("role"), template, where)
    content = message.get("content", "")
    if isinstance(content, list):
        if role == "assistant" and any(map(_is_thought, content)):
            thoughts = [_text(part["thinking"], role, where) for part in content if _is_thought(part)]
            message["reasoning_content"] = "".join(thoughts)
            content = [part for part in content if not _is_thought(part)]
        elif role != "assistant" and any(map(_is_image, content)):  # images.py puts them back
            message[IMAGE] = list(filter(_is_image, content))
            content = [{"type": "text", "text": IMAGE} if _is_image(part) else part for part in content]
    message["content"] = _text(content, role, where)

    calls = data(message.pop("tool_calls", None) or message.pop("function_call", None), where, "tool_calls")
    if calls:
        message["tool_calls"] = [_call(call, where) for call in as_list(calls)]
    drops_calls = calls and "tool_calls" in template.drops
    if drops_calls or role in template.drops:
        what = "tool_calls" if drops_calls else f'messages of the role "{role}"'
        raise UserError(f"{where}: the chat template leaves out {what}. Set chat.template to another.")
    return message


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking" and "thinking" in part


def _text(content: Any, role: str, where: str) -> str:
    """A message's content as one text."""
    if isinstance(content, str):
        return content
    parts = as_list(content)
    are_parts = parts and all(isinstance(x, dict) and "type" in x and x.keys() <= PART_KEYS for x in parts)
    if isinstance(content, int | float) or (role == "tool" and not are_parts):  # as a tool's own result is written
        return "" if is_blank(content) else json.dumps(content, ensure_ascii=False, default=str)
    texts = []
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind in IMAGE_PARTS and not _is_image(part):
            raise UserError(
                f'{where} has an image part with the key "{min(map(str, part.keys() - IMAGE_KEYS))}". Remove it. '
                "Sizes are set for all images at once, in model.processor_kwargs."
            )
        texts.append(part.get("text") if kind in TEXT_PARTS else part)
        if not isinstance(texts[-1], str):
            raise UserError(f"{where} has content that is not text: {part!r:.80}. Remove that part, or the row.")
    return "".join(texts)


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f'{where} has the tool call {call!r:.80}. Give it a "name" and "arguments".')
    arguments = function.get("arguments", function.get("parameters", function.get("args")))
    if not isinstance(arguments, dict):
        arguments = {} if is_blank(arguments) else data(arguments, where, f"arguments of {function['name']}")
    if not isinstance(arguments, dict):
        raise UserError(f"{where}: the arguments of {function['name']} are {arguments!r:.80}. Give them by name.")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def data(cell: Any, where: str, what: str) -> Any:
    """What a cell holds. Text that spells a list or an object, in JSON or as pandas writes it, is read exactly."""
    if not isinstance(cell, str):
        return _as_from_any_file(cell)
    if not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(cell.strip())  # literals only: nothing is run
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(
                f"{where}: the {what} are written as text that cannot be read ({error}): {cell!r:.80}. "
                "Save them with json.dumps, or as JSONL or parquet."
            ) from None


def _as_from_any_file(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as null, and turns 5 into 5.0 beside a 2.5."""
    if isinstance(value, dict):
        return {key: _as_from_any_file(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_from_any_file(item) for item in value]
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else float(value)
    return value
