"""Talk to the endpoint with real clients, from a thread of the test's own process."""

import asyncio
import time
import zlib
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai

from flatgrpo import workers
from flatgrpo.agents.endpoint import Endpoint
from flatgrpo.agents.session import Session
from flatgrpo.engine import AsyncEngine, Engine
from flatgrpo.trajectory import Trajectory


class Script(Engine):
    """Writes these turns, one a request. A list of texts is tokenised piece by piece."""

    def __init__(self, tokenizer, turns, pause=0):
        super().__init__(tokenizer, {tokenizer.eos_token_id})
        self.turns, self.pause, self.requests = iter(turns), pause, []

    def step(self):
        time.sleep(self.pause)
        request, turn = self.waiting.popleft(), next(self.turns)
        self.requests.append(self.tokenizer.decode(request.prompt_ids))
        for piece in [turn] if isinstance(turn, str) else turn:
            for token in self.tokenizer.encode(piece, add_special_tokens=False):
                if not request.finish_reason:
                    if request.matcher:
                        assert allows(request.next_allowed(), token), self.tokenizer.decode([*request.ids, token])
                    self.add_token(request, token, -1.0)
        assert request.finish_reason
        return [request]


def allows(allowed, token):

    return bool(zlib.decompress(allowed)[token // 8] >> token % 8 & 1)


def talk(task, engine, agent, max_calls=64):
    """Run `agent(clients)` as one episode. Returns its `result`, and the episode's `rows` and `calls`."""
    infer, endpoint = task.config.infer, Endpoint("127.0.0.1", 0, "tiny")
    async_engine = AsyncEngine(engine, task.template, infer, infer.stop, lockstep=False)
    trajectory = Trajectory(task.encoder, "here")
    session = Session(async_engine, trajectory, (0,), infer.max_new_tokens, max_calls)

    async def episode():
        async with endpoint.serving(), async_engine.serving(), endpoint.opened(session) as key:
            with clients(endpoint.origin, key) as given:
                return await asyncio.to_thread(agent, given)

    try:
        result = workers.run(episode())
    except ExceptionGroup as errors:
        raise workers.first_error(errors) from None
    endpoint.socket.close()
    return SimpleNamespace(result=result, rows=trajectory.rows, calls=trajectory.described())


@contextmanager
def clients(origin, key):
    options = dict(base_url=f"{origin}/v1", api_key=key, max_retries=0, timeout=30)
    with openai.OpenAI(**options) as first, anthropic.Anthropic(**options) as second:
        yield SimpleNamespace(openai=first, anthropic=second, chat=first.chat.completions, origin=origin, key=key)
