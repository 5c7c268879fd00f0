"""What all engines have in common: requests go in with `submit`, and come back finished from `step`.

    engine.submit(Request(prompt_ids, SamplingParams(temperature=0.7), draw_uniforms(seed, 1, 256)[0]))
    while engine.busy:
        for request in engine.step():
            print(request.ids, request.logprobs)

A request brings its own random numbers, so its tokens do not depend on what else is running, up to rounding.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from flatgrpo import memory
from flatgrpo.chat.grammar import Matcher
from flatgrpo.errors import UserError

NO_SUPPORT_SIZES = (
    "Training with infer.top_k or infer.top_p needs the number of tokens that each draw kept, which only our own "
    'engine reports. Set infer.engine to "hf", or remove both. eval.top_k and eval.top_p may stay.'
)


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()  # strings that end a completion, and stay in it
    stop_token_ids: frozenset[int] = frozenset()  # besides the engine's `end_tokens`


@dataclass(eq=False)
class Request:
    """One call to the model. The engine fills in the fields from `ids` on."""

    prompt_ids: list[int]
    params: SamplingParams
    uniforms: NDArray[np.float32]  # in [0, 1), one for each token that it may sample
    images: tuple[bytes, ...] = ()  # the files of the prompt's images
    session: Hashable = None  # the same for all calls of a conversation; see `Engine.end_session`
    window_start: int | None = None  # compaction evicts nothing before this position; None is the end of the prompt
    matcher: Matcher | None = None  # for structured output

    ids: list[int] = field(default_factory=list)  # as sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)
    support_sizes: list[int] = field(default_factory=list)  # how many tokens top-k and top-p left; empty without them
    allowed_sets: list[bytes] = field(default_factory=list)  # what the matcher allowed each token to be
    evictions: list[dict[str, int]] = field(default_factory=list)  # those within the prompt too
    finish_reason: str = ""  # "stop" or "length"; empty until then
    aborted: bool = False

    @property
    def protected(self) -> int:
        """How many tokens at the start are never evicted."""
        return self.window_start or len(self.prompt_ids)

    @property
    def prompt_key(self) -> Hashable:
        """Equal for the requests of a group."""
        return tuple(self.prompt_ids), self.images

    def next_allowed(self) -> bytes:
        """The set that the token after `ids` is to be sampled from, which it notes. Empty is the whole vocabulary."""
        if not self.matcher or self.finish_reason:
            return b""
        self.allowed_sets[len(self.ids) :] = [self.matcher.allowed_after(self.ids)]
        return self.allowed_sets[-1]


def draw_uniforms(seed: Sequence[int], group_size: int, max_new_tokens: int) -> NDArray[np.float32]:
    """The random numbers of a group's requests, [group_size, max_new_tokens]. Resuming a run relies on this layout."""
    return np.random.default_rng(seed).random((group_size, max_new_tokens), np.float32)


def eos_token_ids(*sources: Any) -> set[int]:
    """Every end token that a tokenizer, a model's config or its generation config names."""
    named = [getattr(source, "eos_token_id", None) for source in sources]
    return {int(token) for ids in named if ids is not None for token in np.ravel(ids)}


class Engine:
    """The queue and the stopping rules. `PagedEngine`, `HFEngine` and `VLLMEngine` each add a `step`.

    Use an engine from one thread at a time.
    """

    model: Any = None  # the HF model, if the engine has one
    loads_in_flight = True  # whether `load_weights` works while it is busy
    plan: memory.Plan | None = None  # in a run. vLLM has none, since it keeps its memory and so takes no turns.

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_tokens: set[int]) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = end_tokens
        self.waiting: deque[Request] = deque()
        self.running: dict = {}  # what each engine keeps about the requests that it has started
        self.sessions: set[Hashable] = set()  # those that have finished a call

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def check(self, request: Request) -> None:
        """Raise UserError if this engine cannot take the request."""

    def submit(self, request: Request) -> None:
        self.check(request)
        if request.session in self.sessions:  # a next turn goes first, while the cache still holds its context
            self.waiting.appendleft(request)
        else:
            self.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Nobody waits for it any longer. It finishes with its next token, and leaves nothing in the cache."""
        request.aborted, request.session = True, None

    def step(self) -> list[Request]:
        """Make progress on the requests, and return those that have finished."""
        raise NotImplementedError

    def load_weights(self, folder: Path | None) -> None:
        """Take up the weights that the trainer published in `folder`, or with None those that the run began with."""
        raise NotImplementedError

    def end_session(self, session: Hashable) -> None:
        """Say that a conversation is over. Until then, the engine tries to keep its last call in the cache."""
        self.sessions.discard(session)

    def take_metrics(self) -> dict[str, float]:
        """The engine's metrics since this was last called."""
        return {}

    def release_memory(self) -> None:
        """Give an idle engine's working memory back to the GPU's driver. The next request takes it again."""
        memory.empty_cache()

    def add_token(self, request: Request, token: float, logprob: float, support_size: float = 0) -> bool:
        """Record a row of `sample_tokens`, and return whether its token finishes the request."""
        if not logprob > -np.inf:
            raise UserError(
                "The model's logits are not finite. If training diverged, move the newest checkpoint away, "
                "to go back to the one before, and lower train.lr. In float16, the model itself may overflow."
            )
        request.ids.append(int(token))
        request.logprobs.append(logprob)
        if support_size:
            request.support_sizes.append(int(support_size))

        if token in self.end_tokens or token in request.params.stop_token_ids or self._ends_with_stop_string(request):
            request.finish_reason = "stop"
        elif len(request.ids) == len(request.uniforms) or request.aborted:
            request.finish_reason = "length"
        else:
            return False
        if request.session is not None:
            self.sessions.add(request.session)
        return True

    def _ends_with_stop_string(self, request: Request) -> bool:
        if not request.params.stop:
            return False
        # A token is a byte or more, and decoding may drop the leading space of the first token that it is given.
        tail = max(len(string.encode()) for string in request.params.stop) + 1
        text = self.tokenizer.decode(request.ids[-tail:], clean_up_tokenization_spaces=False)
        return any(string in text for string in request.params.stop)
