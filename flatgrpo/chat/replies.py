"""Parse what the model wrote in a turn into reasoning, content and tool calls.

Model families write calls in different syntaxes. template.py finds out which one a chat template uses. What the model
wrote is only ever data: a name to look up, and arguments for the function of that name.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

Message = dict[str, Any]
Schema = dict[str, Any]  # a tool, described as a chat template takes it
ToolCall = dict[str, Any]  # {"name": ..., "arguments": {...}}
Calls = list[ToolCall | None]  # None stands for a malformed call


@dataclass(frozen=True)
class Syntax:
    """A way to write a tool call. Where there is none, we expect Hermes's: JSON between <tool_call> tags."""

    probe: str  # matches a call whose only argument, x, is a text that starts with "probe"
    # For calls between <tool_call> tags, the patterns of the name, of each argument, and of what follows them:
    opening: str = ""
    argument: str = ""
    closing: str = ""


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
BARE_JSON = Syntax(r'(?:<\|python_tag\|>)?\{"name": ?"\w+", ?"parameters": ?\{"x": ?"probe[\w-]+"\}\}')  # Llama 3.1
CHANNELS = Syntax(  # gpt-oss
    r'(?:<\|channel\|>)?(?:commentary)? to=functions\.\w+[\w <|>]*<\|message\|>\{"x": ?"probe[\w-]+"\}(?=<\|call\|>)'
)
SYNTAXES = FUNCTION_TAGS, KEY_VALUE_TAGS, BARE_JSON, CHANNELS
LLAMA_END_OF_CALL = "<|eom_id|>"  # Llama's models write it, though their template may not


@dataclass
class Reply:
    """One turn of the model, parsed."""

    message: Message  # for rewards and people: well-formed calls are under "tool_calls"
    for_template: Message  # as the model wrote it where possible, so that the next context extends this one
    calls: Calls


@dataclass
class ReplyParser:
    """Reads turns in one syntax. With only a tokenizer, it leaves every turn as it was written."""

    tokenizer: Any
    tools: Sequence[Schema] = ()
    syntax: Syntax | None = None
    needs_reasoning_apart: bool = False  # whether the template ignores <think> tags in a message's content

    @property
    def tokenizer_parses(self) -> bool:
        """A tokenizer may know its model's syntax where we do not."""
        return not self.syntax and bool(self.tokenizer.response_template)

    def malformed_notice(self) -> Message:
        """What the model is told of a call that cannot be read."""
        notice = "Error: malformed tool call. It needs a name, and its arguments by name."
        if self.syntax in (BARE_JSON, CHANNELS):
            notice += " Make one call, and end the turn with it."
        # A template whose syntax we do not know may refuse a tool's result that follows no call.
        return {"role": "user" if self.tokenizer_parses else "tool", "content": notice}

    def parse(self, text: str, end: str, context: str) -> Reply:
        """Read a turn that was written after `context`. `end` is the text of its stop token, if it has one."""
        written = assistant(text)
        if self.syntax is CHANNELS:
            return self._parse_channels(text + end, context)
        if not self.tools:
            return Reply(written, written, [])
        if self.tokenizer_parses:
            try:
                message = assistant("") | self.tokenizer.parse_response(text + end, prefix=context, tools=self.tools)
                calls = [_checked(call["function"]) for call in message.get("tool_calls") or ()]
            except Exception:  # whatever the model wrote, the run goes on
                calls = [None]
            return Reply(message, message, calls) if all(calls) else Reply(written, written, [None])

        # A call that the model only thinks about is not made.
        reasoning, closing_tag, answer = text.rpartition("</think>")
        opens_reasoning = text.lstrip().startswith("<think>")
        if not closing_tag and (opens_reasoning or context.rstrip().endswith("<think>")):
            reasoning, answer = text, ""
        content, calls = self._bare_call(answer, end) if self.syntax is BARE_JSON else self.tagged_calls(answer)
        if self.syntax is None:
            message = assistant((reasoning + closing_tag + content).strip(), calls) if any(calls) else written
            return Reply(message, written, calls)
        reasoning = reasoning.lstrip().removeprefix("<think>").strip()
        if closing_tag and self.needs_reasoning_apart:
            written = assistant(answer.lstrip()) | {"reasoning_content": reasoning}
        elif opens_reasoning:  # the template writes any white space before the tag itself
            written = assistant(text.lstrip())
        return Reply(assistant(content.strip(), calls, reasoning_content=reasoning), written, calls)

    def tagged_calls(self, text: str) -> tuple[str, Calls]:
        """The text without its well-formed calls, and all the calls that it has in <tool_call> tags."""
        calls = []

        def take_out(block: re.Match[str]) -> str:
            body, closing_tag = block.groups()
            call = self._read_body(body) if closing_tag else None
            calls.append(call)
            return "" if call else block[0]

        return re.sub(r"(?s)<tool_call>(.*?)(</tool_call>|\Z)", take_out, text), calls

    def _read_body(self, body: str) -> ToolCall | None:
        """The call between one pair of <tool_call> tags.

        transformers' parser gives the arguments the types in the tool's schema. It never gets a whole turn: it would
        accept a call that is not closed, skip a broken argument, and lose every call because of one bad one.
        """
        syntax = self.syntax
        if syntax is None:
            return _checked(_from_json(body))
        if not re.fullmatch(rf"(?s)\s*{syntax.opening}(?>\s*{syntax.argument})*+\s*{syntax.closing}", body.rstrip()):
            return None
        field = {
            "open_pattern": rf"\A\s*{syntax.opening}",
            "content": "xml-inline",
            "content_args": {"tag_pattern": syntax.argument},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
        response_template = {"start_anchor": "<tool_call>", "fields": {"call": field}}
        try:
            return _checked(parse_response(body, response_template, prefix="", tools=[*self.tools])["call"]["function"])
        except (KeyError, RecursionError):
            return None

    def _bare_call(self, text: str, end: str) -> tuple[str, Calls]:
        """Llama's content and call. JSON that names no tool is an answer, unless a token marks it as a call."""
        content, tag, body = text.partition("<|python_tag|>")
        if not tag:
            content, body = "", text
        named = re.match(r"""(?s)\s*\{.*?["']name["']\s*:\s*["']([^"']*)""", body)
        looks_like_call = named and (named[1] in map(tool_name, self.tools) or '"parameters"' in body)
        if not (tag or looks_like_call or end == LLAMA_END_OF_CALL):
            return text, []
        found = _from_json(body)
        call = _checked(found, "parameters")
        if call and found.keys() <= {"type", "name", "parameters"}:
            return content, [call]
        return text, [None]

    def _parse_channels(self, text: str, context: str) -> Reply:
        """A turn of gpt-oss is several messages, each with a header that names its channel and maybe a recipient.

        Its template takes no turn as it was written, and no tool's result without a call to name it after.
        """
        thoughts, answers, sent = [], [], []
        # The prompt may have written the first header.
        last_message = context.rpartition("<|start|>")[2] if "<|start|>" in context else ""
        begun = "".join(last_message.partition("<|message|>")[:2]).removeprefix("assistant")
        for part in re.split(r"<\|(?:end|call|return)\|>", begun + text):
            header, separator, body = part.partition("<|message|>")
            if not (separator or "<|channel|>" in header or header.startswith(" to=")):
                header, body = "", part.removeprefix("<|start|>assistant")
            body = body.replace("<|channel|>", " ")  # the template refuses a message with channels in it
            recipient = re.search(r"\bto=(?:functions\.)?([\w.-]*)", header)
            if recipient:
                sent.append((recipient[1], body))
            elif body and "<|channel|>analysis" in header:
                thoughts.append(body)
            elif body:
                answers.append(body)
        reasoning, content = "\n".join(thoughts), "\n".join(answers)

        ends_with_call = text.endswith("<|call|>")
        calls: Calls = []
        for_template = assistant(content, thinking=reasoning)
        if self.tools and (sent or ends_with_call):
            name, body = sent[-1] if sent else ("", "")
            call = {"name": name, "arguments": _from_json(body)}
            is_well_formed = name and ends_with_call and len(sent) == 1 and _checked(call)
            calls = [call if is_well_formed else None]
            if not is_well_formed:
                content += f"\n{body}"
                call["arguments"] = body
            for_template = assistant("", [call], thinking="\n".join(thoughts + answers))  # one text fits before a call
        return Reply(assistant(content.strip(), calls, reasoning_content=reasoning.strip()), for_template, calls)


def assistant(content: str, calls: Sequence[ToolCall | None] = (), **optional: Any) -> Message:
    """A message of the assistant. Malformed calls and empty optional keys are left out."""
    optional["tool_calls"] = [{"type": "function", "function": call} for call in calls if call]
    return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}


def tool_name(schema: Schema) -> Any:
    """A dataset may give a tool's schema with or without the outer {"type": "function", "function": ...}."""
    function = schema.get("function")
    return (function if isinstance(function, dict) else schema).get("name")


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _checked(call: Any, arguments_key: str = "arguments") -> ToolCall | None:
    """The call, if it has a name and its arguments are a dict."""
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get(arguments_key, {})
        if isinstance(arguments, dict):
            return {"name": call["name"], "arguments": arguments}
    return None
