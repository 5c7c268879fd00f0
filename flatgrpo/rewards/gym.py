"""Problems and scores from reasoning-gym.

The library runs in a worker process, where a `GymTask` answers for each task. That is because its generators depend on
the hash seed and on global random state, a scorer can be made to compute for ever, and the guard against running an
answer cannot be taken out of an interpreter again.
"""

import dataclasses
import datetime
import difflib
import hashlib
import importlib.util
import json
import math
import os
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from functools import cache, lru_cache, partial
from typing import Any

from flatgrpo.errors import UserError, log
from flatgrpo.workers import Overdue, ProcessPool, WorkerError, cpu_limit

PREFIX = "reasoning-gym:"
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


class OutOfTime(UserError):
    """The worker used up its CPU time for one problem or one answer."""


def rows(path: str, kwargs: dict[str, Any], split: str) -> list[dict[str, Any]]:
    """`prompt`, `answer`, and as `reasoning_gym` the text from which `score` makes the problem again."""
    found, shortfall = _ask(GymTask.rows, *_task_and_settings(path, kwargs), split=split)
    if shortfall:
        log(f"{path} {shortfall}")
    return found


def score(problem: str, answers: list[str]) -> float:
    """The best that the task's scorer gives to one of `answers`."""
    try:
        return _ask(GymTask.score, **json.loads(problem), answers=answers)
    except OutOfTime:
        log(f"reasoning_gym ran out of time on the answer {answers[0]!r:.80}, which scores 0.")
        return 0.0


def check_sources(sources: Iterable[Any]) -> None:
    """Refuse at the start what the reward `reasoning_gym` would refuse at its first call, or would never score."""
    tasks = [source for source in sources if source.path.startswith(PREFIX)]
    if not tasks:
        raise UserError(f'The reward reasoning_gym scores only the rows of a path "{PREFIX}task". Set one.')
    for source in tasks:
        _ask(GymTask.check_scorer, *_task_and_settings(source.path, source.kwargs))


def _task_and_settings(path: str, kwargs: dict[str, Any]) -> tuple[str, str]:
    return path.removeprefix(PREFIX), json.dumps(kwargs, sort_keys=True, default=str)


def _ask(method: Callable[..., Any], task: str, settings: str, **arguments: Any) -> Any:
    """Call a method of the GymTask in the worker process."""
    if not importlib.util.find_spec("reasoning_gym"):
        raise UserError(f'{PREFIX}{task} needs an extra. Run: pip install "flatgrpo[reasoning-gym]"')
    (result,) = pool.map([(method, task, settings, arguments)])
    if isinstance(result, Overdue):
        raise OutOfTime(f"{PREFIX}{task} takes too long over one problem. Choose easier settings in kwargs.")
    if isinstance(result, WorkerError):
        raise UserError(f"{PREFIX}{task}: The process that runs reasoning-gym {result.what}")
    if isinstance(result, UserError):
        raise UserError(f"{PREFIX}{task}: {result}")
    return result


def _load_in_worker() -> Callable[[Any], Any]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # generators and scorers print, the model's text too
    from reasoning_gym.factory import DATASETS  # here, so that a worker that runs out of time is quickly replaced

    sys.addaudithook(guard.audit)
    get_task = cache(partial(GymTask, DATASETS))

    def answer(question: Any) -> Any:
        method, task, settings, arguments = question
        return method(get_task(task, settings), **arguments)

    return answer


class Guard:
    """Keeps a scorer from running the model's answer."""

    own_texts: list[str] | None = None  # while a scorer is guarded, those of its problem, which it may run
    tripped = False

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this before it compiles any text, so also for `eval`, `exec` and sympy's parsers."""
        if self.own_texts is None or event not in RUNS_TEXT:
            return
        if event == "compile":
            source = arguments[0].decode(errors="replace") if isinstance(arguments[0], bytes) else arguments[0]
            callers = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))]
            if source in self.own_texts or callers[0] == "ast" or "importlib._bootstrap" in callers:  # ast only parses
                return
        self.tripped = True
        raise PermissionError("an answer is never run")


guard = Guard()
pool = ProcessPool(_load_in_worker, PYTHONHASHSEED="0", PYTHONOPTIMIZE="", PYTHONWARNINGS="ignore", OMP_NUM_THREADS="1")


class GymTask:
    """One task with its settings, which are JSON. It lives in the worker process."""

    def __init__(self, tasks: dict[str, Any], name: str, settings: str) -> None:
        if name in NOT_OFFERED:
            raise UserError(f"This task is not offered. {NOT_OFFERED[name]}")
        if name not in tasks:
            names = sorted(tasks.keys() - NOT_OFFERED)
            near = difflib.get_close_matches(name, names, 5)
            listed = ", ".join(near or names)
            raise UserError(f"There is no such task. {'The nearest' if near else 'The tasks'}: {listed}.")
        self.name, self.settings, self.given = name, settings, json.loads(settings)
        self.defaults = {field.name: field.default for field in dataclasses.fields(tasks[name][1])} | {"seed": 0}
        if unknown := self.given.keys() - self.defaults:
            raise UserError(
                f'It has no setting "{min(unknown)}". Its settings, for kwargs: {", ".join(self.defaults)}.'
            )
        self.dataset, self.entry = lru_cache(self._make_dataset), lru_cache(256)(self._make_entry)
        self.scorer, self.scorer_is_checked = self.dataset(0).score_answer, False

    def rows(self, split: str) -> tuple[list[dict[str, Any]], str]:
        """The first problems of the split that differ in their question, and a warning if those are too few."""
        size, last_new, error = self.given.get("size", SIZE), 0, ""
        if type(size) is not int or size < 1:
            raise UserError(f"Its size is {size!r}. Set a whole number above 0 in kwargs.")
        found: dict[str, dict[str, Any]] = {}
        for index in range(size * TRIES_PER_ROW + TRIES_IN_VAIN):
            if len(found) == size or index - last_new > TRIES_IN_VAIN:
                break
            try:
                entry = self.entry(index)
            except Exception as raised:  # some generators give up on some seeds
                error = f" Its generator failed ({type(raised).__name__}: {raised})."
                continue
            question = entry["question"]
            in_test = int(_hash(question), 16) % TEST_ONE_IN == 0
            if question not in found and in_test == (split == "test"):
                problem = {"task": self.name, "settings": self.settings, "index": index, "check": _checksum(entry)}
                answer = json.loads(json.dumps(entry["answer"], default=str))  # in no type of the library's
                found[question] = {"prompt": question, "answer": answer, "reasoning_gym": json.dumps(problem)}
                last_new = index
        if not found and error:
            raise UserError(f"It makes no problem with these settings.{error}")
        shortfall = f"gave only {len(found):,} different {split} problems, of {size:,} wanted.{error}"
        return list(found.values()), shortfall if len(found) < size else ""

    def score(self, index: int, check: str, answers: list[str]) -> float:
        """The best score of some spellings of one answer. The problem is made again, so it has all its own types."""
        if not self.scorer_is_checked:
            self.check_scorer()
        entry = self.entry(index)
        if _checksum(entry) != check:
            raise UserError(f"Its problem {index} came out differently when it was made again. {OTHER_REWARD}")
        return max(self._guarded_score(entry, answer) for answer in answers)

    def check_scorer(self) -> None:
        """Refuse a scorer that tries to run wrong answers, or that gives nonsense full marks."""
        marks = []
        for index in range(5):
            try:
                entry = self.entry(index)
            except Exception:
                continue
            marks.append(self._guarded_score(entry, NONSENSE))
            for answer in ("[[7, 7]]", "7 + 7", f"{entry['answer']} + 7"):
                self._guarded_score(entry, answer)
        if marks and min(marks) >= 1:
            raise UserError(f"Its scorer gives full marks to any text. {OTHER_REWARD}")
        self.scorer_is_checked = True

    def _guarded_score(self, entry: dict[str, Any], answer: str) -> float:
        if not answer or (self.name in ARITHMETIC_TASKS and not ARITHMETIC.fullmatch(answer)):
            return 0.0
        if self.name == "puzzle24":  # its scorer takes any four numbers that make 24
            used = sorted(map(int, re.findall(r"\d+", answer)))
            if used != sorted(entry["metadata"]["numbers"]):
                return 0.0
        entry, mark, guard.tripped = deepcopy(entry), 0.0, False
        if self.name not in ARITHMETIC_TASKS:
            guard.own_texts = [text for text in (entry["answer"], *entry["metadata"].values()) if isinstance(text, str)]
        try:
            with suppress(Exception), cpu_limit(SCORE_SECONDS):  # it raises on an answer that it cannot parse
                mark = float(self.scorer(answer, entry))
        finally:
            guard.own_texts = None
        if guard.tripped:  # scorers catch what the guard raises
            raise UserError(f"Its scorer would run the model's answer as Python code. {OTHER_REWARD}")
        return mark if math.isfinite(mark) else 0.0

    def _make_dataset(self, block: int) -> Any:
        from reasoning_gym.factory import create_dataset

        given = {"seed": 0, **self.given, "size": BLOCK}
        try:
            typed = {name: _like(self.defaults[name], name, value) for name, value in given.items()}
            typed["seed"] += block * BLOCK  # problem i has the seed `seed + i`, so this goes on where the last ended
            _seed_globals(typed["seed"])
            with cpu_limit(MAKE_SECONDS):
                return create_dataset(self.name, **typed)
        except Exception as error:
            raise UserError(f"It refuses its settings ({type(error).__name__}: {error}). Fix kwargs.") from None

    def _make_entry(self, index: int) -> dict[str, Any]:
        block, index = divmod(index, BLOCK)
        dataset = self.dataset(block)
        dataset.size = BLOCK  # word_ladder shortens itself when it gives up on a problem
        _seed_globals(dataset.seed + index)
        with cpu_limit(MAKE_SECONDS):
            return deepcopy(dataset[index])


def _like(default: Any, name: str, value: Any) -> Any:
    """A setting in the type of its default. The library checks no types, and would take "false" for true."""
    if isinstance(default, datetime.date | datetime.time):
        return type(default).fromisoformat(value)
    kinds: dict[type, tuple[type, ...]] = {bool: (bool,), int: (int,), float: (int, float), tuple: (list,)}
    allowed = kinds.get(type(default), (type(value),))
    if type(value) not in allowed:
        raise TypeError(f"{name} must be of type {allowed[-1].__name__}, not {value!r}")
    return tuple(value) if isinstance(default, tuple) else value


def _seed_globals(seed: int) -> None:
    import numpy as np

    random.seed(f"global {seed}")  # not the stream that the generator has for itself
    np.random.seed(random.getrandbits(32))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _checksum(entry: dict[str, Any]) -> str:
    return _hash(f"{entry['question']}\n{entry['answer']}")
