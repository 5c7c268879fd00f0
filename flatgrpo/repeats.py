"""How well windows of a text compress, which tells whether it loops."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

WINDOW, STRIDE, THRESHOLD = 10_000, 5_000, 10.0


@dataclass(frozen=True)
class Window:
    start: int  # in characters
    end: int  # exclusive
    ratio: float  # UTF-8 size over zlib level 9 size


@dataclass(frozen=True)
class Analysis:
    windows: list[Window]
    max_ratio: float | None  # None for an empty text
    intervals: list[tuple[int, int]]  # the suspicious windows, merged where they touch
    covered_chars: int
    coverage: float  # their fraction of the text


def has_repetition(text: str, window: int = WINDOW, stride: int = STRIDE, threshold: float = THRESHOLD) -> bool:
    """Whether any window's ratio is above `threshold`. Stops at the first."""
    check_settings(window, stride, threshold)
    return any(found.ratio > threshold for found in _scan(text, window, stride))


def analyze_repetition(text: str, window: int = WINDOW, stride: int = STRIDE, threshold: float = THRESHOLD) -> Analysis:
    check_settings(window, stride, threshold)
    windows = list(_scan(text, window, stride))
    intervals: list[tuple[int, int]] = []
    for found in windows:
        if found.ratio > threshold:
            start = intervals.pop()[0] if intervals and found.start <= intervals[-1][1] else found.start
            intervals.append((start, found.end))
    covered = sum(end - start for start, end in intervals)
    highest = max((found.ratio for found in windows), default=None)
    return Analysis(windows, highest, intervals, covered, covered / (len(text) or 1))


def check_settings(window: int, stride: int, threshold: float) -> None:
    if not 1 <= stride <= window:
        raise ValueError(f"stride is {stride}; set it from 1 to the window, {window}, so that no text is skipped")
    if not 0 < threshold < math.inf:
        raise ValueError(f"threshold is {threshold}; set it to a number above 0")


def _scan(text: str, window: int, stride: int) -> Iterator[Window]:
    last = max(0, len(text) - window)  # the last window is aligned to the end
    for start in (*range(0, last, stride), last) if text else ():
        raw = text[start : start + window].encode("utf-8", "surrogatepass")  # JSON can hold half a surrogate pair
        yield Window(start, min(start + window, len(text)), len(raw) / len(zlib.compress(raw, 9)))
