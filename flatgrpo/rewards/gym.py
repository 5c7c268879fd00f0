"""Problems and scores from reasoning-gym. The library runs in gym_worker.py, which stays until this process ends."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from flatgrpo.errors import UserError, log

PREFIX = "reasoning-gym:"
_workers: dict[int, subprocess.Popen[str]] = {}  # by the process that started it: a fork needs its own
_lock = threading.Lock()


class OutOfTime(UserError):
    """The worker used up its CPU time for one problem or one answer."""


def rows(path: str, kwargs: dict[str, Any], split: str) -> list[dict[str, Any]]:
    """`prompt`, `answer`, and as `reasoning_gym` the text from which `score` makes the problem again."""
    made = _ask("rows", **_task(path, kwargs), split=split)
    if len(made["rows"]) < made["size"]:
        error = f" On some it failed ({made['error']})." if made["error"] else ""
        log(f"{path} gave only {len(made['rows']):,} different {split} problems, of {made['size']:,} wanted.{error}")
    return made["rows"]


def vet(path: str, kwargs: dict[str, Any]) -> None:
    """Refuse now a task that `score` would refuse."""
    _ask("vet", **_task(path, kwargs))


def score(problem: str, answers: list[str]) -> float:
    """The best that the task's scorer gives to one of `answers`."""
    try:
        return _ask("score", **json.loads(problem), answers=answers)
    except OutOfTime:
        log(f"reasoning_gym ran out of time on the answer {answers[0]!r:.80}, which scores 0.")
        return 0.0


@atexit.register
def stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(BrokenPipeError), worker:
            worker.kill()


def _task(path: str, kwargs: dict[str, Any]) -> dict[str, str]:
    return {"task": path.removeprefix(PREFIX), "settings": json.dumps(kwargs, sort_keys=True, default=str)}


def _ask(function: str, **arguments: Any) -> Any:
    path = PREFIX + arguments["task"]
    with _lock:
        worker = _workers.get(os.getpid()) or _start()
        assert worker.stdin and worker.stdout
        try:
            with suppress(BrokenPipeError):
                print(json.dumps([function, arguments]), file=worker.stdin, flush=True)
            if not (line := worker.stdout.readline()):
                if worker.wait() == -signal.SIGPROF:
                    raise OutOfTime(f"{path} takes too long over one problem. Choose easier settings in kwargs.")
                raise UserError(f"{path}: the process that runs reasoning-gym ended with status {worker.returncode}.")
        except BaseException:  # a late reply would be taken for that to the next question
            stop()
            raise
    if "refusal" in (reply := json.loads(line)):
        raise UserError(f"{path}: {reply['refusal']}")
    return reply["result"]


def _start() -> subprocess.Popen[str]:
    _workers[os.getpid()] = subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", Path(__file__).with_name("gym_worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONOPTIMIZE": "", "OMP_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the sampler. The worker ends when its input does.
    )
    return _workers[os.getpid()]
