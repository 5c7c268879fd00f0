"""A judge that ranks a group, for configs/ranking.toml. Put a call to a language model in `better` to make it yours."""

from itertools import permutations

PRAISE = {"good", "great", "best", "love", "loved", "beautiful", "amazing", "wonderful", "fun", "excellent", "perfect"}


def praise(text: str) -> int:
    return len(PRAISE.intersection(word.strip('.,!"') for word in text.lower().split()))


def better(one: str, other: str) -> float:
    """1 if the first text wins, 0 if it loses, and one half for a draw."""
    return 0.5 if praise(one) == praise(other) else float(praise(one) > praise(other))


def rank(completions: list[str]) -> list[float]:
    """With `per_group = true` it gets one group. Each completion scores the share of the others that it beats."""
    wins = [0.0] * len(completions)
    for one, other in permutations(range(len(completions)), 2):
        wins[one] += better(completions[one], completions[other])
    return [count / max(1, len(completions) - 1) for count in wins]


def praises(completions: list[str]) -> list[float]:
    """For evaluation. A group's mean rank is always one half, so it cannot show progress."""
    return [float(praise(text) > 0) for text in completions]
