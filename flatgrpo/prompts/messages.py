"""Bring conversations and tool schemas into one form, as they come in from a dataset.

In that form a role is in lower case, content is text, a call is {"type", "function": {"name", "arguments"}} with its
arguments as an object, and no key is null. An image part leaves a mark in the text, and waits under a key of its
message until images.py puts it back. `where` names the row for an error.
"""

import ast
import json
import re
import uuid
from typing import Any

from flatgrpo.chat.replies import Message, Schema, add_call_ids, tool_name
from flatgrpo.chat.template import ChatTemplate
from flatgrpo.errors import UserError
from flatgrpo.rewards.reward import is_missing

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

    def __init__(self, message: str, kind: str = "unreadable") -> None:
        super().__init__(message)
        self.kind = kind  # "empty", "too long", "unanswered" or "unreadable"


def is_spelled_out(text: str) -> bool:
    """Whether a text is messages, as a CSV cell holds them. A question that goes on after quoting some is not."""
    if not LIST_OF_OBJECTS.match(text):
        return False
    keys = set(re.findall(r"""['"](\w+)['"]\s*:""", text))
    goes_on = not text.rstrip().endswith("]") and re.search(r"\}\s*\]", text)
    return (keys >= {"role", "content"} or keys >= {"from", "value"}) and not goes_on


def parse(cell: Any, template: ChatTemplate, where: str) -> list[Message]:
    """A cell's messages."""
    value = data(cell, where, "messages")
    if not (isinstance(value, list) and all(map(_is_message, cell if isinstance(cell, list) else value))):
        raise UserError(
            f'{where}: a conversation must be a list of {{"role", "content"}} messages, and a prompt must be text or '
            f"such a list, not {value!r:.80}. Check data.prompt_column or data.messages_column, and give each prompt "
            "its own row."
        )
    messages = [_message(message, template, where) for message in value]
    return add_call_ids(messages) if "tool_call_id" in template.source else messages


def schemas(cell: Any, where: str) -> list[Schema]:
    """The tools that a row describes."""
    if not any(isinstance(x, dict) or re.match(r"[\s\['\"]*\{", str(x)) for x in as_list(cell)):
        return []  # nothing, or words such as "hammer" that are for a reward
    found = []
    for schema in as_list(data(cell, where, "tools")):
        if isinstance(schema, str):  # parquet files often hold each as JSON text
            schema = data(schema, where, "tools")
        if not (isinstance(schema, dict) and isinstance(tool_name(schema), str)):
            raise UserError(
                f"{where}: the tools are {cell!r:.80}, not a list of JSON schemas with a name. "
                'If that column is not for the chat template, set data.tools_column to "".'
            )
        schema.pop("type", None)
        found.append({"type": "function", "function": schema.get("function") or schema})
    return found


def as_chat(content: Content) -> list[Message]:
    """Text becomes the user's message."""
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else is_missing(cell)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and bool({"content", "tool_calls", "function_call"} & {*value})


def _is_part(value: Any) -> bool:
    """A tool's result may be an object that happens to have the key "type"."""
    if not (isinstance(value, dict) and "type" in value):
        return False
    return value.keys() <= (IMAGE_KEYS if value["type"] in IMAGE_PARTS else PART_KEYS)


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
    content = message.setdefault("content", "")
    if not isinstance(content, str):
        message |= join_parts(content, role, where)
    calls = data(message.pop("tool_calls", None) or message.pop("function_call", None), where, "tool_calls")
    if calls:
        message["tool_calls"] = [_call(call, where) for call in as_list(calls)]
    if role in template.drops or (calls and "tool_calls" in template.drops):
        what = "tool_calls" if calls else f'messages of the role "{role}"'
        raise UserError(f"{where}: the chat template leaves out {what}. Set chat.template to another.")
    return message


def join_parts(content: Any, role: str, where: str) -> Message:
    """The keys that take the place of content which is not text: one text, and any reasoning and images."""
    parts = as_list(content)
    if isinstance(content, int | float) or (role == "tool" and not (parts and all(map(_is_part, parts)))):
        return {"content": "" if is_blank(content) else json.dumps(content, ensure_ascii=False, default=str)}
    joined: Message = {"content": ""}
    for part in parts:
        match part:
            case str():
                joined["content"] += part
            case {"text": str(text)} if part.get("type", "text") in TEXT_PARTS:
                joined["content"] += text
            case {"type": "thinking", "thinking": thought} if role == "assistant":
                earlier = joined.get("reasoning_content", "")
                joined["reasoning_content"] = earlier + join_parts(thought, role, where)["content"]
            case {"type": kind} if kind in IMAGE_PARTS and role != "assistant":
                if not _is_part(part):
                    raise UserError(
                        f'{where} has an image part with the key "{min(part.keys() - IMAGE_KEYS)}". Remove it. '
                        "Sizes are set for all images at once, in model.processor_kwargs."
                    )
                joined.setdefault(IMAGE, []).append(_as_from_any_file(part))
                joined["content"] += IMAGE
            case _:
                raise UserError(f"{where} has content that is not text: {part!r:.80}. Remove that part, or the row.")
    return joined


def _call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            arguments = function.get("arguments", function.get("parameters", function.get("args")))
        case _:
            raise UserError(f'{where} has the tool call {call!r:.80}. Give it a "name" and "arguments".')
    if not isinstance(arguments, dict):
        arguments = {} if is_blank(arguments) else data(arguments, where, f"arguments of {name}")
    if not isinstance(arguments, dict):
        raise UserError(f"{where}: the arguments of {name} are {arguments!r:.80}. Give them by name.")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def data(cell: Any, where: str, what: str) -> Any:
    """A copy of what a cell holds. Text that spells a list or an object, as JSON or pandas does, is read exactly."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return _as_from_any_file(cell)
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(cell.strip())  # literals only: nothing is run
        except Exception:  # it has five kinds of error
            raise UserError(
                f"{where}: the {what} are written as text that cannot be read ({error}): {cell!r:.80}. "
                "Save them with json.dumps, or as JSONL or parquet."
            ) from None


def _as_from_any_file(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as null, and turns 5 into 5.0 beside a 2.5."""
    if isinstance(value, dict):
        return {key: _as_from_any_file(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_as_from_any_file, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else float(value)
    return value
