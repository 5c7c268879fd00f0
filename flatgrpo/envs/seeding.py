"""Keep a group's episodes on one task, even if the environment's `reset` seeds the global random generators.

Side by side, such resets would draw each other's numbers. So once we have seen one do that, they take turns.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable

import numpy as np
import torch

WORDS = 624  # in the state of a Mersenne Twister, which it replaces all at once after as many draws
MOST_TWISTS = 64  # that we put down to drawing, and not to seeding


class Resets:
    def __init__(self) -> None:
        self.take_turns = False
        self.turn = asyncio.Lock()
        self.side_by_side: set[asyncio.Future[None]] = set()  # those under way

    async def run(self, reset: Callable[[], Awaitable[str]]) -> str:
        """`reset` is called again if its first call may have been disturbed."""
        if not self.take_turns:
            before, seed, ended = _twisters(), torch.initial_seed(), asyncio.Future[None]()
            self.side_by_side.add(ended)
            try:
                text = await reset()
            finally:
                self.side_by_side.remove(ended)
                ended.set_result(None)
            self.take_turns |= seed != torch.initial_seed() or not all(map(_leads_to, before, _twisters()))
            if not self.take_turns:
                return text
        async with self.turn:
            while self.side_by_side:
                await asyncio.wait(self.side_by_side)
            text = await reset()
        async with self.turn:  # wait behind the other resets, which this episode's tools could disturb too
            return text


def _twisters() -> list[tuple[int, ...]]:
    return [random.getstate()[1][:WORDS], tuple(np.random.get_state(legacy=False)["state"]["key"].tolist())]


def _leads_to(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Whether drawing numbers takes a generator from the one state to the other."""
    twin = random.Random(0)
    twin.setstate((3, (*before, WORDS), None))
    for _ in range(MOST_TWISTS):
        if twin.getstate()[1][:WORDS] == after:
            return True
        twin.getrandbits(32 * WORDS)
    return False
