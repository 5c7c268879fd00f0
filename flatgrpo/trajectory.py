"""An episode's calls to the model, as the tokens that it read and wrote.

Every sampled token is trained once, in exactly the context that it was sampled in. A call whose text goes on from an
earlier call's starts with that call's very tokens, so the calls form a tree. They are stored in rows:

    row 0   call 1 ── call 2 ── call 4      each extends the one before it, token for token
    row 1               └────── call 5      a branch: it has the tokens of calls 1 and 2, masked out
    row 2   call 3                          a sub-agent, a summary, or a history that the chat template has rewritten
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flatgrpo.chat.grammar import Matcher
from flatgrpo.chat.replies import Message, Reply, Schema
from flatgrpo.chat.template import decode_after, encode_after, tokenisable
from flatgrpo.engine import AsyncEngine, Request
from flatgrpo.prompts.source import Encoder

SHOWN_CHARACTERS = 40  # of the place where two contexts differ


@dataclass(eq=False)
class Row:
    """Calls that extend each other, and the tokens between them. It becomes one `Sample`."""

    prompt: str  # the context of its first call
    prompt_len: int
    images: tuple[bytes, ...]
    role: str
    text: str = ""
    ids: list[int] = field(default_factory=list)
    calls: list["Call"] = field(default_factory=list)
    evictions: list[dict[str, int]] | None = None

    def per_token(self, by_call: list[list[Any]], elsewhere: Any) -> list[Any]:
        """A value for each of `ids`, from those for each call's sampled tokens."""
        values = [elsewhere] * len(self.ids)
        for call, own in zip(self.calls, by_call, strict=True):
            values[call.start : call.start + len(own)] = own
        return values


@dataclass(eq=False)
class Call:
    number: int  # in the episode, from 1
    row: Row
    parent: "Call | None"  # the call whose tokens it starts with
    start: int  # of its sampled tokens in the row
    text_start: int
    sampled: Request  # with no `prompt_ids`, which the row has
    text: str  # what the model wrote, with its stop token
    completion: str  # the same, without stop and padding tokens
    overridden: list[str] = field(default_factory=list)  # the fields of an agent's request that were not followed

    @property
    def end(self) -> int:
        return self.start + len(self.sampled.ids)

    @property
    def text_end(self) -> int:
        return self.text_start + len(self.text)


@dataclass
class Context:
    """What the model is to read in a call."""

    text: str
    ids: list[int]
    images: tuple[bytes, ...] = ()
    parent: Call | None = None
    role: str = ""  # the `model` of an agent's request

    @property
    def row(self) -> Row | None:
        """The row that it extends, if any."""
        if self.parent and self.parent is self.parent.row.calls[-1] and self.parent.row.role == self.role:
            return self.parent.row
        return None

    @property
    def prompt_len(self) -> int:
        return self.row.prompt_len if self.row else len(self.ids)


class Trajectory:
    def __init__(self, encoder: Encoder, where: str) -> None:
        self.encoder, self.where = encoder, where
        self.rows: list[Row] = []
        self.count = 0  # of calls

    def context(self, text: str, images: tuple[bytes, ...], exact: bool = False) -> Context:
        """Tokenise only what follows the longest call that `text` starts with. See `images.encode` for `exact`."""
        candidates: list[Call] = []
        for row in self.rows:
            if row.images == images and text.startswith(row.prompt):
                begins = (call for call in reversed(row.calls) if text.startswith(row.text[: call.text_end]))
                candidates += filter(None, [next(begins, None)])
        if not candidates:
            return Context(text, self.encoder.encode(text, images, self.where, exact), images)
        parent = max(candidates, key=lambda call: (call.text_end, call is call.row.calls[-1]))
        added = encode_after(text[: parent.text_end], text[parent.text_end :], self.encoder.tokenizer)
        return Context(text, parent.row.ids[: parent.end] + added, images, parent)

    def next_context(
        self,
        call: Call,
        reply: Reply,
        history: list[Message],
        answers: list[Message],
        tools: Sequence[Schema],
        images: tuple[bytes, ...],
    ) -> tuple[Context, list[Message]]:
        """The context of `history + answers`, and those messages as the template has got them.

        The history ends with `call`'s reply as the model wrote it. If the template does not give that back as it was
        written, it gets the parsed reply, as it would from any server.
        """
        template, before = self.encoder.template, call.row.text[: call.text_end]
        parsed = [*history[:-1], reply.parsed or history[-1]]
        if images != call.row.images:  # they are found by their markers, which the model may have written too
            messages = self.encoder.without_markers(parsed + answers)
            return self.context(tokenisable(template.render(messages, self.where, tools)), images), messages
        text = template.render_next(before, call.text, history, answers, self.where, tools)
        if reply.parsed and not text.startswith(before):
            history = parsed
            text = template.render_next(before, call.text, history, answers, self.where, tools)
        return self.context(tokenisable(text), images), history + answers

    async def sample(
        self,
        engine: AsyncEngine,
        context: Context,
        uniforms: Any,  # [the most tokens to sample]
        session: Hashable,
        matcher: Matcher | None,
        stop: Sequence[str] = (),  # besides the run's
    ) -> Call:
        """Let the model write, and record it."""
        params = replace(engine.params, stop=(*engine.params.stop, *stop))
        request = Request(context.ids, params, uniforms, context.images, session, context.prompt_len, matcher)
        await engine.generate(request)
        shown = [token for token in request.ids if token not in engine.hidden_tokens]
        text, completion = (decode_after(context.ids, ids, self.encoder.tokenizer) for ids in (request.ids, shown))
        return self.record(context, request, text, completion)

    def record(self, context: Context, sampled: Request, text: str, completion: str) -> Call:
        """Add a finished call, with its two texts."""
        row = context.row  # None if another call has extended that row meanwhile
        if row is None:
            row = Row(context.text, sampled.window_start or len(context.ids), context.images, context.role)
            self.rows.append(row)
        row.ids, row.text, row.evictions = context.ids + sampled.ids, context.text + text, sampled.evictions
        sampled.prompt_ids, sampled.matcher = [], None  # or memory would grow with the square of the calls
        sampled.uniforms, sampled.evictions = sampled.uniforms[:0].copy(), []
        self.count += 1
        call = Call(self.count, row, context.parent, len(context.ids), len(context.text), sampled, text, completion)
        row.calls.append(call)
        return call

    def described(self) -> list[dict[str, Any]]:
        """Each call in order, for the `calls` column. `read` is what its context adds to that of its `parent`."""
        calls = sorted((call for row in self.rows for call in row.calls), key=lambda call: call.number)
        return [
            {
                "parent": call.parent and call.parent.number,
                "model": call.row.role,
                "row": self.rows.index(call.row),
                "why": self._why_new(call.row) if call is call.row.calls[0] else "",
                "read": call.row.text[call.parent.text_end if call.parent else 0 : call.text_start],
                "wrote": call.completion,
                "tokens": len(call.sampled.ids),
                "finish_reason": call.sampled.finish_reason,
                "overridden": call.overridden,
            }
            for call in calls
        ]

    def _why_new(self, row: Row) -> str:
        parent = row.calls[0].parent
        if row is self.rows[0]:
            return "it is the first call"
        if parent and parent.row.role != row.role:
            return f"it names another model than call {parent.number}"
        if parent and parent is not parent.row.calls[-1]:
            following = parent.row.calls[parent.row.calls.index(parent) + 1]
            if not row.prompt.startswith(parent.row.text[: following.text_start]):
                return f"call {following.number} has continued call {parent.number} in another way"
        shared, other = self._closest(row)
        number = next((call for call in other.calls if shared < call.text_end), other.calls[-1]).number
        if other.images != row.images:
            return f"it has other images than call {number}"
        if shared == len(row.prompt):
            return f"it asks the same as call {number}"
        ours, theirs = (text[shared : shared + SHOWN_CHARACTERS] for text in (row.prompt, other.text))
        return f"after {shared:,} characters it has {ours!r}, where call {number} has {theirs!r}"

    def _closest(self, row: Row) -> tuple[int, Row]:
        """The most characters that the row's prompt shares with the start of an earlier row, and that row."""

        def shared(other: Row) -> int:
            lengths = range(1, len(row.prompt) + 1)
            return bisect_left(lengths, True, key=lambda length: not other.text.startswith(row.prompt[:length]))

        other = max(self.rows[: self.rows.index(row)], key=shared)
        return shared(other), other
