"""Drive an OpenEnv server. Each episode has its own WebSocket, which is what gives it its own state there.

    pip install websockets
    python examples/openenv_server.py &
    python run.py configs/openenv.toml

For another server, set `action` and `observation` to the names of its text fields. Its `max_concurrent_envs` must
allow all episodes of a step at once, and `infer.batch_size` in an evaluation.
"""

import json
from contextlib import suppress
from typing import Any

import websockets


class Remote:
    def __init__(self, url: str, action: str = "message", observation: str = "message") -> None:
        self.url, self.action, self.observation = url, action, observation
        self.socket: Any = None
        self.total = 0.0

    async def reset(self, seed: int, **_: Any) -> str:
        self.socket = await websockets.connect(self.url, proxy=None, max_size=100 * 2**20)  # as OpenEnv's client
        return (await self._send("reset", {"seed": seed}))["observation"][self.observation]

    async def reply(self, messages: list[dict[str, Any]]) -> str | None:
        result = await self._send("step", {self.action: messages[-1]["content"]})
        self.total += result.get("reward") or 0.0
        return None if result.get("done") else result["observation"][self.observation]

    def get_reward(self) -> float:
        return self.total

    async def close(self) -> None:
        if self.socket:
            await self.socket.close()

    async def _send(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(websockets.ConnectionClosed):  # a full server says so and hangs up, and that is still to be read
            await self.socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(await self.socket.recv())
        if answer["type"] == "error":
            raise RuntimeError(f"{self.url} says: {answer['data']}")
        return answer["data"]
