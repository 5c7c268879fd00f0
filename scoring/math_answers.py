"""Find the final answer in a text and compare it with the right one, for `rewards.math_match`."""

import contextlib
import logging
import re
import resource
import signal
from typing import Any

import psutil
from math_verify import parse, verify

CPU_SECONDS, BYTES = 5, 2**30  # for each completion
NUMBER_WITH_UNIT = re.compile(r"(-?\\?\$?\d[\d,]*(?:\.\d+)?)(?: +[A-Za-z]{2,})+")  # 72 clips
HEADING = re.compile(r"\d+[.)] +\S|.*(?<![\\A-Za-z])[A-Za-z]{2}")  # Markdown's "#### 1. Cost" and "#### Step 2"


def grade_within_limits(case: tuple[str, str, bool]) -> float | None:
    """For a helper process, which ends when its time is up.

    math-verify's own alarm cannot stop arithmetic in C. And it counts wall time: a busy machine fails right answers.
    """
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarm is off
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    with contextlib.suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, ceiling))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return grade(*case)
    except (ArithmeticError, MemoryError, RecursionError, TypeError, ValueError):  # sympy, on numbers it cannot size
        return 0.0
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def grade(text: str, answer: str, strict: bool) -> float | None:
    """1 or 0, or None if `answer` is not one."""
    gold = (_hashed(answer) + _boxed(answer) or [answer])[-1]
    marked = _hashed(text) + _boxed(text)  # a box comes last, and so outranks ####
    guesses = set(marked if strict else marked[-1:])
    if word := _word(gold):  # as mathematics a word is a product of letters, and "no" would equal "on"
        return float(bool(guesses) and all(_word(guess) == word for guess in guesses))
    expected = _as_math(gold) if gold.lower() != "n/a" else []
    if not expected:
        return None
    if guesses:
        return float(all(_equal(expected, _as_math(guess)) for guess in guesses))
    return float(not strict and _equal(expected, _parse(text)))


def _boxed(text: str) -> list[str]:
    found, end = [], 0
    for mark in re.finditer(r"\\boxed\s*\{", text):
        if mark.start() >= end:
            depth, end = 1, mark.end()
            while depth and end < len(text):
                depth += {"{": 1, "}": -1}.get(text[end], 0)
                end += 1
            if depth == 0:
                found.append(_without_unit(text[mark.end() : end - 1]))
    return found


def _hashed(text: str) -> list[str]:
    lines = map(_without_unit, re.findall(r"(?<!#)####([^\n#]+)", text))
    return [line for line in lines if line and not HEADING.match(line) and "\\boxed" not in line]


def _without_unit(text: str) -> str:
    text = text.strip(" \t\r\n*").rstrip(".")
    return match[1] if (match := NUMBER_WITH_UNIT.fullmatch(text)) else text


def _word(text: str) -> str | None:
    match = re.fullmatch(r"(?:\\text\{)?([A-Za-z][A-Za-z ]+)\}?", text)
    return match[1].strip().lower() if match else None


def _parse(text: str) -> list[Any]:
    return parse(text, fallback_mode="no_fallback", parsing_timeout=None)


def _as_math(text: str) -> list[Any]:
    return _parse(rf"\boxed{{{text}}}") if text else []


def _equal(expected: list[Any], guess: list[Any]) -> bool:
    if not verify(expected, guess, timeout_seconds=None):
        return False
    # math-verify compares to a fixed number of decimals, so it takes any two tiny numbers as equal.
    if not all(getattr(x, "is_number", False) and x.evalf().is_finite for x in (expected[0], guess[0])):
        return True
    right, given = expected[0].doit().evalf(), guess[0].doit().evalf()
    return bool(abs(right) >= 1e-3 or abs(right - given) <= abs(right) * 1e-3)
