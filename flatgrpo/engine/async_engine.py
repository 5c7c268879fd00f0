"""The bridge between episodes, which are coroutines, and an engine, whose passes run outside the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import torch

from flatgrpo import workers
from flatgrpo.chat.grammar import load_grammars
from flatgrpo.chat.template import ChatTemplate
from flatgrpo.config import EvalConfig, InferConfig
from flatgrpo.engine.engine import Engine, Request, SamplingParams

LONGEST_BURST = 0.1  # seconds of passes, after which the event loop may have something else to do
THREAD = workers.Thread()  # always the same, since each thread that uses torch gets its own pool of more


class AsyncEngine:
    """Lets episodes on the event loop await their requests.

    In `lockstep`, the engine moves only when every unfinished episode is waiting for it. Which requests share a pass
    then never depends on the clock, and so neither does the rounding: a run repeats bit for bit. Otherwise the
    passes have a thread of their own, and episodes go on meanwhile. Either way, no pass runs during a plain call on the
    main thread. So such a call may load new weights, or use the GPU for a reward model.
    """

    def __init__(
        self,
        engine: Engine,
        template: ChatTemplate,
        settings: InferConfig | EvalConfig,
        stop: list[str],
        lockstep: bool,
    ):
        self.engine = engine
        end_tokens = frozenset(template.stop_token_ids(engine.end_tokens))
        self.params = SamplingParams(settings.temperature, settings.top_k, settings.top_p, tuple(stop), end_tokens)
        self.grammars = load_grammars(template, end_tokens)
        self.unfinished = 0  # episodes
        self.lockstep = lockstep
        self.gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
        self.in_flight: dict[Request, asyncio.Future[None]] = {}
        self.pending_calls: deque[Callable[[], None]] = deque()  # to be carried out between two passes
        self.changed = asyncio.Event()
        # A turn's text leaves out stop and padding tokens, unless they are ordinary pieces of text.
        hidden = {*end_tokens, engine.tokenizer.pad_token_id}
        self.hidden_tokens = {
            i: str(token) for i, token in engine.tokenizer.added_tokens_decoder.items() if i in hidden
        }

    async def generate(self, request: Request) -> None:
        """Return when the engine has filled in the request. If this is cancelled, so is the request."""
        finished = self.in_flight[request] = asyncio.Future()
        self._between_passes(partial(self.engine.submit, request))
        try:
            await finished
        except asyncio.CancelledError:
            self._between_passes(partial(self.engine.abort, request))
            raise

    def end_session(self, session: Hashable) -> None:
        self._between_passes(partial(self.engine.end_session, session))

    def start_episode(self) -> None:
        self.unfinished += 1

    def end_episode(self, episode: Hashable) -> None:
        self.unfinished -= 1
        self.end_session(episode)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Step the engine during the block. An error in a pass cancels the block."""
        async with asyncio.TaskGroup() as tasks:
            passes = tasks.create_task(self._serve())
            yield
            while self.in_flight or self.pending_calls:  # of episodes that have ended or were cancelled
                await asyncio.sleep(0.001)
            passes.cancel()

    async def _serve(self) -> None:
        while True:
            if (self.in_flight or self.pending_calls) and not (self.lockstep and len(self.in_flight) < self.unfinished):
                async with nullcontext() if self.lockstep else workers.MAIN.turn:
                    burst = asyncio.ensure_future(workers.call(self._step, workers.MAIN if self.lockstep else THREAD))
                    try:
                        await asyncio.shield(burst)
                    finally:  # whoever comes next must find the engine between two passes
                        await asyncio.gather(burst, return_exceptions=True)
                for request in burst.result():
                    finished = self.in_flight.pop(request)
                    if not finished.cancelled():
                        finished.set_result(None)
            else:
                self.changed.clear()
                await self.changed.wait()

    def _between_passes(self, call: Callable[[], None]) -> None:
        self.pending_calls.append(call)
        self.changed.set()

    def _step(self) -> list[Request]:
        """Run passes until some request finishes. It saves a trip to the event loop for every token."""
        if self.gpu is not None:
            torch.cuda.set_device(self.gpu)  # which each thread does for itself
        deadline = time.monotonic() + LONGEST_BURST
        while time.monotonic() < deadline:
            while self.pending_calls:
                self.pending_calls.popleft()()
            if not self.engine.busy:
                break
            if finished := self.engine.step():
                return finished
        return []
