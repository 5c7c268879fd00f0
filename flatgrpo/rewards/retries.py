# TRANSITION
from collections import namedtuple

OnError = namedtuple("OnError", "retries pause invalid notes", defaults=(0, 1.0, False, None))


def pause_after(tried: int, first: float) -> float:
    return min(first * 2 ** min(tried - 1, 30), max(first, 300))
