"""Call reward functions until they answer, and decide what becomes of those that never do.

An attempt that is stuck in C code costs this process its life. The watchdog notes its number in a file first, and the
sampler that run.py starts next counts on from there.
"""

import asyncio
import hashlib
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from flatgrpo import deadline, launch as processes
from flatgrpo.errors import UserError, log
from flatgrpo.files import remove
from flatgrpo.rewards import calls
from flatgrpo.rewards.calls import Call, Failure, Score
from flatgrpo.workers import awaited, event_loop

LONGEST_PAUSE = 300  # seconds
HOPELESS = 16  # samples that time out alone, with nothing scored yet, before the rest of their batch is given up
Outcomes = list[Score | str]  # for each sample its score, or as text why it has none


@dataclass(frozen=True)
class OnError:
    retries: int = 0
    pause: float = 1.0  # seconds before the first retry; it doubles for each further one
    invalid: bool = False  # whether the failing samples are given up, and not the run
    notes: Path | None = None  # a folder for the count of fatal attempts, if this process will be started again


def score_batches(batches: list[Call], concurrency: int, rule: OnError) -> dict[str, Outcomes]:
    """Functions in TRL's shape, by name. Their first attempts overlap if they are async; later ones run alone."""
    first = _together([call for call in batches if not _fatal_attempts(call, rule)], rule)
    found = {}
    for call in batches:
        result = _persist(call, rule, *([first[call.reward.name]] if call.reward.name in first else []))
        if isinstance(result, Failure) and rule.invalid and len(call.rows) > 1:
            found[call.reward.name] = _piecemeal(call, concurrency, rule)
        else:
            found[call.reward.name] = _outcomes(call, result, rule)
    return found


def score_samples(batch: Call, concurrency: int, rule: OnError) -> Outcomes:
    """A function in verl's shape: in helper processes, or in this one, as CUDA and an environment's instances need."""
    each = [replace(batch, rows=range(row, row + 1)) for row in batch.rows]
    if concurrency == 1 or batch.live:
        return [_outcomes(call, _persist(call, rule), rule)[0] for call in each]
    results: dict[int, Any] = {}
    waiting = list(batch.rows)
    for tried in range(1, rule.retries + 2):
        answers = calls.in_helpers([each[row] for row in waiting], concurrency, rule.invalid or tried <= rule.retries)
        results |= zip(waiting, answers, strict=True)
        if not (waiting := [row for row in waiting if isinstance(results[row], Failure)]):
            break
        if tried <= rule.retries:
            _pause(each[waiting[0]], results[waiting[0]], tried, rule)
    return [_outcomes(call, results[row], rule)[0] for row, call in enumerate(each)]


def _together(batches: list[Call], rule: OnError) -> dict[str, Any]:
    """Synchronous functions run one after the other. Async ones all start together, and are then waited for in turn."""
    results = {c.reward.name: calls.attempt(c, partial(calls.start, c), _notes(c, 1, rule)) for c in batches}
    tasks = {name: event_loop().create_task(x) for name, x in results.items() if asyncio.iscoroutine(x)}

    def interrupted(task: asyncio.Task[Any]) -> bool:
        return task.done() and not task.cancelled() and isinstance(task.exception(), deadline.Overdue)

    for call in batches:
        if task := tasks.pop(call.reward.name, None):
            result = calls.attempt(call, partial(awaited, task), _notes(call, 1, rule))
            # One that blocks holds up the others too, and it is the one that gets interrupted.
            held_up = any(map(interrupted, tasks.values())) and task.done() and not task.cancelled()
            results[call.reward.name] = task.result() if held_up and not task.exception() else result
    return results


def _persist(call: Call, rule: OnError, *first: Any) -> Any:
    """The call's result, or the Failure of its last attempt. The `first` may have been made already."""
    tried = len(first) or _fatal_attempts(call, rule)
    result = first[0] if first else Failure(call.late)
    while isinstance(result, Failure) and tried <= rule.retries and not isinstance(result.error, UserError):
        if tried:
            _pause(call, result, tried, rule)
        tried += 1
        result = calls.attempt(call, partial(calls.finish, call), _notes(call, tried, rule))
    return result


def pause_after(tried: int, first: float) -> float:
    """Seconds until the next attempt."""
    return min(first * 2 ** min(tried - 1, 30), max(first, LONGEST_PAUSE))


def _pause(call: Call, failure: Failure, tried: int, rule: OnError) -> None:
    seconds = pause_after(tried, rule.pause)
    log(f"The reward {call.reward.name} {failure.what:.300}; retry {tried} of {rule.retries} in {seconds:g} s.")
    time.sleep(seconds)


def _piecemeal(call: Call, concurrency: int, rule: OnError) -> Outcomes:
    """Score what can be scored of a batch that fails: by group, as a function may compare those, and then by sample.

    Once the function has cost a process its life, this happens in forks, which can be killed. Instances of an
    environment cannot go there. Each piece then has a note of its own, so that the next sampler passes over it.
    """

    def once(piece: Call) -> Any:
        if _fatal_attempts(piece, rule):
            return Failure(piece.late)
        return calls.attempt(piece, partial(calls.finish, piece), _notes(piece, 1, rule))

    def attempts(pieces: list[Call]) -> list[Any]:
        if call.live:
            return [once(piece) for piece in pieces]
        if _fatal_attempts(call, rule):
            return calls.in_helpers(pieces, concurrency, keep_going=True) if pieces else []
        return [calls.attempt(c, partial(calls.finish, c), _notes(call, rule.retries + 1, rule)) for c in pieces]

    prompts = call.batch.get("prompts") or call.rows
    groups = [list(rows) for _, rows in groupby(call.rows, prompts.__getitem__)]
    pieces = [replace(call, rows=range(rows[0], rows[-1] + 1)) for rows in groups if 1 < len(rows) < len(call.rows)]
    found: dict[int, Score | str] = {}
    hopeless = False
    for piece, result in zip(pieces, attempts(pieces), strict=True):
        if not isinstance(result, Failure):
            found |= zip(piece.rows, calls.checked(piece, result), strict=True)
    pieces = [replace(call, rows=range(row, row + 1)) for row in call.rows if row not in found]
    for first in range(0, len(pieces), HOPELESS):
        some = pieces[first : first + HOPELESS]
        results = [Failure(call.late)] * len(some) if hopeless else attempts(some)
        found |= {c.rows[0]: _outcomes(c, result, rule)[0] for c, result in zip(some, results, strict=True)}
        hopeless = all(isinstance(x, str) and call.late in x for x in found.values())
    return [found[row] for row in call.rows]


def _outcomes(call: Call, result: Any, rule: OnError) -> Outcomes:
    if not isinstance(result, Failure):
        return [*calls.checked(call, result)]
    if not rule.invalid:
        _stop(call, result, rule)
    return [calls.report(call, result.what)]


def _stop(call: Call, failure: Failure, rule: OnError) -> NoReturn:
    if rule.notes:
        remove(rule.notes)  # the same command gets all its attempts again
    if isinstance(failure.error, UserError):
        raise failure.error
    if rule.retries:
        log('No retry is left. To go on without the samples that fail, set infer.on_reward_error = "invalid".')
    if failure.error is None:
        raise UserError(failure.trace + calls.report(call, failure.what, failure.row))
    culprit = calls.attempt(call, partial(_culprit, call, failure.error)) if len(call.rows) > 1 else None
    raise RuntimeError(calls.report(call, failure.what, culprit if type(culprit) is int else None)) from failure.error


def _culprit(call: Call, error: BaseException) -> int | None:
    """The first sample that gives the same error alone."""
    for row in call.rows:
        try:
            calls.finish(replace(call, rows=range(row, row + 1)))
        except (Exception, SystemExit) as again:
            if repr(again) == repr(error):
                return row
    return None


def _note_file(call: Call, folder: Path) -> Path:
    """Not named by the completions: the next sampler may have newer weights, and must not start counting again.

    Nor by prompts that an environment has written, which may be others each time.
    """
    asked = [] if call.has_instances else call.batch.get("prompts", [])[call.rows.start : call.rows.stop]
    return folder / hashlib.sha256(ascii((call.reward.name, call.state, call.rows, asked)).encode()).hexdigest()[:16]


def _notes(call: Call, attempt: int, rule: OnError) -> list[tuple[str, str]]:
    if rule.notes is None:
        return []
    return [(str(_note_file(call, rule.notes).absolute()), str(attempt)), *processes.restart_request()]


def _fatal_attempts(call: Call, rule: OnError) -> int:
    """The number of the last attempt at this call that ended in a kill, or 0."""
    if rule.notes is None or not rule.notes.exists() or not (path := _note_file(call, rule.notes)).exists():
        return 0
    return max(map(int, path.read_text().split()), default=0)
