"""Evictions from the sampler's cache, in the form that the trainer replays.

An eviction {at, start, count} says that tokens at index >= at do not attend to tokens start ... start + count - 1.
A row's evictions come down to one number a token, its expiry: the index of the first query that no longer sees it.
"""

from collections.abc import Iterable, Mapping

import numpy as np

NEVER = 2**62


def schedule(prompt_len: int, completion_len: int, window_size: int, stride: int) -> list[dict[str, int]]:
    """A row's evictions: when a token finds `window_size` completion tokens in the cache, the oldest `stride` go.

    The completion is all that follows the prompt: every turn of the row, and the answers between them.
    Prompt 3, window 4 and stride 2 give {7, 3, 2}, {9, 5, 2} and so on. The last token never enters the cache.
    """
    queries = range(prompt_len + window_size, prompt_len + completion_len - 1, stride) if window_size else ()
    return [{"at": at, "start": at - window_size, "count": stride} for at in queries]


def evicted(prompt_len: int, position: int, window_size: int, stride: int) -> range:
    """The positions before its own that a token does not see, by that schedule."""
    over = position - prompt_len - window_size
    return range(prompt_len, prompt_len + ((over // stride + 1) * stride if window_size and over >= 0 else 0))


def expiry(evictions: Iterable[Mapping[str, int]], length: int) -> np.ndarray:
    """[length]. Raises ValueError for an eviction that cannot have happened in a row of that length."""
    expires = np.full(length, NEVER)
    for eviction in evictions:
        if eviction is None or None in eviction.values():
            raise ValueError("evictions holds a null")
        at, start, end = eviction["at"], eviction["start"], eviction["start"] + eviction["count"]
        if not 0 <= start < end <= at <= length - 2:
            raise ValueError(f"the eviction {eviction} breaks 0 <= start < start + count <= at <= {length - 2}")
        expires[start:end] = np.minimum(expires[start:end], at)
    return expires


def check_window(expires: np.ndarray, prompt_len: int, window_size: int) -> None:
    """Raise ValueError if a query sees more than `window_size` completion tokens, itself included."""
    queries = np.arange(len(expires) - 1)  # the last token is never one
    gone = np.bincount(np.minimum(expires[prompt_len:], len(queries)), minlength=len(expires)).cumsum()[:-1]
    seen = np.maximum(queries - prompt_len + 1, 0) - gone
    over = np.flatnonzero(seen > window_size)
    if len(over):
        raise ValueError(
            f"token {over[0]} sees {seen[over[0]]} completion tokens, but compaction.window_size is {window_size}. "
            "Evictions were lost, or the sampler has another window"
        )
