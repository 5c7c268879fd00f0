"""TRANSITION: see layers.py."""

from flatgrpo.model.attention import traits
from flatgrpo.model.layers import LONG_ROPE as LONG, rope_shift as shift  # noqa: F401


def short_length(model) -> int | None:  # type: ignore[no-untyped-def]
    return traits(model).short_rope_length
