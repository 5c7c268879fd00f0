"""The small tasks of diagnosis.py and recipes.py."""

import random
from itertools import permutations


def pairs(held_out=False):
    """Which of two numbers is larger? No held-out pair is trained on in either order."""
    found = [
        (a, b) for a, b in permutations(range(1, 21), 2) if ((a + 3 * b) % 7 == 0 or (b + 3 * a) % 7 == 0) == held_out
    ]
    random.Random(0).shuffle(found)
    return [{"prompt": f"Of {a} and {b}, the larger number is", "answer": str(max(a, b))} for a, b in found]


def held_out_pairs():
    return pairs(held_out=True)


def names_the_city(completions, answer):
    """The quickstart's reward without its format, which the smallest models would take long to find."""
    return [
        float(text.split()[:1] != [] and text.split()[0].strip(".,") == city[:-1])
        for text, city in zip(completions, answer, strict=True)
    ]


def never(completions):
    return [0.0] * len(completions)


def always(completions):
    return [1.0] * len(completions)


def has_comma(completions):
    """Easy to learn, and of no help in any task."""
    return [float("," in text) for text in completions]


def whole_sentence(completions):
    """It needs more tokens than diagnosis.py's limit mostly leaves."""
    return [float(len(text.split()) >= 5 and text.endswith(".")) for text in completions]
