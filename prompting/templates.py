"""What a chat template does with messages, found by showing it some. Templates drop what they do not know silently."""

import copy
import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from prompting.toolcalls import Message
from support.utils import common_length

PROBE = "probe7text"
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}, "required": []}}


@dataclass(frozen=True)
class Habits:
    needs_parts: bool = False  # it reads content only as a list of parts
    needs_json: bool = False  # it reads a call's arguments only as JSON text
    drops: frozenset[str] = frozenset()  # roles, and "tool_calls", that it takes and does not write
    after_last_turn: str = ""  # what it writes after the assistant's text, if that ends the conversation
    after_earlier_turn: str = ""  # and if the user goes on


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
    return Habits(needs_parts, needs_json, drops, *(text.partition(PROBE)[2] for text in endings))


def adapted(message: Message, tokenizer: Tokenizer) -> Message:
    """A message in the form that this template reads."""
    found = habits(tokenizer)
    if found.needs_json and message.get("tool_calls"):
        calls = copy.deepcopy(message["tool_calls"])
        for function in (call["function"] for call in calls):
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        message = message | {"tool_calls": calls}
    return _as_parts(message) if found.needs_parts else message


def _as_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def end_of_turn(tokenizer: Tokenizer, known: set[int]) -> set[int]:
    """The special token with which the template ends the assistant's turn, unless it uses one of the `known` ends.

    We go by what the last turn and an earlier one have in common. A few templates end the two in different ways, and
    a few end a turn only by beginning the next.
    """
    found = habits(tokenizer)
    texts = (found.after_last_turn.strip(), found.after_earlier_turn.strip())
    last, earlier = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts)
    common = last[: common_length(last, earlier)]
    closing = [token for token in common or last or earlier[:2] if str(tokenizer.decode([token])).strip()]
    special = tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id}
    return set() if known & set(closing) else set(closing[:1]) & special
