"""Structured output: which tokens may come next, if a turn must be JSON of some schema or a call of some tool.

llguidance works out the tokens. We only write its grammar, in Lark, around what the chat template writes for such a
turn. The sets of allowed tokens are stored with the rollouts, so the trainer needs no grammar.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from flatgrpo import rollouts
from flatgrpo.chat.reasoning import open_mark
from flatgrpo.chat.replies import Message, Schema, add_call_ids, assistant
from flatgrpo.chat.template import MARK, QUESTION, ChatTemplate
from flatgrpo.errors import UserError, brief, log_once

# As `json.dumps` spaces it. Given a choice, a model may write white space until its tokens run out.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
KEY, VALUE = f"k{MARK}", f"v{MARK}"  # stand for an argument in a call that the template writes


class Matcher:
    """Follows one request through its grammar."""

    def __init__(self, matcher: Any) -> None:
        self.matcher = matcher
        self.consumed = 0

    def allowed_after(self, ids: list[int]) -> bytes:
        """The set of tokens that may follow the sampled `ids`, as the rollouts store it."""
        if len(ids) < self.consumed:  # the engine has begun the request again
            self.matcher.reset()
            self.consumed = 0
        self.matcher.consume_tokens(ids[self.consumed :])
        self.consumed, bitmask = len(ids), self.matcher.compute_bitmask()
        if self.matcher.is_error():  # it then allows only the end
            log_once("warning: a reply was ended early, since its JSON schema got too costly to follow. Simplify it.")
        return rollouts.pack_allowed(bitmask)


class Grammars:
    """Makes matchers for one model."""

    def __init__(self, template: ChatTemplate, end_tokens: Iterable[int]) -> None:
        self.template = template
        self.end_tokens = sorted(token for token in end_tokens if token < len(template.tokenizer))

    def matcher(self, context: str, schema: Schema | None, tools: Sequence[Schema], is_chat: bool = True) -> Matcher:
        """For a turn after `context` that is JSON of the `schema`, or one call of one of the `tools`."""
        import llguidance

        choices = [self._call(tool.get("function", tool)) for tool in tools]
        if schema is not None:
            choices.append(self._fill(self._turn(assistant(VALUE)) if is_chat else VALUE, VALUE, _json(schema)))
        rules = f"start: {self._reasoning(context, is_chat)} ({' | '.join(choices)})\n{self._thought_rule()}"
        matcher = llguidance.LLMatcher(self._vocabulary, rules, log_level=0)
        if matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
            raise UserError(f"The JSON schema cannot be enforced ({cause:.300}). Simplify it.")
        return Matcher(matcher)

    @cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        try:
            saved = json.loads(self.template.tokenizer.backend_tokenizer.to_str())
            if saved["decoder"] == {"type": "Fuse"}:  # tokens that are plain text, which llguidance knows only this way
                saved["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, saved["decoder"]]}
            return llguidance.LLTokenizer(
                json.dumps(saved | {"padding": None, "truncation": None}), eos_token=self.end_tokens
            )
        except (AttributeError, ValueError) as error:
            raise UserError(f"Structured output cannot read this tokenizer ({brief(error)}). Go without.") from None

    def _reasoning(self, context: str, is_chat: bool) -> str:
        """A model that reasons in <think> tags may do so first, unless its prompt has closed them."""
        gap = r"/\n{0,2}/"
        if open_mark(context) == "<think>":
            return f"thought {gap}"
        if is_chat and "</think>" in self.template.source and not context.rstrip().endswith("</think>"):
            return f"({self._literal('<think>')} thought {gap})?"
        return ""

    def _thought_rule(self) -> str:
        if "</think>" in self._special_tokens:
            return f"thought: /(?s:.*)/ {self._literal('</think>')}"
        return r"thought[lazy]: /(?s:.*)<\/think>/"

    def _call(self, function: Schema) -> str:
        parameters: Schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if "properties" in parameters:  # a function takes no others, whether or not its schema says so
            parameters = {"additionalProperties": False} | parameters
        call = {"name": function["name"], "arguments": {KEY: VALUE}}
        if "tool_calls" in self.template.drops:
            text = f"<tool_call>{json.dumps(call)}</tool_call>"
        else:
            text = self._turn(assistant("", [call]))
        if as_json := re.search(rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}', text):
            return self._fill(text, as_json[0], _json(parameters))

        syntax = self.template.syntax
        tagged = re.search(rf"{syntax.argument}\s*", text, re.DOTALL) if syntax and syntax.argument else None
        if not tagged:
            raise UserError('A call cannot be forced in the syntax of this chat template. Leave tool_choice at "auto".')
        arguments = []
        for name, schema in parameters.get("properties", {}).items():
            rule = self._fill(tagged[0].replace(KEY, name), VALUE, self._bare_value(schema, parameters))
            arguments.append(rule if name in parameters.get("required", ()) else f"({rule})?")
        return self._fill(text, tagged[0], " ".join(arguments))

    def _bare_value(self, schema: Schema, parameters: Schema) -> str:
        """Between tags, a string has no quotes. It ends before the first "</"."""
        if schema.get("type") != "string":
            return _json(schema | {key: parameters[key] for key in ("$defs", "definitions") if key in parameters})
        if "enum" in schema:
            return f"({' | '.join(map(self._literal, schema['enum']))})"
        return r"/([^<]|<+[^<\/])*[^<\n]/"

    def _turn(self, message: Message) -> str:
        """What the model would write for this message, from after any reasoning to before the end token."""
        text = self.template.render_turn(add_call_ids([QUESTION, message]), "Structured output")[1]
        if "</think>" in text:
            text = text.partition("</think>")[2].lstrip()
        for end in self.template.tokenizer.convert_ids_to_tokens(self.end_tokens):
            text = text.partition(end)[0]
        return text

    def _fill(self, text: str, place: str, rule: str) -> str:
        """A rule for `text`, with another rule in `place` of a part of it."""
        before, _, after = text.partition(place)
        return f"{self._literal(before)} {rule} {self._literal(after)}"

    def _literal(self, text: str) -> str:
        special = self._special_tokens
        pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(f"<[{special[x]}]>" if x in special else json.dumps(x, ensure_ascii=False) for x in pieces if x)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        """No text in a grammar matches these. It has to name their ids."""
        added = self.template.tokenizer.added_tokens_decoder
        return {token.content: i for i, token in added.items() if self._vocabulary.is_special_token(i)}


load_grammars = lru_cache(maxsize=2)(Grammars)  # reading a vocabulary takes a second


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": SPACING})
