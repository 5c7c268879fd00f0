"""An episode: the calls to the model on one prompt, its rewards, and the samples that they become.

Every sampled token is trained in exactly the context that it was sampled in. While each call's prompt extends the call
before it token for token, the calls form one row, and no token is ever made again from text. Where the chat template
has rewritten the history, say by stripping old reasoning, a new row starts. A single turn is an episode of one call.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from flatgrpo import workers
from flatgrpo.chat.replies import Message, Reply
from flatgrpo.chat.template import decode_after, encode_after
from flatgrpo.engine import Engine, Request, SamplingParams, draw_uniforms
from flatgrpo.prompts.source import Encoder, Prompt
from flatgrpo.rollouts import Sample


class AsyncEngine:
    """Lets episodes on the event loop await their requests, while the engine runs on the main thread.

    In `lockstep`, the engine moves only when every unfinished episode is waiting for it. Which requests share a pass
    then never depends on the clock, and so neither does the rounding: a run repeats bit for bit.
    """

    def __init__(self, engine: Engine, params: SamplingParams, episodes: int, lockstep: bool):
        self.engine = engine
        self.params = params
        self.unfinished = episodes
        self.lockstep = lockstep
        self.waiting: dict[Request, asyncio.Future[None]] = {}
        self.orders: deque[Callable[[], None]] = deque()  # for the main thread to carry out between two passes
        self.changed = asyncio.Event()
        # A completion's text leaves out stop and padding tokens, unless they are ordinary pieces of text.
        tokenizer = engine.tokenizer
        self.hidden_ids = {*params.stop_token_ids, tokenizer.pad_token_id} & tokenizer.added_tokens_decoder.keys()

    async def generate(self, request: Request) -> None:
        """Return when the engine has filled in the request."""
        finished = self.waiting[request] = asyncio.Future()
        self.orders.append(partial(self.engine.submit, request))
        self.changed.set()
        await finished

    def end_episode(self, episode: "Episode") -> None:
        self.unfinished -= 1
        self.orders.append(partial(self.engine.end_session, episode))
        self.changed.set()

    async def serve(self) -> None:
        """Step the engine until all episodes have ended."""
        while self.unfinished or self.orders:
            can_step = len(self.waiting) == self.unfinished if self.lockstep else self.waiting or self.orders
            if can_step:
                for request in await workers.call(self._step):
                    self.waiting.pop(request).set_result(None)
            else:
                self.changed.clear()
                await self.changed.wait()

    def _step(self) -> list[Request]:
        """Run passes until some request finishes. It saves a trip to the event loop for every token."""
        while True:
            while self.orders:
                self.orders.popleft()()
            if not self.engine.busy:
                return []
            if finished := self.engine.step():
                return finished


@dataclass
class Call:
    """One call to the model. Its prompt is all the tokens before it in its row."""

    ids: list[int]  # the completion, with its stop token
    text: str  # the same for people, without stop and padding tokens
    logprobs: Sequence[float] = ()  # a supervised turn has none
    support_sizes: Sequence[int] = ()  # how many tokens top-k and top-p left to sample from


@dataclass
class Row:
    """Calls that extend each other, and the tokens between them."""

    prompt: str  # the context of the first call
    prompt_len: int
    images: tuple[bytes, ...]
    ids: list[int]
    loss_mask: list[bool]  # true for the tokens of the calls' completions
    calls: list[Call] = field(default_factory=list)
    evictions: list[dict[str, int]] | None = None

    def spread(self, values: Iterator[Any]) -> list[Any]:
        """A column that has the next of the values at each completion token, and 0 elsewhere."""
        return [next(values) if is_completion else 0 for is_completion in self.loss_mask]


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    encoder: Encoder
    max_turns: int = 1
    seed: tuple[int, ...] = ()
    uniforms: Any = None  # [max_new_tokens] the random numbers of the next turn

    rows: list[Row] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # those of all rows
    text: str = ""  # of the last row
    last_turn: str = ""  # the text of the last call, with its stop token
    history: list[Message] = field(default_factory=list)  # the whole conversation, as the chat template gets it
    messages: list[Message] = field(default_factory=list)  # those after the prompt, as rewards get them
    finish_reason: str = ""  # "stop", "length", "turns" or "error"; empty until then
    error: str = ""  # why it cannot be scored, if its environment failed
    scores: dict[str, Any] = field(default_factory=dict)  # its rewards and metrics, by the names of their columns

    @property
    def done(self) -> bool:
        return bool(self.finish_reason)

    @property
    def reward(self) -> float | None:
        return self.scores.get("reward")

    @property
    def completion(self) -> str:
        return "\n".join(call.text for call in self.calls)

    @property
    def completion_ids(self) -> list[int]:
        return [token for call in self.calls for token in call.ids]

    def start(self, prompt: Prompt) -> None:
        """Begin with this prompt: the dataset's, or what the environment has made of it."""
        self.prompt = prompt
        self.history = [] if isinstance(prompt.content, str) else list(prompt.content)
        self._new_row(prompt.text, list(prompt.ids), prompt.images)

    async def chat(self, engine: AsyncEngine) -> Reply:
        """Let the model write its next turn, and record it. The episode is done if nobody could answer that turn."""
        row, context = self.rows[-1], self.text
        room = self.encoder.max_tokens - len(row.ids) if self.encoder.max_tokens else None
        session = self if self.max_turns > 1 else None  # the engine keeps a session's cache between its turns
        request = Request(list(row.ids), engine.params, self.uniforms[:room], row.images, session, row.prompt_len)
        await engine.generate(request)

        # Rewards get the turn without padding tokens. The template gets it whole, so that the next context extends it.
        decode = partial(decode_after, row.ids, tokenizer=self.encoder.tokenizer)
        ids = request.ids
        text_ids = ids[:-1] if ids[-1] in engine.params.stop_token_ids else ids
        visible_ids = [token for token in ids if token not in engine.hidden_ids]
        whole, text = decode(ids), decode(text_ids)
        visible = text if visible_ids == text_ids else decode(visible_ids)
        self.record(Call(ids, visible, request.logprobs, request.support_sizes), whole)
        row.evictions = request.evictions

        parse, end = self.encoder.template.parser.parse, whole[len(text) :]
        reply = parse(text, end, context)
        self.messages.append(reply.message if visible == text else parse(visible, end, context).message)
        if self.history and self.history[-1]["role"] == "assistant":
            begun = self.history.pop()["content"]  # the prompt had begun this turn
            reply = parse(begun + text, end, context.removesuffix(begun))
        self.history.append(reply.for_template)

        if request.finish_reason == "length":
            self.finish_reason = "length"
        elif reply.calls and len(self.calls) == self.max_turns:
            self.finish_reason = "turns"
        return reply

    def add(self, answers: list[Message]) -> None:
        """Go on with the tools' results or the user's message. With no answers, the episode ends.

        An answer that the model never gets to see is left out, so that no reward can take it for the model's own.
        """
        if not answers:
            self.finish_reason = "stop"
        elif len(self.calls) == self.max_turns:
            self.finish_reason = "turns"
        else:
            template, prompt = self.encoder.template, self.prompt
            context = template.render_next(self.text, self.last_turn, self.history, answers, prompt.where, prompt.tools)
            if self.set_context(context, prompt.images, self.encoder.max_tokens, exact=False):
                self.history += answers
                self.messages += answers
                (self.uniforms,) = draw_uniforms((*self.seed, len(self.calls)), 1, len(self.uniforms))
            else:
                self.finish_reason = "length"

    def fail(self, error: str) -> None:
        """End the episode unscored. If it never began, its prompt is its only row."""
        if not self.rows:
            self.start(self.prompt)
        self.finish_reason, self.error = "error", error

    def set_context(self, text: str, images: tuple[bytes, ...], limit: int | None = None, exact: bool = True) -> bool:
        """Make `text` the prompt of the next call. False, and no change, if that leaves no room within `limit`."""
        if self.rows and text.startswith(self.text) and images == self.rows[-1].images:
            row, added = self.rows[-1], encode_after(self.text, text.removeprefix(self.text), self.encoder.tokenizer)
            if limit and len(row.ids) + len(added) >= limit:
                return False
            row.ids += added
            row.loss_mask += [False] * len(added)
            self.text = text
        else:
            ids = self.encoder.encode(text, images, self.prompt.where, exact)
            if limit and len(ids) >= limit:
                return False
            self._new_row(text, ids, images)
        return True

    def record(self, call: Call, text: str) -> None:
        """Add a call whose prompt is the current context. `text` is that of all its tokens."""
        row = self.rows[-1]
        row.calls.append(call)
        row.ids += call.ids
        row.loss_mask += [True] * len(call.ids)
        self.calls.append(call)
        self.last_turn = text
        self.text += text

    def samples(self, **columns: Any) -> list[Sample]:
        """One sample for each row. They share the episode's scores, and these further columns."""
        columns |= {"prompt_id": self.prompt.id, "answer": self.prompt.answer, "source": self.prompt.source or None}
        columns = {name: value for name, value in columns.items() if value is not None} | self.scores
        # A value for each completion token, in the order of the calls. An iterator goes on from row to row.
        by_token = {
            "logprobs": list(chain(*(call.logprobs for call in self.calls))),
            "kept_counts": list(chain(*(call.support_sizes for call in self.calls))),
            "scores_by_token": columns.pop("scores_by_token", None),
        }
        iterators = {name: iter(values) for name, values in by_token.items() if values}
        samples = []
        for row in self.rows:
            own = {
                "input_ids": row.ids,
                "prompt_len": row.prompt_len,
                "loss_mask": row.loss_mask,
                "evictions": row.evictions,
                "image_files": row.images,
                "finish_reason": self.finish_reason or None,
                "prompt": row.prompt,
                "completion": "\n".join(call.text for call in row.calls),
            }
            own |= {name: row.spread(values) for name, values in iterators.items()}
            samples.append(Sample.from_columns(columns | own))
        return samples

    def _new_row(self, text: str, ids: list[int], images: tuple[bytes, ...]) -> None:
        self.rows.append(Row(text, len(ids), images, ids, [False] * len(ids)))
        self.text = text
