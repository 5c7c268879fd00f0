"""The bridge between episodes, which are coroutines, and an engine, which runs on the main thread."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial

from flatgrpo import workers
from flatgrpo.chat.grammar import load_grammars
from flatgrpo.chat.template import ChatTemplate
from flatgrpo.config import EvalConfig, InferConfig
from flatgrpo.engine.engine import Engine, Request, SamplingParams


class AsyncEngine:
    """Lets episodes on the event loop await their requests.

    In `lockstep`, the engine moves only when every unfinished episode is waiting for it. Which requests share a pass
    then never depends on the clock, and so neither does the rounding: a run repeats bit for bit.
    """

    def __init__(
        self,
        engine: Engine,
        template: ChatTemplate,
        settings: InferConfig | EvalConfig,
        stop: list[str],
        episodes: int,
        lockstep: bool,
    ):
        self.engine = engine
        end_tokens = frozenset(template.stop_token_ids(engine.end_tokens))
        self.params = SamplingParams(settings.temperature, settings.top_k, settings.top_p, tuple(stop), end_tokens)
        self.grammars = load_grammars(template, end_tokens)
        self.unfinished = episodes
        self.lockstep = lockstep
        self.waiting: dict[Request, asyncio.Future[None]] = {}
        self.orders: deque[Callable[[], None]] = deque()  # for the main thread to carry out between two passes
        self.changed = asyncio.Event()
        # A turn's text leaves out stop and padding tokens, unless they are ordinary pieces of text.
        hidden = {*end_tokens, engine.tokenizer.pad_token_id}
        self.hidden_tokens = {
            i: str(token) for i, token in engine.tokenizer.added_tokens_decoder.items() if i in hidden
        }

    async def generate(self, request: Request) -> None:
        """Return when the engine has filled in the request. If this is cancelled, so is the request."""
        finished = self.waiting[request] = asyncio.Future()
        self._order(partial(self.engine.submit, request))
        try:
            await finished
        except asyncio.CancelledError:
            self._order(partial(self.engine.abort, request))
            raise

    def end_session(self, session: Hashable) -> None:
        self._order(partial(self.engine.end_session, session))

    def end_episode(self, episode: Hashable) -> None:
        self.unfinished -= 1
        self.end_session(episode)

    async def serve(self) -> None:
        """Step the engine until all episodes have ended."""
        while self.unfinished or self.orders or self.waiting:
            can_step = len(self.waiting) == self.unfinished if self.lockstep else self.waiting or self.orders
            if can_step:
                for request in await workers.call(self._step):
                    finished = self.waiting.pop(request)
                    if not finished.cancelled():
                        finished.set_result(None)
            else:
                self.changed.clear()
                await self.changed.wait()

    def _order(self, order: Callable[[], None]) -> None:
        self.orders.append(order)
        self.changed.set()

    def _step(self) -> list[Request]:
        """Run passes until some request finishes. It saves a trip to the event loop for every token."""
        while True:
            while self.orders:
                self.orders.popleft()()
            if not self.engine.busy:
                return []
            if finished := self.engine.step():
                return finished
