"""Turn messages into the text that the model reads. Prompts, later turns and supervised rows all go through here.

Chat templates differ in what they accept, and drop what they do not know without a word. So `ChatTemplate` first shows
its template a few probe conversations, and adapts every message to what it finds. The model's name plays no part.
"""

import json
import os
import re
import uuid
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase as Tokenizer

from flatgrpo.chat import replies
from flatgrpo.chat.reasoning import REASONING_KEYS, open_mark
from flatgrpo.chat.replies import Message, ReplyParser, Schema, add_call_ids, assistant, tool_name
from flatgrpo.config import ChatConfig
from flatgrpo.errors import UserError, brief

PROBE = "probe7text"
QUESTION = {"role": "user", "content": "q"}
PROBE_FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}, "required": []}}
PROBE_TOOLS = [{"type": "function", "function": PROBE_FUNCTION}]
MARK = uuid.uuid4().hex  # no model or dataset writes this
EMPTY_REASONING = r"(?:<think>\s*)?(?:</think>\s*)?"
FEW_EXCHANGES = 8  # a conversation with more is abridged for rendering; see `render_next`


class ChatTemplate:
    """A tokenizer's chat template, with the tools and the template arguments that every conversation has."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Schema] = (),
        kwargs: dict[str, Any] | None = None,
        settings: ChatConfig | None = None,
    ):
        self.tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        self.tools = tools
        self.kwargs = ({"tools": tools} if tools else {}) | (kwargs or {})
        self.settings = settings or ChatConfig()
        self.abridges = True  # see `render_next`. Its probes do not cover all that an agent may send.

        # The form in which the template reads a message. Each probe is adapted to what the ones before it found.
        self.needs_parts = self.needs_json_arguments = False
        self.reasoning_key = ""
        user = {"role": "user", "content": PROBE}
        self.needs_parts = PROBE not in self._probe(user) and PROBE in self._probe(_as_parts(user))
        arguments = {"x": PROBE}
        as_dict, as_json = self._probe_call(arguments), json.dumps(arguments)
        misreads_dict = not as_dict or repr(arguments) in as_dict
        self.needs_json_arguments = misreads_dict and as_json in self._probe_call(as_json)
        needs_reasoning_apart = False  # whether it ignores <think> tags in the content
        for key in ("reasoning_content", "thinking"):
            apart = self._probe(QUESTION, assistant("a") | {key: PROBE})
            if key in self.source and PROBE in apart:
                self.reasoning_key = key
                needs_reasoning_apart = apart.split() != self._probe(QUESTION, assistant(f"{PROBE}</think>a")).split()
                break

        # The roles, and "tool_calls", that it accepts and does not write.
        written = {role: self._probe(user | {"role": role}, QUESTION) for role in ("system", "developer")}
        written |= {"tool_calls": self._probe_call(arguments), "tool": self._probe_call({}, result=PROBE)}
        self.drops = {name for name, text in written.items() if text and PROBE not in text}

        # What it writes after the assistant's text, and after a call. A call starts where the two kinds of turn differ.
        self.after_last_turn = self._probe(QUESTION, assistant(PROBE)).partition(PROBE)[2].strip()
        self.after_earlier_turn = self._probe(QUESTION, assistant(PROBE), QUESTION).partition(PROBE)[2].strip()
        calling, answering = written["tool_calls"], self._probe(QUESTION, assistant(PROBE), tools=PROBE_TOOLS)
        call = calling.removeprefix(_common_prefix(calling, answering))
        self.syntax, self.after_call = None, ""
        for syntax in replies.SYNTAXES:
            if match := re.match(rf"\s*{EMPTY_REASONING}{syntax.probe}", call):
                self.syntax, self.after_call = syntax, call[match.end() :].strip()
        self.parser = ReplyParser(tokenizer, tools, self.syntax, needs_reasoning_apart, "tool_calls" in self.drops)

    def render(self, messages: list[Message], where: str, tools: Sequence[Schema] = ()) -> str:
        """The context of the assistant's next turn. A last message from the assistant is continued.

        `where` names the conversation in errors, and `tools` are those that only this conversation has.
        """
        prefilled = messages[-1]["role"] == "assistant"
        preserved = self._preserved_turns(messages[:-1] if prefilled else messages)
        text = self._render(
            messages, preserved, where, tools, add_generation_prompt=not prefilled, continue_final_message=prefilled
        )
        for name in map(tool_name, tools):
            if name not in text:
                raise UserError(
                    f'{where}: the chat template does not tell the model about the tool "{name}". Set chat.template '
                    "to one that lists `tools`, or describe the tool in data.system_prompt. "
                    'To go without the tools of a dataset, set data.tools_column to "".'
                )
        return text

    def render_next(
        self,
        context: str,
        turn: str,
        history: list[Message],
        answers: list[Message],
        where: str,
        tools: Sequence[Schema],
    ) -> str:
        """The same text as rendering `history + answers`, without the cost of rendering all of a long history.

        `history` ends with the model's turn, whose text is `turn`, and `context` is all the text up to its end. We
        render only the prompt and the last two exchanges. If the answers just add text there, they add it here too.
        """
        # An exchange starts with a turn of the model. A user's message makes many templates strip the reasoning of all
        # turns since the user's previous one, so before such a message, those count as one exchange.
        starts = [i for i, message in enumerate(history) if i and message["role"] == "assistant"]
        if answers[-1]["role"] == "user":
            starts = [i for i in starts if history[i - 1]["role"] == "user"]
        if self.abridges and len(starts) > FEW_EXCHANGES and self._writes_exchanges_alike:
            abridged = history[: starts[0]] + history[starts[-2] :]
            before = self.render(abridged[:-1], where, tools) + turn
            after = self.render(abridged + answers, where, tools)
            if after.startswith(before):
                return context + after.removeprefix(before)
        return self.render(history + answers, where, tools)

    def render_turn(self, messages: list[Message], where: str, tools: Sequence[Schema] = ()) -> tuple[str, str]:
        """The context of the last message, and what a model would have to write there, its reasoning included."""
        *history, turn = messages
        context = self.render(history, where, tools)
        questions = [message for message in history if message["role"] not in ("assistant", "tool")]
        if self.syntax is replies.CHANNELS and 0 < len(questions) < len(history):
            # An answer makes this template drop the reasoning of the calls before it, which the model saw as it wrote.
            return context, self.render_turn([*questions, turn], where, tools)[1]

        text = self._written_after(context, messages, where, tools)
        if self.syntax and not self.after_last_turn:  # as in GLM, a turn ends with the next role's token
            following = self.after_call if turn.get("tool_calls") else self.after_earlier_turn
            text += str(self.tokenizer.decode(self._opening_token(following)))
        return context, text

    def _written_after(self, context: str, messages: list[Message], where: str, tools: Sequence[Schema]) -> str:
        """The text of the last message, for a model whose prompt is `context`."""
        *history, turn = messages
        preserved = self._preserved_turns(history)
        reasoning, _, answer = _whole_content(turn).rpartition("</think>")
        reasoning = reasoning.replace("<think>", "").strip()
        unreasoned = self._render(
            [*history, _with_content(turn, answer) if reasoning else turn], preserved, where, tools
        )
        ways = [preserved]  # the template's own way first
        if "</think>" in self.source or not any(key in self.source for key in REASONING_KEYS):
            ways.append([*preserved, len(history)])
        for kept in ways:
            text = self._render(messages, kept, where, tools)
            drops_reasoning = reasoning and "".join(text.split()) == "".join(unreasoned.split())
            if text.startswith(context) and not drops_reasoning:
                return text.removeprefix(context)

        # The generation prompt has text that a finished turn lacks, such as an empty thought or the system prompt.
        # So we take what the template writes from the turn's content on, and put that after the generation prompt.
        head, mark, _ = self._render([*history, assistant(MARK)], preserved, where, tools).partition(MARK)
        text, is_open = unreasoned.removeprefix(_common_prefix(head, unreasoned)), open_mark(context)
        if mark and is_open == "<think>":
            closing = re.search(r"</think>\s*\Z", head)  # as the template writes it, if it does
            return f"{reasoning}\n{closing[0] if closing else '</think>'}{text}".lstrip()
        if mark and not (is_open or reasoning):
            return text
        advice = "Remove it from the data, or turn thinking on" if reasoning else "Turn thinking off"
        raise UserError(
            f"{where}: the chat template cannot write the reasoning of message {len(messages)} after its generation "
            f"prompt. {advice} in data.chat_template_kwargs, or set chat.template to another."
        )

    def stop_token_ids(self, known: set[int]) -> set[int]:
        """The model's `known` end tokens, and the special tokens with which this template ends a turn or a call.

        We go by what the last turn and an earlier one have in common. A few templates end the two in different ways,
        and a few end a turn only by beginning the next.
        """
        tokenizer = self.tokenizer
        last, earlier = encode(self.after_last_turn, tokenizer), encode(self.after_earlier_turn, tokenizer)
        ending = _common_prefix(last, earlier) or last or earlier[:2]
        ending = [token for token in ending if str(tokenizer.decode([token])).strip()]
        found = set(self._opening_token(self.after_call))
        if self.syntax is replies.BARE_JSON:
            found.update(self._opening_token(replies.LLAMA_END_OF_CALL))
        if known.isdisjoint(ending):
            found |= set(ending[:1]) & tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id}
        return known | found

    def check_tools(self, opening: str) -> None:
        """Refuse a template that ignores tools or their results. `opening` is text that every prompt has."""
        self.render([{"role": "user", "content": opening}], "chat.tools", self.tools)
        self.check_calls(self.tools[0], opening)

    def check_calls(self, tool: Schema, opening: str) -> None:
        """Refuse a template that ignores a tool's result, or whose calls we could not read."""
        question, name = {"role": "user", "content": opening}, tool_name(tool)
        call = {"name": name, "arguments": {"x": PROBE}}
        # With reasoning in the turn, flags that cannot preserve a channel are refused now and not at the first call.
        turn = assistant("", [call], thinking="why" if self.syntax is replies.CHANNELS else "")
        result = {"role": "tool", "name": name, "content": "probe-result"}
        text = self.render(add_call_ids([question, turn, result]), "A tool call", [tool])
        if "probe-result" not in text:
            raise UserError('The chat template leaves out messages of the role "tool". Set chat.template to another.')
        if PROBE not in text:  # it writes no calls, but it or the system prompt may tell the model how to
            is_readable = "<tool_call>" in text
        elif self.syntax:
            is_readable = bool(re.search(self.syntax.probe, text))
        else:
            is_readable = call in self.parser.find_calls(text).values()
        if not (is_readable or self.parser.tokenizer_parses):
            raise UserError(
                "The chat template does not write calls as JSON in <tool_call> tags, or as those of Qwen3.5, "
                "Llama 3.1, gpt-oss or GLM-4.5 do, so the model's would go unnoticed. "
                "Set chat.template to one that does, or save a tokenizer with a response_template."
            )

    @cached_property
    def _writes_exchanges_alike(self) -> bool:
        """Whether each repeat of an exchange adds the same text, up to `chat.max_turns`.

        It does not if the template numbers its turns, or shortens old ones.
        """
        turn = assistant("", reasoning_content=PROBE) if self.reasoning_key else assistant(f"<think>{PROBE}</think>")
        exchanges = [[turn, QUESTION]]
        if self.tools:
            calling = assistant("", [{"name": "f", "arguments": {}}]) | turn
            exchanges.append([calling, {"role": "tool", "name": "f", "content": PROBE}])
        repeats = min(self.settings.max_turns, 256)
        for exchange in exchanges:
            try:
                once, twice, many = (self.render([QUESTION, *exchange * count], "") for count in (1, 2, repeats))
            except UserError:
                return False
            head = _common_prefix(once, twice)
            added = twice.removeprefix(head)[: len(twice) - len(once)]
            if many != head + added * (repeats - 1) + once.removeprefix(head):
                return False
        return True

    def _preserved_turns(self, messages: list[Message]) -> list[int]:
        """The indices of the turns whose reasoning the `chat.preserve` flags keep."""
        keeps_all, turns = self.settings.preserve_all_thinking, []
        if keeps_all or self.settings.preserve_thinking_between_tool_calls:
            for index, message in enumerate(messages):
                if message["role"] == "assistant":
                    turns.append(index)
                elif message["role"] == "user" and not keeps_all:
                    turns.clear()
        return turns

    def _render(
        self, messages: list[Message], preserved: list[int], where: str, tools: Sequence[Schema], **options: Any
    ) -> str:
        """Apply the template, and leave the reasoning of the `preserved` turns in.

        Templates such as Qwen3's strip the reasoning from earlier turns. To keep a turn whole, we show the template a
        mark in place of its content, and put the content back afterwards.
        """
        shown, contents, opening = list(messages), {}, None
        for index in preserved:
            message = self._adapt(messages[index])
            if "</think>" not in self.source and any(message.get(key) and key in self.source for key in REASONING_KEYS):
                raise UserError(
                    f"{where}: reasoning can be preserved only between <think> tags, and the chat template marks it in "
                    "another way. Turn the chat.preserve flags off, and set chat.template to one that keeps it."
                )
            if opening is None:  # a generation prompt may open the reasoning for the model, or even close it
                prompt = self._render(messages[:index] or messages, [], where, tools, add_generation_prompt=True)
                opening = re.findall(EMPTY_REASONING + r"\Z", prompt[-100:])[0]
            content = _whole_content(messages[index])
            if content and "</think>" in opening + content:
                contents[index] = content if content.lstrip().startswith("<think>") else opening + content
                shown[index] = _with_content(message, f"{MARK}{index}{MARK}")

        def restore(match: re.Match[str]) -> str:
            index, gap = int(match[1]), match[2]
            if messages[index].get("tool_calls") and not contents[index].rpartition("</think>")[2].strip():
                gap = ""  # the template took the mark for an answer, and set the calls off from it
            return contents[index] + gap

        options |= self.kwargs
        if tools:  # the conversation's own come first
            own_names = set(map(tool_name, tools))
            options["tools"] = [*tools, *(x for x in options.get("tools") or () if tool_name(x) not in own_names)]
        try:
            text = self._apply(shown, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{where}: the chat template refuses these messages ({brief(error)}).") from None
        return re.sub(rf"{EMPTY_REASONING}{MARK}(\d+){MARK}(\s*)", restore, text) if contents else text

    def _apply(self, messages: Sequence[Message], **options: Any) -> str:
        return str(self.tokenizer.apply_chat_template(list(map(self._adapt, messages)), tokenize=False, **options))

    def _adapt(self, message: Message) -> Message:
        """The message in the form that this template reads."""
        if self.needs_json_arguments and message.get("tool_calls"):
            message = deepcopy(message)
            for call in message["tool_calls"]:
                arguments = call["function"]["arguments"]
                if not isinstance(arguments, str):
                    call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
        if self.reasoning_key and message.get("reasoning_content"):
            message = {self.reasoning_key: message["reasoning_content"]} | message
        return _as_parts(message) if self.needs_parts else message

    def _probe(self, *messages: Message, **options: Any) -> str:
        """What the template writes, or "" if it refuses. It then refuses such a row too, in its own words."""
        try:
            return self._apply(messages, **options)
        except Exception:
            return ""

    def _probe_call(self, arguments: Any, result: str = "r") -> str:
        turn = assistant("", [{"name": "f", "arguments": arguments}])
        answer = {"role": "tool", "content": result, "name": "f"}
        return self._probe(*add_call_ids([QUESTION, turn, answer]), tools=PROBE_TOOLS)

    def _opening_token(self, text: str) -> list[int]:
        """The special token with which a text starts, if it does."""
        added, ids = self.tokenizer.added_tokens_decoder, encode(text, self.tokenizer)
        return [token for token in ids[:2] if token in added and text.startswith(added[token].content)][:1]


def encode(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def encode_after(before: str, text: str, tokenizer: Tokenizer) -> list[int]:
    """The tokens of `text` where it follows `before`. On its own, some tokenizers would put a space in front."""
    before = before[-128:]  # only the text near the seam matters
    head, whole = encode(before, tokenizer), encode(before + text, tokenizer)
    if whole[: len(head)] == head:
        return whole[len(head) :]
    return encode(text, tokenizer)  # one token spans the seam


def decode_after(before: list[int], ids: list[int], tokenizer: Tokenizer) -> str:
    """The text of `ids` where they follow `before`. On their own, some tokenizers would drop a leading space."""
    decode: Any = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    head, whole = decode(before[-8:]), decode(before[-8:] + ids)
    return whole.removeprefix(head) if whole.startswith(head) else decode(ids)


def tokenisable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _common_prefix(first: Any, second: Any) -> Any:
    """Of two texts, or of two lists of tokens."""
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are no paths)


def _as_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _whole_content(message: Message) -> str:
    """A message's text, with any reasoning from a key of its own put in front. Empty if the content is in parts."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        return ""
    for key in REASONING_KEYS:
        if message.get(key):
            return f"<think>\n{str(message[key]).strip()}\n</think>\n\n{content}"
    return content


def _with_content(message: Message, content: str) -> Message:
    """The message with other content, and no reasoning."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": content}
