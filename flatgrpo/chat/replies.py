"""Parse what the model wrote in a turn into reasoning, answer and tool calls.

Model families write calls in different syntaxes. template.py finds out which one a chat template uses. What the model
wrote is only ever data: a name to look up, and arguments for the function of that name.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import parse_response

from flatgrpo.chat.reasoning import REASONING_KEYS, answer_of, answer_start, open_mark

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
    first_tag: str = "<tool_call>"  # shows that a call was meant, even with no <tool_call> before it


FUNCTION_TAGS = Syntax(  # Qwen3.5
    r"<tool_call>\s*<function=\w+>\s*<parameter=x>\s*probe[\w-]+\s*</parameter>\s*</function>\s*</tool_call>",
    opening=r"<function=(?P<name>[^<>\s]+)>",
    argument=r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>(?:(?!</?parameter[=>]|</function>\s*</tool_call>).)*?)\n?</parameter>",
    closing="</function>",
    first_tag="<function=",
)
KEY_VALUE_TAGS = Syntax(  # GLM-4.5
    r"<tool_call>\w+\s*<arg_key>x</arg_key>\s*<arg_value>probe[\w-]+</arg_value>\s*</tool_call>",
    opening=r"(?P<name>[\w.-]++)",
    argument=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!</?arg_(?:key|value)>).)*)</arg_value>",
    first_tag="<arg_key>",
)
BARE_JSON = Syntax(r'(?:<\|python_tag\|>)?\{"name": ?"\w+", ?"parameters": ?\{"x": ?"probe[\w-]+"\}\}')  # Llama 3.1
CHANNELS = Syntax(  # gpt-oss
    r'(?:<\|channel\|>)?(?:commentary)? to=functions\.\w+[\w <|>]*<\|message\|>\{"x": ?"probe[\w-]+"\}(?=<\|call\|>)'
)
SYNTAXES = FUNCTION_TAGS, KEY_VALUE_TAGS, BARE_JSON, CHANNELS
LLAMA_END_OF_CALL = "<|eom_id|>"  # Llama's models write it, though their template may not
CALL_KEYS = ("type", "id", "name")
JSON_OBJECT = r'\s*\{(?:"(?:\\.|[^"\\])*+"|[^"<])*+'  # up to the first tag that is outside its strings


@dataclass
class Reply:
    """One turn of the model, parsed."""

    message: Message  # for rewards and people: well-formed calls are under "tool_calls"
    for_template: Message  # as the model wrote it where possible, so that the next context extends this one
    answer: str  # without reasoning and calls. It is empty if the reasoning is unfinished, or a call is malformed.
    calls: Calls = field(default_factory=list)
    parsed: Message | None = None  # in place of `for_template`, if rendering that does not give the sampled text
    call_ids: list[str] = field(default_factory=list)  # one for each of `calls`

    def number_calls(self, first: int) -> None:
        """Give each call an id, by which a template pairs it with its result. The model may have written one."""
        listed = iter(self.message.get("tool_calls", ()))
        for number, call in enumerate(self.calls, first):
            entry = next(listed) if call else {}
            if not re.fullmatch("[A-Za-z0-9]{9}", str(entry.get("id"))):
                entry["id"] = call_id(number)
            self.call_ids.append(entry["id"])


@dataclass
class ReplyParser:
    """Reads turns in one syntax. With no tools it finds no calls, and only tells the answer from the reasoning."""

    tokenizer: Any
    tools: Sequence[Schema] = ()
    syntax: Syntax | None = None
    needs_reasoning_apart: bool = False  # whether the template ignores <think> tags in a message's content
    drops_calls: bool = False  # whether it ignores a message's "tool_calls"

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
        if self.syntax is CHANNELS:
            return self._parse_channels(text, end, context)
        if self.tokenizer_parses:
            return self._parse_by_tokenizer(text, end, context)

        # A tag within a call's arguments is text, so we look for tags only in a copy that has the calls blanked out.
        found = self.find_calls(text) if self.tools else {}
        blanked = list(text)
        for first, last in found:
            blanked[first:last] = "_" * (last - first)
        start = answer_start("".join(blanked), context)
        is_finished, start = start is not None, len(text) if start is None else start

        content, position = "", start
        calls: Calls = []
        for (first, last), call in found.items():
            if first >= start:  # a call that the model only thinks about is not made
                calls += [*self._malformed_in(text[position:first]), call]
                content, position = content + text[position:first], last
        calls += self._malformed_in(text[position:])
        content += text[position:]
        if self.tools and is_finished and end == LLAMA_END_OF_CALL:
            calls = calls or [None]
        answer = answer_of(content) if all(calls) else ""

        message = written = assistant(text)
        reasoning = text[:start].strip().removeprefix("<think>").removesuffix("</think>").strip()
        if self.syntax and self.tools:
            message = assistant(content.strip(), calls, reasoning_content=reasoning)
        elif any(calls):
            message = assistant((text[:start] + content).strip(), calls)
        if self.syntax and start and is_finished and self.needs_reasoning_apart:
            written = assistant(text[start:].lstrip()) | {"reasoning_content": reasoning}
        elif self.syntax and text.lstrip().startswith("<think>"):  # the template writes any space before the tag
            written = assistant(text.lstrip())
        return Reply(
            message, written, answer, calls, message if calls and all(calls) and not self.drops_calls else None
        )

    def served(self, reply: Reply, end: str, context: str, knows_think: bool) -> Message:
        """The reply as an API gives it, with reasoning apart. Unless the template `knows_think`, that tag is text."""
        message = reply.for_template if self.tokenizer_parses and not reply.calls else reply.message
        content = str(message["content"] or "").removesuffix(end)
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
        is_split = self.syntax is CHANNELS or self.tokenizer_parses or (self.syntax and self.tools)
        thinks = open_mark(context) == "<think>" or (knows_think and content.lstrip().startswith("<think>"))
        if thinks and not is_split:
            reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
            content = content.lstrip()
        served = assistant(content, reasoning_content=reasoning.strip())
        if any(reply.calls):
            served["tool_calls"] = [call | {"function": _checked(call["function"])} for call in message["tool_calls"]]
        return served

    def find_calls(self, text: str) -> dict[tuple[int, int], ToolCall]:
        """The well-formed calls in a text, by where they start and end."""
        syntax = self.syntax
        if syntax is None:
            pattern = rf"<tool_call>(?P<body>{JSON_OBJECT})</tool_call>"
        elif syntax is BARE_JSON:  # the call is all that follows the reasoning, or Llama's tag
            pattern = rf"(?:<\|python_tag\|>|\A|(?<=</think>))(?P<body>{JSON_OBJECT})\Z"
        else:
            body = rf"\s*{syntax.opening}(?>\s*{syntax.argument})*+\s*{syntax.closing}"
            pattern = rf"<tool_call>(?P<body>{body})\s*</tool_call>"
        calls = {match.span(): self._read_body(match["body"]) for match in re.finditer(pattern, text, re.DOTALL)}
        return {span: call for span, call in calls.items() if call}

    def _malformed_in(self, text: str) -> list[None]:
        """One for each attempt at a call in a text that has no well-formed one. JSON must name a tool to count."""
        if not self.tools:
            return []
        named = re.search(r"""(?m)^ *\{[^{}]{0,200}?["']name["']\s*:\s*["']([^"']*)""", text)
        names = list(map(tool_name, self.tools))
        is_bare_call = (named and named[1] in names) or any(f"<function={name}>" in text for name in names)
        if self.syntax is BARE_JSON:
            return [None] if is_bare_call or (named and '"parameters"' in text) or "<|python_tag|>" in text else []
        first_tag = self.syntax.first_tag if self.syntax else "<tool_call>"
        attempts = re.findall(rf"(?s)(?:<tool_call>|{first_tag}).*?(?:</tool_call>|\Z)|</tool_call>", text)
        return [None] * (len(attempts) or bool(is_bare_call))

    def _read_body(self, body: str) -> ToolCall | None:
        """The call in a text that has the shape of one.

        transformers' parser gives the arguments the types in the tool's schema. It never gets a whole turn: it would
        accept a call that is not closed, skip a broken argument, and lose every call because of one bad one.
        """
        syntax = self.syntax
        if syntax is None:
            return _checked(_from_json(body))
        if syntax is BARE_JSON:
            found = _from_json(body)
            call = _checked(found, "parameters")
            return call if call and ("parameters" in found or call["name"] in map(tool_name, self.tools)) else None
        call_field = {
            "open_pattern": rf"\A\s*{syntax.opening}",
            "content": "xml-inline",
            "content_args": {"tag_pattern": syntax.argument},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
        response_template = {"start_anchor": "<tool_call>", "fields": {"call": call_field}}
        try:
            return _checked(parse_response(body, response_template, prefix="", tools=[*self.tools])["call"]["function"])
        except (KeyError, RecursionError):
            return None

    def _parse_by_tokenizer(self, text: str, end: str, context: str) -> Reply:
        written = assistant(text)
        try:
            message = assistant("") | self.tokenizer.parse_response(text + end, prefix=context, tools=self.tools)
            calls = [_checked(call["function"]) for call in message.get("tool_calls") or ()]
        except Exception:  # whatever the model wrote, the run goes on
            calls = [None]
        if calls and not self.tools:  # with no tools to run, the text of a call is the answer
            return Reply(written, written, answer_of(text, context))
        if not all(calls):
            return Reply(written, written, "", [None])
        answer = answer_of(str(message["content"] or "").removesuffix(end))
        if not calls and answer_start(text, context) is None:
            answer = ""
        if not self.tools:
            return Reply(written, message, answer)
        return Reply(message, written if self.drops_calls else message, answer, calls)

    def _parse_channels(self, text: str, end: str, context: str) -> Reply:
        """A turn of gpt-oss is several messages, each with a header that names its channel and maybe a recipient.

        Its template needs each turn as a structured message, and a call before each tool's result.
        """
        thoughts, answers, sent = [], [], []
        # The prompt may have written the first header.
        last_message = context.rpartition("<|start|>")[2] if "<|start|>" in context else ""
        begun = "".join(last_message.partition("<|message|>")[:2]).removeprefix("assistant")
        text = begun + text + end
        for part in re.split(r"<\|(?:end|call|return)\|>", text):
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
        message = assistant(content.strip(), calls, reasoning_content=reasoning.strip())
        return Reply(message, for_template, "" if calls else answer_of(text.removesuffix(end)), calls)


def call_id(number: int) -> str:
    """Of a conversation's call with this number. Mistral's templates demand nine letters or digits."""
    return f"call{number % 100_000:05d}"


def add_call_ids(messages: list[Message]) -> list[Message]:
    """Give an id to each call that has none. A result that names no call gets the next one's, of its tool if it can."""
    count = 0
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "assistant":
            unanswered = list(message.get("tool_calls", ()))
            for call in unanswered:
                call.setdefault("id", call_id(count))
                count += 1
        elif message["role"] == "tool" and unanswered:
            own = (call for call in unanswered if call["function"]["name"] == message.get("name"))
            answered = message.setdefault("tool_call_id", next(own, unanswered[0])["id"])
            unanswered = [call for call in unanswered if call["id"] != answered]
    return messages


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
    """The call, if it has a name, its arguments are a dict, and no other key could be holding them."""
    if isinstance(call, dict) and isinstance(call.get("name"), str) and call.keys() <= {*CALL_KEYS, arguments_key}:
        arguments = call.get(arguments_key, {})
        if isinstance(arguments, dict):
            return {"name": call["name"], "arguments": arguments}
    return None
