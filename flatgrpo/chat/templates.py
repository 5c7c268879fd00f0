"""What a chat template does with messages, found by showing it some. Templates drop what they do not know silently."""

import copy
import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from flatgrpo.chat import syntaxes
from flatgrpo.chat.syntaxes import Message, Syntax
from flatgrpo.files import common_length

PROBE = "probe7text"
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}, "required": []}}


@dataclass(frozen=True)
class Habits:
    needs_parts: bool = False  # it reads content only as a list of parts
    needs_json: bool = False  # it reads a call's arguments only as JSON text
    drops: frozenset[str] = frozenset()  # roles, and "tool_calls", that it takes and does not write
    after_last_turn: str = ""  # what it writes after the assistant's text, if that ends the conversation
    after_earlier_turn: str = ""  # and if the user goes on
    syntax: Syntax | None = None  # of its calls, if that is one of those in syntaxes.py
    after_call: str = ""  # and then what it writes from the end of a call on
    reasoning_key: str = ""  # under which it reads a turn's reasoning
    needs_reasoning_apart: bool = False  # it reads it only there, and not from <think> tags in the content


def habits(tokenizer: Tokenizer) -> Habits:
    return _habits(tokenizer, str(tokenizer.chat_template)) if tokenizer.chat_template else Habits()


@lru_cache(maxsize=8)
def _habits(tokenizer: Tokenizer, template: str) -> Habits:
    def written(*messages: Message, **options: Any) -> str | None:
        shown = [_as_parts(message) for message in messages] if needs_parts else list(messages)
        try:
            return str(tokenizer.apply_chat_template(shown, tokenize=False, **options))
        except Exception:  # a template that refuses a probe refuses such a row too, with its own words
            return None

    def said(role: str, text: str = PROBE) -> Message:
        return {"role": role, "content": text}

    def with_call(arguments: Any, result: str = "r") -> str | None:
        call = {"type": "function", "id": "a" * 9, "function": {"name": "f", "arguments": arguments}}
        answer = said("tool", result) | {"name": "f", "tool_call_id": "a" * 9}
        turn = said("assistant", "") | {"tool_calls": [call]}
        return written(question, turn, answer, tools=[{"type": "function", "function": FUNCTION}])

    needs_parts, question = False, said("user", "q")
    needs_parts = PROBE not in (written(said("user")) or "") and PROBE in (written(_as_parts(said("user"))) or "")
    arguments: Any = {"x": PROBE}
    as_object, as_json = with_call(arguments), f'{{"x": "{PROBE}"}}'
    needs_json = (as_object is None or repr(arguments) in as_object) and as_json in (with_call(as_json) or "")
    arguments = as_json if needs_json else arguments
    shown = {role: written(said(role), question) for role in ("system", "developer")}
    shown |= {"tool_calls": with_call(arguments), "tool": with_call("{}" if needs_json else {}, PROBE)}
    drops = frozenset(name for name, text in shown.items() if text is not None and PROBE not in text)
    endings = (written(question, said("assistant"), *more) or "" for more in ([], [question]))
    after_last, after_earlier = (text.partition(PROBE)[2] for text in endings)

    calling = shown["tool_calls"] or ""
    saying = written(question, said("assistant"), tools=[{"type": "function", "function": FUNCTION}]) or ""
    syntax, after_call = syntaxes.recognise(calling[common_length([*map(ord, calling)], [*map(ord, saying)]) :])
    keys = [key for key in ("reasoning_content", "thinking") if key in template]
    apart = {key: written(question, said("assistant", "a") | {key: PROBE}) or "" for key in keys}
    key = next((key for key, text in apart.items() if PROBE in text), "")
    inline = written(question, said("assistant", f"{PROBE}</think>a")) or ""
    needs_apart = bool(key) and inline.split() != apart[key].split()
    return Habits(needs_parts, needs_json, drops, after_last, after_earlier, syntax, after_call, key, needs_apart)


def adapted(message: Message, tokenizer: Tokenizer) -> Message:
    """A message in the form that this template reads."""
    found = habits(tokenizer)
    if found.needs_json and message.get("tool_calls"):
        calls = copy.deepcopy(message["tool_calls"])
        for function in (call["function"] for call in calls):
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        message = message | {"tool_calls": calls}
    if found.reasoning_key and message.get("reasoning_content"):
        message = {found.reasoning_key: message["reasoning_content"]} | message
    return _as_parts(message) if found.needs_parts else message


def _as_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def end_of_turn(tokenizer: Tokenizer, known: set[int]) -> set[int]:
    """The special tokens that end the assistant's turn, with a call or without, if none of the `known` ends does.

    We go by what the last turn and an earlier one have in common. A few templates end the two in different ways, and
    a few end a turn only by beginning the next.
    """
    found = habits(tokenizer)
    texts = (found.after_last_turn.strip(), found.after_earlier_turn.strip())
    last, earlier = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts)
    common = last[: common_length(last, earlier)]
    closing = [token for token in common or last or earlier[:2] if str(tokenizer.decode([token])).strip()]
    special = tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id}
    after_calls = (found.after_call, *found.syntax.ends) if found.syntax else ()
    of_calls = {token for text in after_calls for token in _opening_token(text, tokenizer)}
    return (set() if known & set(closing) else set(closing[:1]) & special) | of_calls - known


def unwritten_end(message: Message, tokenizer: Tokenizer) -> str:
    """If the template ends a turn only by beginning the next, the token with which a model ends this one."""
    found = habits(tokenizer)
    if not found.syntax or found.after_last_turn.strip():
        return ""
    following = found.after_call if message.get("tool_calls") else found.after_earlier_turn
    return str(tokenizer.decode(_opening_token(following, tokenizer)))


def _opening_token(text: str, tokenizer: Tokenizer) -> list[int]:
    """The special token with which a text starts, if it does."""
    added = tokenizer.added_tokens_decoder
    ids = tokenizer(text.strip(), add_special_tokens=False)["input_ids"]
    return [token for token in ids[:2] if token in added and text.lstrip().startswith(added[token].content)][:1]
