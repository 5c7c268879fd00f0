"""Processes that live and die together: the launcher's side (`supervise`), and each script's side (`run_script`).

The launcher names a temporary folder in its children's environment. A script appends to a file there that it is done,
or why it failed, so that the cause is the last line on the terminal. The same variable marks the children for the
reaper, which also reaches torchrun's ranks and whatever a reward has started.
"""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatgrpo import reaper
from flatgrpo.errors import OUT_OF_MEMORY, UserError, lacking_memory, log, printable

VARIABLE = "FLATGRPO_LAUNCHER"
TERMINATED = 128 + signal.SIGTERM  # the exit status after SIGTERM, as shells report it
BY_SIGTERM = (TERMINATED, -signal.SIGTERM)
RESTARTS = 3  # of each sampler, after kills from outside
GENERAL_ADVICE = ". run.py CONFIG --check shows what each side needs."

Process = subprocess.Popen[bytes]

_stop_signals: list[int] = []  # those that this process has received
_advice = dict.fromkeys(OUT_OF_MEMORY, GENERAL_ADVICE)


class Reports:
    """The file in which scripts tell the launcher how they are doing: one JSON object a line, with their `pid`.

    `done`: it has finished. `cause`: why it fails. `advice`: what to change if it is killed for want of memory.
    `restart`: its own watchdog is about to kill it. `killed_rank`: which of torchrun's ranks died of a signal.
    """

    def __init__(self, folder: Path | None = None) -> None:
        """By default, those for this process's launcher. Without a launcher they go nowhere."""
        folder_name = folder or os.environ.get(VARIABLE)
        self.path = Path(folder_name, "reports") if folder_name else Path(os.devnull)

    def add(self, **report: Any) -> None:
        with open(self.path, "a") as file:
            file.write(json.dumps({"pid": os.getpid()} | report) + "\n")

    def values(self, key: str, pid: int | None = None) -> list[Any]:
        """What one process, or any, has reported under `key`, oldest first."""
        reports = map(json.loads, self.path.read_text().splitlines()) if self.path.exists() else ()
        return [report[key] for report in reports if key in report and pid in (None, report["pid"])]

    def explain_exit(self, name: str, pid: int, code: int) -> str:
        if code >= 0:
            return f"The {name} exited with status {code} before it was done."
        message = f"The {name} was killed by {signal.Signals(-code).name}."
        if code == -signal.SIGKILL:
            advice = [GENERAL_ADVICE, *self.values("advice", pid)][-1]
            message += f" If nobody sent it, the machine may have run out of memory{advice}"
        return message


@dataclass
class Child:
    name: str
    arguments: list[str]  # for Python
    environment: dict[str, str]  # on top of the launcher's
    restart_arguments: list[str] | None = None  # None: a kill ends the run
    kills: int = 0

    def start(self, folder: Path) -> None:
        # In a session of its own, Ctrl-C reaches only the launcher, so no child prints a traceback for it.
        self.process = subprocess.Popen(
            [sys.executable, *self.arguments],
            env=os.environ | self.environment | {VARIABLE: str(folder)},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def has_failed(self, reports: Reports) -> bool:
        """Status 0 is not enough: a user's code may call exit(), and the other side would then wait for ever."""
        code = self.process.poll()
        return code is not None and (code != 0 or not reports.values("done", self.process.pid))

    def restart_if_killed(self, reports: Reports) -> bool:
        pid, code = self.process.pid, self.process.returncode
        if code >= 0 or self.restart_arguments is None:
            return False
        if not reports.values("restart", pid):  # a watchdog's kill counts against infer.reward_retries instead
            self.kills += 1
        if self.kills > RESTARTS:
            return False
        log(f"The {self.name} was killed by {signal.Signals(-code).name}. Starting it again.")
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # a process that it has forked may hold its lock
        self.arguments = self.restart_arguments
        self.start(reports.path.parent)
        return True


def supervise(trainer: Child, samplers: list[Child], grace_seconds: float) -> int:
    """Run the children until all succeed, one fails or we get a signal. Returns our exit status.

    However the run stops, the trainer stays until it has saved a checkpoint. The samplers get `grace_seconds`.
    """
    children = [trainer, *samplers]
    signals: list[int] = []
    _on_stop_signals(lambda number, _: signals.append(number))
    with reaper.guard(VARIABLE) as folder:
        reports, failed = Reports(folder), list[Child]()
        for child in children:
            child.start(folder)

        def running() -> list[Child]:
            return [child for child in children if child.process.poll() is None]

        while not (signals or failed):
            time.sleep(0.05)
            all_ended = not running()
            ended = [child for child in children if child.has_failed(reports)]
            if any(child.process.returncode in BY_SIGTERM for child in ended):
                signals.append(signal.SIGTERM)  # SIGTERM to any process stops the run
            elif all_ended and not ended:
                return 0
            elif not signals:
                failed = [child for child in ended if trainer in ended or not child.restart_if_killed(reports)]

        if signal.SIGINT in signals:
            _print_error("Saving a checkpoint. Press Ctrl-C again to leave at once.")
        trainer.process.terminate()
        for sampler in samplers:
            sampler.process.send_signal(signal.SIGTERM if grace_seconds else signal.SIGKILL)
        deadline = time.monotonic() + grace_seconds
        while signals.count(signal.SIGINT) < 2 and (
            trainer in running() or (running() and time.monotonic() < deadline)
        ):
            time.sleep(0.05)
        if trainer not in failed and trainer.process.returncode not in (None, 0, *BY_SIGTERM):
            failed.append(trainer)  # as when it could not save
        messages = _explain_failure(failed, reports) if failed else []
    for message in messages[1:]:
        _print_error(message)
    if failed:
        raise UserError(messages[0])
    _print_error(f"Stopped by {signal.Signals(signals[0]).name}.")
    return 128 + signals[0]


def _explain_failure(failed: list[Child], reports: Reports) -> list[str]:
    """The main cause, and then any others."""
    worst = min(failed, key=lambda child: child.process.returncode)
    # A killed rank cannot report, and its peers see only a lost connection. So what torchrun saw of it comes first.
    causes = list(dict.fromkeys(reports.values("killed_rank") + reports.values("cause")))
    others = causes[1:] if len(failed) > 1 else []
    if causes and worst.process.returncode > 0:
        return [causes[0], *others]
    return [reports.explain_exit(worst.name, worst.process.pid, worst.process.returncode), *others]


def launched() -> bool:
    """Whether run.py started this process."""
    return VARIABLE in os.environ


def restart_request() -> list[tuple[str, str]]:
    """A file, and the line to append to it before killing this process, so that the launcher starts it again."""
    line = json.dumps({"pid": os.getpid(), "restart": True})
    return [(str(Reports().path), line)]


def if_out_of_memory(when: str, way_out: str, only_gpu: bool = False) -> None:
    """Say what this process does from now on, and what to change if that takes too much memory.

    The launcher is told too, since the kernel's answer to a full host is SIGKILL.
    """
    before, advice = _advice["memory"], f" {when}. {way_out}"
    _advice.update({"GPU memory": advice, "memory": GENERAL_ADVICE if only_gpu else advice})
    if _advice["memory"] != before:
        Reports().add(advice=_advice["memory"])


def _out_of_memory(error: BaseException, name: str) -> str:
    """The message for an error that came of too little memory, and otherwise nothing."""
    kind = lacking_memory(error)
    return kind and f"The {name} ran out of {kind}{_advice[kind]}"


def defer_sigterm() -> None:
    """From now on SIGTERM and Ctrl-C do not end this process, but make `asked_to_stop` true. A second Ctrl-C does."""

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in _stop_signals:
            os._exit(128 + number)
        _stop_signals.append(number)

    _on_stop_signals(note)


def _on_stop_signals(handler: Callable[[int, Any], None]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # which is how nohup leaves it
        signal.signal(signal.SIGHUP, handler)


def asked_to_stop() -> bool:
    return bool(_stop_signals)


def stop_status() -> int:
    """The exit status of a process that stops as asked. It may be another rank that got the signal."""
    return 128 + _stop_signals[0] if _stop_signals and not launched() else TERMINATED


def run_script(main: Callable[[], int | None], name: str) -> None:
    """Run a script's `main`. A user's error or a lack of memory is one message; any other also gets its traceback."""
    if launched() or "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    if name == "sampler":  # it may end by SIGKILL, and what a reward has printed must not be lost
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    gc.freeze()  # the libraries' millions of objects stay for good, so the collector need not scan them
    try:
        status = main()
        if not status:
            Reports().add(done=True)
        sys.exit(status)
    except KeyboardInterrupt:
        _print_error("Stopped by SIGINT.")
        sys.exit(128 + signal.SIGINT)
    except UserError as error:
        cause = f"{error} {_out_of_memory(error, name)}".strip()
    except Exception as error:
        cause = _out_of_memory(error, name)
        if not cause:
            _print_error(traceback.format_exc().rstrip())
            cause = f"The {name} failed: {type(error).__name__}: {error}"
    if launched():
        Reports().add(cause=printable(cause))
    else:
        _print_error(cause)
    sys.stdout.flush()
    os._exit(1)  # an orderly exit can wait for ever on a collective, or on a thread of the user's


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _print_error(message: str) -> None:
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        print(printable(message), file=sys.stderr, flush=True)
