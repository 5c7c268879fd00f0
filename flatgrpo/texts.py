"""A dataset's cell as text that parquet can hold, whatever its type."""

import hashlib
import json
from typing import Any

from flatgrpo import images

LONGEST_ANSWER = 10_000  # characters. Every sample's row has it, and a coding task's tests may take megabytes.


def of(value: Any) -> str:
    """Text stays as it is, and all else is JSON. Equal values give equal text in any process."""
    if not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False, sort_keys=True, default=_plain)
        except (TypeError, ValueError):  # keys that JSON does not have
            value = str(value)
    return value.encode(errors="backslashreplace").decode()  # half a surrogate pair has no UTF-8


def answer(value: Any) -> str | None:
    """A gold answer, or None for an empty cell. A long one loses its middle, since the result often comes last."""
    if value is None or (isinstance(value, float) and value != value):
        return None
    text, half = of(value), LONGEST_ANSWER // 2
    return text if len(text) <= LONGEST_ANSWER else f"{text[:half]} … {text[-half:]}"


def _plain(value: Any) -> Any:
    if isinstance(value, images.Unopened):
        return f"image {hashlib.sha256(value.file).hexdigest()[:16]}"
    if isinstance(value, set | frozenset):
        return sorted(map(of, value))
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    return type(value).__name__ if " at 0x" in (text := str(value)) else text
