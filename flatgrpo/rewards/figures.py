"""What a reward function reports beside its scores: TRL's `log_metric` and `log_extra`, and a verl result's other keys.

A figure becomes a float or text at once, so that any pipe, parquet file or JSON can carry it. Its column is named
<kind>/<reward>/<name>, so it has one type, and can replace neither one of ours nor another function's.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from statistics import fmean
from typing import Any

from flatgrpo.errors import log, printable

LONGEST_NAME, LONGEST_TEXT = 100, 10_000  # characters
LARGEST = 1e38  # TensorBoard stores float32
Figure = float | str | None


@dataclass
class Logged:
    """By one attempt at one call."""

    metrics: dict[str, list[Figure]] = field(default_factory=dict)  # of the whole call
    extras: dict[str, list[Figure]] = field(default_factory=dict)  # one for each sample

    def log_metric(self, name: str, value: Any) -> None:
        self.metrics.setdefault(_name(name), []).append(_storable(value))

    def log_extra(self, column: str, values: Any) -> None:
        """As in TRL, a further call goes on with the next samples."""
        listed = [values]
        if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict):
            with suppress(TypeError):  # an array with no axis
                listed = list(values)
        self.extras.setdefault(_name(column), []).extend(map(_storable, listed))


def columns(logged: Logged, reward: str, count: int) -> list[dict[str, float | str]]:
    """For each of the call's samples. Each has the call's metrics, so that a step's mean weighs calls by their size."""
    shared: dict[str, float | str] = {}
    for name, values in logged.metrics.items():
        if numbers := [value for value in values if isinstance(value, float)]:
            shared[f"metric/{reward}/{name}"] = fmean(numbers)
        if texts := [value for value in values if isinstance(value, str)]:
            shared[f"text/{reward}/{name}"] = texts[-1]
    found = [dict(shared) for _ in range(count)]
    for name, values in logged.extras.items():
        if len(values) != count:
            log(f'warning: {reward} gave log_extra {len(values)} values of "{name}" for {count} samples. None is kept.')
            continue
        for own, value in zip(found, values, strict=True):
            if value is not None:
                own[f"{'text' if isinstance(value, str) else 'extra'}/{reward}/{name}"] = value
    return found


def _name(name: Any) -> str:
    return printable(str(name)).replace("\n", " ")[:LONGEST_NAME]


def _storable(value: Any) -> Figure:
    """A number that a float holds, None for None and NaN, and text for all else. No value makes it fail."""
    if value is None:
        return None
    with suppress(Exception):
        value = value.tolist()  # numpy's and torch's
    if not isinstance(value, str | bytes):
        with suppress(Exception):
            if (number := float(value)) != number:
                return None
            if abs(number) <= (2**53 if isinstance(value, Integral) else LARGEST):
                return number
    text = f"<{type(value).__name__}>"
    with suppress(Exception):
        text = str(value)
        if isinstance(value, dict | list | tuple):
            text = json.dumps(value, ensure_ascii=False, default=str)
    text = text if len(text) <= LONGEST_TEXT else text[: LONGEST_TEXT - 1] + "…"
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair has no UTF-8
