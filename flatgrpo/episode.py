"""An episode: the calls to the model on one prompt, its rewards, and the samples that they become.

Every sampled token is trained in exactly the context that it was sampled in. While each call's prompt extends the call
before it token for token, the calls form one row, and no token is ever made again from text. Where the chat template
has rewritten the history, say by stripping old reasoning, a new row starts. A single turn is an episode of one call.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flatgrpo import workers
from flatgrpo.chat.reasoning import answer_of
from flatgrpo.chat.replies import Message, Reply, assistant
from flatgrpo.chat.template import decode_after, encode_after, tokenisable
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
        # A turn's text leaves out stop and padding tokens, unless they are ordinary pieces of text.
        hidden = {*params.stop_token_ids, engine.tokenizer.pad_token_id}
        self.hidden_tokens = {
            i: str(token) for i, token in engine.tokenizer.added_tokens_decoder.items() if i in hidden
        }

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
class Row:
    """Calls to the model that extend each other, and the tokens between them. It becomes one `Sample`."""

    prompt: str  # the context of the first call
    prompt_len: int
    images: tuple[bytes, ...]
    ids: list[int]
    loss_mask: list[bool]  # true for the tokens that the model wrote
    turns: list[str] = field(default_factory=list)  # the text of each call, without stop and padding tokens
    evictions: list[dict[str, int]] | None = None


@dataclass(eq=False)
class Episode:
    """`start` it, and then call `chat` and `add` in turn until it is `done`."""

    prompt: Prompt
    encoder: Encoder
    max_turns: int = 1
    seed: tuple[int, ...] = ()
    uniforms: Any = None  # [max_new_tokens] the random numbers of the next turn
    is_multi_turn: bool = False  # if not, rewards get the turn as the model wrote it

    def __post_init__(self) -> None:
        self.rows: list[Row] = []
        self.text = ""  # of the last row
        self.last_turn = ""  # the text of the last call, with its stop token
        self.reply = Reply({}, {}, answer="")  # that call, parsed
        self.tool_calls = 0  # in the conversation so far
        self.history: list[Message] = []  # the whole conversation, as the chat template gets it
        self.messages: list[Message] = []  # those after the prompt, as rewards get them
        # What the model wrote, over all rows:
        self.turn_lengths: list[int] = []
        self.completion_ids: list[int] = []  # with the stop tokens
        self.logprobs: list[float] = []  # a supervised conversation has none
        self.support_sizes: list[int] = []  # how many tokens top-k and top-p left to sample from
        self.finish_reason = ""  # "stop", "length", "turns" or "error"; empty until then
        self.error = ""  # why it cannot be scored, if its environment failed
        self.scores: dict[str, Any] = {}  # its rewards and metrics, by the names of their columns

    @property
    def done(self) -> bool:
        return bool(self.finish_reason)

    @property
    def reward(self) -> float | None:
        return self.scores.get("reward")

    @property
    def completion(self) -> str:
        return "\n".join(turn for row in self.rows for turn in row.turns)

    def start(self, prompt: Prompt) -> None:
        """Begin with this prompt: the dataset's, or what the environment has made of it."""
        self.prompt = prompt
        self.history = [] if isinstance(prompt.content, str) else list(prompt.content)
        self.tool_calls = sum(len(message.get("tool_calls", ())) for message in self.history)
        self._new_row(prompt.text, list(prompt.ids), prompt.images)

    async def chat(self, engine: AsyncEngine) -> Reply:
        """Let the model write a turn and record it. One that is cut off, or calls a tool too late, ends the episode."""
        row, context = self.rows[-1], self.text
        room = self.encoder.max_tokens - len(row.ids) if self.encoder.max_tokens else None
        session = self if self.max_turns > 1 else None  # the engine keeps a session's cache between its turns
        request = Request(list(row.ids), engine.params, self.uniforms[:room], row.images, session, row.prompt_len)
        await engine.generate(request)

        ids, hidden, tokenizer = request.ids, engine.hidden_tokens, self.encoder.tokenizer
        text = decode_after(row.ids, [token for token in ids if token not in hidden], tokenizer)
        self.record(ids, decode_after(row.ids, ids, tokenizer), text)
        self.logprobs += request.logprobs
        self.support_sizes += request.support_sizes
        row.evictions = request.evictions

        parser, end = self.encoder.template.parser, hidden.get(ids[-1], "")
        reply = self.reply = parser.parse(text, end, context)
        reply.number_calls(self.tool_calls)
        self.messages.append(reply.message if self.is_multi_turn else assistant(text))
        if self.history and self.history[-1]["role"] == "assistant":
            begun = self.history.pop()["content"]  # the prompt had begun this turn
            reply = self.reply = parser.parse(begun + text, end, context.removesuffix(begun))
            reply.number_calls(self.tool_calls)
            reply.answer = reply.answer.removeprefix(answer_of(begun))
        self.history.append(reply.for_template)
        self.tool_calls += len(reply.calls)

        if request.finish_reason == "length":
            self.finish_reason = "length"
        elif reply.calls and len(self.turn_lengths) == self.max_turns:
            self.finish_reason = "turns"
        return reply

    def add(self, answers: list[Message]) -> None:
        """Go on with the tools' results or the user's message. With no answers, the episode ends.

        An answer that the model never gets to see is left out, so that no reward can take it for the model's own.
        """
        turns = len(self.turn_lengths)
        if not answers:
            self.finish_reason = self.finish_reason or "stop"
        elif turns == self.max_turns:
            self.finish_reason = "turns"
        else:
            context = self._next_context(answers)
            if self.reply.parsed and not context.startswith(self.text):
                # A template may write calls in another way than content. So give it the turn as a server would.
                self.history[-1] = self.reply.parsed
                context = self._next_context(answers)
            if self.set_context(context, self.prompt.images, self.encoder.max_tokens, exact=False):
                self.history += answers
                self.messages += answers
                (self.uniforms,) = draw_uniforms((*self.seed, turns), 1, len(self.uniforms))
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

    def record(self, ids: list[int], whole_text: str, text: str) -> None:
        """Add a turn of the model to the current context. `text` leaves out its stop and padding tokens."""
        row = self.rows[-1]
        row.ids += ids
        row.loss_mask += [True] * len(ids)
        row.turns.append(text)
        self.turn_lengths.append(len(ids))
        self.completion_ids += ids
        self.last_turn = whole_text
        self.text += whole_text

    def samples(self, **columns: Any) -> Iterator[Sample]:
        """One sample for each row. They share the episode's scores, and those further columns that are not None."""
        columns |= {"prompt_id": self.prompt.row, "answer": self.prompt.answer, "source": self.prompt.source or None}
        columns = {name: value for name, value in columns.items() if value is not None} | self.scores
        # These have a value for each token that the model wrote. An iterator goes on from row to row.
        by_token = {
            "logprobs": self.logprobs,
            "kept_counts": self.support_sizes,
            "scores_by_token": columns.pop("scores_by_token", None),
        }
        iterators = {name: iter(values) for name, values in by_token.items() if values}
        for row in self.rows:
            own = {
                "input_ids": row.ids,
                "prompt_len": row.prompt_len,
                "loss_mask": row.loss_mask,
                "evictions": row.evictions,
                "image_files": row.images,
                "finish_reason": self.finish_reason or None,
                "prompt": row.prompt,
                "completion": "\n".join(row.turns),
            }
            for name, values in iterators.items():
                own[name] = [next(values) if is_written else 0 for is_written in row.loss_mask]
            yield Sample.from_columns(columns | own)

    def _next_context(self, answers: list[Message]) -> str:
        template, prompt = self.encoder.template, self.prompt
        return tokenisable(
            template.render_next(self.text, self.last_turn, self.history, answers, prompt.where, prompt.tools)
        )

    def _new_row(self, text: str, ids: list[int], images: tuple[bytes, ...]) -> None:
        self.rows.append(Row(text, len(ids), images, ids, [False] * len(ids)))
        self.text = text
