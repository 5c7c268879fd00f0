"""The ways to write a tool call besides JSON in <tool_call> tags: how a template shows each, and how to read it.

transformers' response parser reads tagged arguments, and gives them the types in the tool's schema. It does not get a
whole turn: it would take a call that is never closed, skip a broken argument, and lose every call for one bad one.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

Message = dict[str, Any]
Call = dict[str, Any]  # a name and arguments


@dataclass(frozen=True)
class Syntax:
    probe: str  # a pattern for a call whose one argument, x, is a text that starts with "probe"
    # If calls are in <tool_call> tags, patterns for what is between them:
    opening: str = ""
    argument: str = ""
    closing: str = ""
    ends: tuple[str, ...] = ()  # tokens with which models end a call, though the template may not


FUNCTION_TAGS = Syntax(  # Qwen3.5
    r"<tool_call>\s*<function=\w+>\s*<parameter=x>\s*probe[\w-]+\s*</parameter>\s*</function>\s*</tool_call>",
    opening=r"<function=(?P<name>[^<>\s]+)>",
    argument=r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    closing="</function>",
)
KEY_VALUE_TAGS = Syntax(  # GLM-4.5
    r"<tool_call>\w+\s*<arg_key>x</arg_key>\s*<arg_value>probe[\w-]+</arg_value>\s*</tool_call>",
    opening=r"(?P<name>[\w.-]++)",
    argument=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
BARE_JSON = Syntax(  # Llama 3.1
    r'(?:<\|python_tag\|>)?\{"name": ?"\w+", ?"parameters": ?\{"x": ?"probe[\w-]+"\}\}', ends=("<|eom_id|>",)
)
CHANNELS = Syntax(  # gpt-oss
    r'(?:<\|channel\|>)?(?:commentary)? to=functions\.\w+[\w <|>]*<\|message\|>\{"x": ?"probe[\w-]+"\}(?=<\|call\|>)'
)


def recognise(text: str) -> tuple[Syntax | None, str]:
    """The syntax of the probing call with which `text` starts, and what follows the call."""
    for syntax in (FUNCTION_TAGS, KEY_VALUE_TAGS, BARE_JSON, CHANNELS):
        if match := re.match(rf"\s*(?:<think>\s*)?(?:</think>\s*)?{syntax.probe}", text):
            return syntax, text[match.end() :]
    return None, ""


def tagged_call(body: str, syntax: Syntax, schemas: list[Any]) -> Call | None:
    """Read what is between a pair of <tool_call> tags."""
    if not re.fullmatch(rf"\s*{syntax.opening}(?>\s*{syntax.argument})*+\s*{syntax.closing}", body.rstrip(), re.DOTALL):
        return None
    field = {
        "open_pattern": rf"\A\s*{syntax.opening}",
        "content": "xml-inline",
        "content_args": {"tag_pattern": syntax.argument},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    try:
        found = parse_response(
            body, {"start_anchor": "<tool_call>", "fields": {"call": field}}, prefix="", tools=schemas
        )
    except RecursionError:
        return None
    return checked(found.get("call", {}).get("function"))


def bare_call(text: str, end: str, names: Collection[str]) -> tuple[str, list[Call | None]]:
    """A turn's content, and its call if it makes one. Other JSON is an answer, unless a token marks it as a call."""
    content, tag, body = text.partition("<|python_tag|>") if "<|python_tag|>" in text else ("", "", text)
    named = body.lstrip().startswith("{") and re.search(r"""["']name["']\s*:\s*["']([^"']*)""", body)
    if not (tag or end in BARE_JSON.ends or (named and (named[1] in names or '"parameters"' in body))):
        return text, []
    found = loaded(body)
    if not (isinstance(found, dict) and found.keys() <= {"type", "name", "parameters"}):
        return text, [None]
    call = checked({"name": found.get("name"), "arguments": found.get("parameters", {})})
    return content if call else text, [call]


def channels(text: str, context: str) -> tuple[str, str, list[tuple[str, str]]]:
    """A turn's reasoning, what it says to the user, and the recipient and text of each message to anyone else."""
    begun = "".join(context.rpartition("<|start|>")[2].partition("<|message|>")[:2]) if "<|start|>" in context else ""
    thoughts, said, sent = list[str](), list[str](), []
    for part in re.split(r"<\|(?:end|call|return)\|>", begun.removeprefix("assistant") + text):
        header, opened, body = part.partition("<|message|>")
        if not (opened or "<|channel|>" in header or header.startswith(" to=")):
            header, body = "", part.removeprefix("<|start|>assistant")
        body = body.replace("<|channel|>", " ")  # templates refuse a message with channels in it
        if recipient := re.search(r"\bto=([\w.-]*)", header):
            sent.append((recipient[1].removeprefix("functions."), body))
        elif body:
            (thoughts if "<|channel|>analysis" in header else said).append(body)
    return "\n".join(thoughts), "\n".join(said), sent


def loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def checked(call: Any) -> Call | None:
    if isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict):
        return {"name": call["name"], "arguments": call.get("arguments", {})}
    return None
