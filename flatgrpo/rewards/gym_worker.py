"""The process in which reasoning-gym makes and scores problems. gym.py starts it, and asks in lines of JSON.

It is a process of its own because generators depend on the hash seed and on global random state, a scorer can be made
to compute for ever, and the guard against running an answer cannot be taken out of an interpreter again.
"""

import dataclasses
import datetime
import difflib
import hashlib
import json
import math
import os
import random
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from typing import Any

import numpy as np

TEST_ONE_IN = 5
SIZE = 500  # rows, unless the settings say
BLOCK = 1000  # problems from one instance of a task. Some make all theirs at once, and have no more.
TRIES_PER_ROW, TRIES_IN_VAIN = 50, 1000  # in all; and one after another
MAKE_SECONDS, SCORE_SECONDS = 120, 5  # of CPU time, for one problem and one answer
NOT_OFFERED = {
    "composite": "Give each task a [[data.mix]] table instead.",
    "codeio": "Its generator runs programs that a language model wrote. Choose another task.",
}
ARITHMETIC_TASKS = ("countdown", "puzzle24")  # their scorers evaluate the answer, so they see only ARITHMETIC
ARITHMETIC = re.compile(r"(?!.*\* *\*)[0-9 +\-*/()]{1,500}")  # sympy reads "* *" as a power too
RUNS_TEXT = ("compile", "os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "pickle.find_class")
NONSENSE = "zq"
OTHER_REWARD = 'Use "exact_match" or a reward of your own, on the column "answer".'

_own_texts: list[str] | None = None  # while a scorer is guarded, those of its problem
_tripped = False


class Refusal(Exception):
    """Its text is for the user."""


def rows(task: str, settings: str, split: str) -> dict[str, Any]:
    """The first problems of the split that differ in their question, how many were wanted, and the last error."""
    _dataset(task, settings, 0)
    size, last_new, error = json.loads(settings).get("size", SIZE), 0, ""
    if type(size) is not int or size < 1:
        raise Refusal(f"Its size is {size!r}. Set a whole number above 0 in kwargs.")
    found: dict[str, dict[str, Any]] = {}
    for index in range(size * TRIES_PER_ROW + TRIES_IN_VAIN):
        if len(found) == size or index - last_new > TRIES_IN_VAIN:
            break
        try:
            entry = _entry(task, settings, index)
        except Exception as raised:  # some generators give up on some seeds
            error = f"{type(raised).__name__}: {raised}"
            continue
        question, answer = entry["question"], entry["answer"]
        if question not in found and (int(_hash(question), 16) % TEST_ONE_IN == 0) == (split == "test"):
            problem = {"task": task, "settings": settings, "index": index, "check": _check(entry)}
            found[question] = {"prompt": question, "answer": answer, "reasoning_gym": json.dumps(problem)}
            last_new = index
    if not found and error:
        raise Refusal(f"It makes no problem with these settings ({error}).")
    return {"rows": list(found.values()), "size": size, "error": error}


def score(task: str, settings: str, index: int, check: str, answers: list[str]) -> float:
    """The best score of some spellings of one answer. The problem is made again, so it has all its own types."""
    vet(task, settings)
    if _check(entry := _entry(task, settings, index)) != check:
        raise Refusal(f"Its problem {index} came out differently when it was made again. {OTHER_REWARD}")
    return max(_score(task, settings, entry, answer) for answer in answers)


@lru_cache
def vet(task: str, settings: str) -> None:
    """Refuse a scorer that tries to run wrong answers, or that gives nonsense full marks."""
    _dataset(task, settings, 0)
    marks = []
    for index in range(5):
        try:
            entry = _entry(task, settings, index)
        except Exception:
            continue
        marks.append(_score(task, settings, entry, NONSENSE))
        for answer in ("[[7, 7]]", "7 + 7", f"{entry['answer']} + 7"):
            _score(task, settings, entry, answer)
    if marks and min(marks) >= 1:
        raise Refusal(f"Its scorer gives full marks to any text. {OTHER_REWARD}")


def _score(task: str, settings: str, entry: dict[str, Any], answer: str) -> float:
    global _own_texts, _tripped
    if not answer or (task in ARITHMETIC_TASKS and not ARITHMETIC.fullmatch(answer)):
        return 0.0
    scorer, entry = _dataset(task, settings, 0).score_answer, deepcopy(entry)
    texts = [text for text in (entry["answer"], *entry["metadata"].values()) if isinstance(text, str)]
    _own_texts, _tripped = None if task in ARITHMETIC_TASKS else texts, False
    try:
        with _cpu_limit(SCORE_SECONDS):
            mark = float(scorer(answer, entry))
    except Exception:  # on an answer that it cannot parse
        mark = 0.0
    finally:
        _own_texts = None
    if _tripped:  # scorers catch what the guard raises
        raise Refusal(f"Its scorer would run the model's answer as Python code. {OTHER_REWARD}")
    return mark if math.isfinite(mark) else 0.0


def _guard(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this before it compiles any text, so also for `eval`, `exec` and sympy's parsers."""
    global _tripped
    if _own_texts is None or event not in RUNS_TEXT:
        return
    if event == "compile":
        source = arguments[0].decode(errors="replace") if isinstance(arguments[0], bytes) else arguments[0]
        callers = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))]
        if source in _own_texts or callers[0] == "ast" or "importlib._bootstrap" in callers:  # `ast` only parses
            return
    _tripped = True
    raise PermissionError("an answer is never run")


@lru_cache
def _dataset(task: str, settings: str, block: int) -> Any:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise Refusal(f'It needs an extra ({error}). Run: pip install "flatgrpo[reasoning-gym]"') from None
    if task in NOT_OFFERED:
        raise Refusal(f"This task is not offered. {NOT_OFFERED[task]}")
    if task not in DATASETS:
        names = sorted(DATASETS.keys() - NOT_OFFERED.keys())
        near = difflib.get_close_matches(task, names, 5)
        raise Refusal(f"There is no such task. {'The nearest' if near else 'The tasks'}: {', '.join(near or names)}.")
    defaults = {field.name: field.default for field in dataclasses.fields(DATASETS[task][1])}
    given = {"seed": 0} | json.loads(settings) | {"size": BLOCK}
    if unknown := sorted(given.keys() - defaults.keys()):
        raise Refusal(f'It has no setting "{unknown[0]}". Its settings, for kwargs: {", ".join(defaults)}.')
    try:
        typed = {name: _like(0 if name == "seed" else defaults[name], name, value) for name, value in given.items()}
        typed["seed"] += block * BLOCK  # problem i has the seed `seed + i`, so this one goes on where the last ended
        _seed_globals(typed["seed"])
        with _cpu_limit(MAKE_SECONDS):
            return create_dataset(task, **typed)
    except Exception as error:
        raise Refusal(f"It refuses its settings ({type(error).__name__}: {error}). Fix kwargs.") from None


def _like(default: Any, name: str, value: Any) -> Any:
    """A setting in the type of its default. The library checks no types, and would take "false" for true."""
    if isinstance(default, datetime.date | datetime.time):
        return type(default).fromisoformat(value)
    kinds: dict[type, tuple[type, ...]] = {bool: (bool,), int: (int,), float: (int, float), tuple: (list,)}
    if type(value) not in (wanted := kinds.get(type(default), (type(value),))):
        raise TypeError(f"{name} must be of type {wanted[-1].__name__}, not {value!r}")
    return tuple(value) if isinstance(default, tuple) else value


@lru_cache(maxsize=256)
def _entry(task: str, settings: str, index: int) -> dict[str, Any]:
    dataset = _dataset(task, settings, index // BLOCK)
    dataset.size = BLOCK  # word_ladder shortens itself when it gives up on a problem
    _seed_globals(dataset.seed + index % BLOCK)
    with _cpu_limit(MAKE_SECONDS):
        return deepcopy(dataset[index % BLOCK])


def _seed_globals(seed: int) -> None:
    random.seed(f"global {seed}")  # not the stream that the generator has for itself
    np.random.seed(random.getrandbits(32))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _check(entry: dict[str, Any]) -> str:
    return _hash(f"{entry['question']}\n{entry['answer']}")


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Past it, the kernel ends this process with SIGPROF, even in C code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # generators and scorers print, the model's text too
    sys.addaudithook(_guard)
    functions: dict[str, Any] = {"rows": rows, "score": score, "vet": vet}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            reply = {"result": functions[name](**arguments)}
        except Refusal as refusal:
            reply = {"refusal": str(refusal)}
        print(json.dumps(reply, default=str), file=replies, flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # whoever asked is gone
    main()
