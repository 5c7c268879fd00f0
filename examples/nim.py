"""Self-play on the `openai` client. Two players take 1, 2 or 3 stones in turn, and whoever takes the last one wins.

In training the model plays both sides, and each request's `model` says which. In evaluation it meets a random player.
Structured output allows only legal moves, so it has no format to learn.
"""

import random
from typing import Any

from openai import OpenAI


def move(client: OpenAI, role: str, stones: int) -> int:
    question = f"Take 1, 2 or 3 stones. Whoever takes the last stone wins. Stones left: {stones}"
    schema: Any = {"name": "move", "schema": {"enum": [take for take in (1, 2, 3) if take <= stones]}}
    reply = client.chat.completions.create(
        model=role,
        messages=[{"role": "system", "content": "Play Nim."}, {"role": "user", "content": question}],
        response_format={"type": "json_schema", "json_schema": schema},
    )
    return int(reply.choices[0].message.content or "")


def play(stones: int, random_side: str, seed: int, base_url: str, api_key: str) -> float | dict[str, float]:
    client, rng = OpenAI(base_url=base_url, api_key=api_key), random.Random(seed)
    mover, other = "first", "second"
    while True:
        stones -= rng.randint(1, min(3, stones)) if mover == random_side else move(client, mover, stones)
        if stones == 0:
            return float(mover != random_side) if random_side else {mover: 1.0, other: -1.0}
        mover, other = other, mover


def self_play() -> list[dict[str, Any]]:
    return [{"stones": stones, "random_side": "", "seed": 0} for stones in range(2, 10)]


def against_random(count: int) -> list[dict[str, Any]]:
    """The model starts every other game."""
    return [{"stones": 5 + i // 2 % 5, "random_side": ("first", "second")[i % 2], "seed": i} for i in range(count)]
