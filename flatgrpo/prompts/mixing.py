"""Which source each group of a step draws from, and which of its rows. Both follow from the seed and the step alone.

A step has one slot for each attempt at each group: slot = attempt * prompts_per_step + group. All attempts at a group
draw from one source, so dynamic sampling leaves the shares of a mix as they are.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache

import numpy as np

from flatgrpo.config import Config
from flatgrpo.prompts import sources as prompts, tables
from flatgrpo.prompts.sources import Prompt, Prompts

ORDER_STREAM, GROUP_STREAM, CHOICE_STREAM = 3, 4, 5  # part of a seed, beside those of sampler/sampling.py


@dataclass
class Pick:
    source: Prompts
    place: int  # how many slots the source has had before this one
    row: int


Choose = Callable[[Prompts, range], list[int]]  # a source's rows for its places in one step


def in_epochs(source: Prompts, places: range) -> list[int]:
    """Each epoch is a fresh shuffle of all rows."""
    count, seed = len(source.dataset), source.config.seed
    if not source.label:
        return [prompts.order(count, seed, place, 1)[0] for place in places]
    shuffle = _shuffles(count, seed, source.label)
    return [int(shuffle(place // count)[place % count]) for place in places]


def picks(sources: Sequence[Prompts], config: Config, step: int, choose: Choose = in_epochs) -> list[Pick]:
    """One for each slot of the step."""
    per_step, attempts = config.infer.prompts_per_step, config.infer.resample_rounds + 1
    before, after = (apportion(shares(sources, config), steps * per_step) for steps in (step, step + 1))
    groups = []
    for source, first, end in zip(sources, before, after, strict=True):
        places = range(first * attempts, end * attempts)
        own = [Pick(source, *both) for both in zip(places, choose(source, places) if places else (), strict=True)]
        groups += [own[group :: end - first] for group in range(end - first)]
    if len(sources) > 1:  # or some samplers might get all the groups of a slow source
        groups = [groups[i] for i in generator(config.seed, GROUP_STREAM, step).permutation(per_step)]
    return [group[attempt] for attempt in range(attempts) for group in groups]


def take(chosen: Sequence[Pick]) -> list[Prompt]:
    """Their prompts. Another of the same source stands in for one that data.bad_prompts skips."""
    if chosen and not ((data := chosen[0].source.config.data).mix or data.curriculum):
        return prompts.draw(chosen[0].source, [pick.place for pick in chosen])
    usable: dict[tuple[str, int], Prompt] = {}
    for name, source in {pick.source.label: pick.source for pick in chosen}.items():
        rows = [pick.row for pick in chosen if pick.source is source]
        usable |= {(name, prompt.id): prompt for prompt in prompts.take(source, rows)}
    return [usable.get((x.source.label, x.row)) or prompts.draw(x.source, [x.place])[0] for x in chosen]


def shares(sources: Sequence[Prompts], config: Config) -> list[Fraction]:
    """Of the groups, for each source. They are exact, so that no rounding can take back a group once given."""
    by_name = {source.name: Fraction(str(source.weight)) for source in config.data.mix}
    weights = [by_name.get(source.label, Fraction(1)) for source in sources]
    return [weight / sum(weights) for weight in weights]


def apportion(weights: Sequence[Fraction], count: int) -> list[int]:
    """How many of the first `count` groups each source gets. One more group adds 1 to one of them.

    The count is split between the two halves of the sources, to the nearest whole number, and so on down.
    """
    if len(weights) == 1 or not count:
        return [count] * len(weights)
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    to_left = int(count * sum(left) / sum(weights) + Fraction(1, 2))
    return apportion(left, to_left) + apportion(right, count - to_left)


def digest(sources: Sequence[Prompts]) -> str:
    """Of the rows of all sources, for a resume to compare."""
    digests = {source.label: tables.digest(source.dataset) for source in sources}
    return digests.get("") or hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def generator(seed: int, stream: int, number: int, name: str = "") -> np.random.Generator:
    return np.random.default_rng([seed, stream, number, zlib.crc32(name.encode())])


@cache
def _shuffles(count: int, seed: int, name: str) -> Callable[[int], np.ndarray]:
    """From an epoch to its order. Each source keeps its own last one."""
    return lru_cache(maxsize=1)(lambda epoch: generator(seed, ORDER_STREAM, epoch, name).permutation(count))
