"""Processes that live and die together: the launcher's side, and each script's side.

The launcher gives its children a mark in the environment, which holds its process id and the name of a file. A
script appends to that file that it is done, or why it failed. At the end the launcher kills whatever carries its mark,
which also reaches torchrun's ranks and what a reward has started. If it is killed itself, support/reaper.py does that.

Run as a script, this file is torchrun, except that after SIGTERM it waits for the ranks' checkpoint however long
that takes, after a crash it does not wait at all, and its failure report is one line.
"""

import contextlib
import errno
import gc
import io
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from flatgrpo import reaper
from flatgrpo.errors import UserError, log, printable
from flatgrpo.reaper import alive

MARK = "FLATGRPO_LAUNCHER"  # "<process id>:<file for reports>"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
TERMINATED = 128 + signal.SIGTERM  # the exit status after SIGTERM, as shells report it
RESTARTS = 3  # of each sampler, after kills from outside
NO_MEMORY = {  # how errors say it, where their type does not
    "GPU memory": ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED"),
    "memory": ("DefaultCPUAllocator", "std::bad_alloc", os.strerror(errno.ENOMEM)),
}
UNKNOWN_ADVICE = ". run.py CONFIG --check shows what each side needs."
_stop_signals: list[int] = []
_advice = dict.fromkeys(NO_MEMORY, UNKNOWN_ADVICE)
Process = subprocess.Popen[bytes]
Report = dict[str, Any]


@dataclass
class Child:
    name: str
    arguments: list[str]  # for Python
    environment: dict[str, str]  # on top of the launcher's
    again: list[str] | None = None  # the arguments of a later start, if they differ
    grace: float = 0.0  # seconds from SIGTERM to SIGKILL, if it has something to clean up


def supervise(children: list[Child]) -> int:
    """Run the children until all succeed, one fails or we get a signal. Returns our exit status.

    The first child is the trainer. However the run stops, it stays until it has saved a checkpoint.
    """
    received: list[int] = []
    _on_stop_signals(lambda number, _: received.append(number))
    with _family() as (start, reports):
        running, kills = {child.name: start(child) for child in children}, Counter[str]()
        trainer = running[children[0].name]
        while True:
            ended = {name: code for name, process in running.items() if (code := process.poll()) is not None}
            if {TERMINATED, -signal.SIGTERM} & {*ended.values()}:  # SIGTERM to any process stops the run
                received.append(signal.SIGTERM)
            # Status 0 is not enough: a user's code may call exit(), and the other side would wait for ever.
            done = {report["pid"] for report in reports() if report["cause"] is None}
            failed = {name: code for name, code in ended.items() if code or running[name].pid not in done}
            for child in [] if received or children[0].name in failed else children[1:]:
                if failed.get(child.name, 0) >= 0:
                    continue
                kills[child.name] += not _killed_by_watchdog(running[child.name], reports())
                if kills[child.name] <= RESTARTS:
                    log(f"{_ended(child.name, failed.pop(child.name))} Starting it again.")
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(running[child.name].pid, signal.SIGKILL)  # what it has forked may hold its lock
                    running[child.name] = start(replace(child, arguments=child.again or child.arguments))
                    del ended[child.name]
            if received or failed or len(ended) == len(running):
                break
            time.sleep(0.05)

        if received:
            failed = {}
        if signal.SIGINT in received:
            _print_error("Saving a checkpoint. Press Ctrl-C again to leave at once.")
        trainer.terminate()
        for child in children[1:]:
            running[child.name].send_signal(signal.SIGTERM if child.grace else signal.SIGKILL)
        until = time.monotonic() + max(child.grace for child in children)
        while received.count(signal.SIGINT) < 2 and (
            trainer.poll() is None or (time.monotonic() < until and any(p.poll() is None for p in running.values()))
        ):
            time.sleep(0.05)
        if trainer.returncode not in (None, 0, TERMINATED, -signal.SIGTERM):
            failed[children[0].name] = trainer.returncode
        # A killed rank cannot speak, and its peers report only a lost connection. So a kill outranks their word.
        causes = [report["cause"] for report in sorted(reports(), key=lambda r: not r["killed"]) if report["cause"]]
        advice = {name: _last_advice(reports(), process.pid) for name, process in running.items()}

    if failed:
        name, code = min(failed.items(), key=lambda item: item[1])
        for other in {*causes[1:]} - {causes[0]} if len(failed) > 1 and causes else ():  # such as a failed save
            _print_error(other)
        _report(causes[0] if causes and code > 0 else _ended(name, code, advice[name]))
        return 1
    if received:
        _print_error(f"Stopped by {signal.Signals(received[0]).name}.")
    return 128 + received[0] if received else 0


@contextlib.contextmanager
def _family() -> Iterator[tuple[Callable[[Child], Process], Callable[[], list[Report]]]]:
    """A way to start children that do not outlive this block, and one to get all that they have reported."""
    started: list[Process] = []
    reports: list[Report] = []
    with tempfile.NamedTemporaryFile("r", prefix="flatgrpo-reports-") as file:
        mark = f"{os.getpid()}:{file.name}"

        def start(child: Child) -> Process:
            # In sessions of their own, Ctrl-C reaches only us, so no child prints a traceback for it.
            command, environment = [sys.executable, *child.arguments], os.environ | child.environment | {MARK: mark}
            started.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True))
            return started[-1]

        def read() -> list[Report]:
            reports.extend(map(json.loads, file.readlines()))
            return reports

        command = [sys.executable, "-P", reaper.__file__, MARK, mark, file.name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard:
            try:
                yield start, read
            finally:
                for process in started:
                    process.kill()
                    process.wait()
                reaper.kill_marked(MARK, mark)
                guard.kill()


def _killed_by_watchdog(sampler: Process, reports: list[Report]) -> bool:
    """Such a kill counts against `infer.reward_retries` instead."""
    return any(report["pid"] == sampler.pid and report.get("restart") for report in reports)


def restart_request() -> list[tuple[str, str]]:
    """A file, and the line to append to it before killing this process, so that the launcher starts it again."""
    line = json.dumps({"pid": os.getpid(), "cause": "", "killed": True, "restart": True})
    return [(os.environ[MARK].partition(":")[2], line)] if launched() else []


def _ended(name: str, code: int, advice: str = "") -> str:
    if code >= 0:
        return f"The {name} exited with status {code} before it was done."
    memory = f" If nobody sent it, the machine may have run out of memory{advice}"
    return f"The {name} was killed by {signal.Signals(-code).name}." + memory * bool(advice and code == -signal.SIGKILL)


def if_out_of_memory(when: str, way_out: str, only_gpu: bool = False) -> None:
    """Say what this process does from now on, and what to change if that takes too much memory.

    The launcher is told too, since the kernel's answer to a full host is SIGKILL.
    """
    before, advice = _advice["memory"], f" {when}. {way_out}"
    _advice.update({"GPU memory": advice, "memory": UNKNOWN_ADVICE if only_gpu else advice})
    if launched() and _advice["memory"] != before:
        _report("", advice=_advice["memory"])


def _last_advice(reports: list[Report], pid: int) -> str:
    return next((r["advice"] for r in reversed(reports) if r["pid"] == pid and r.get("advice")), UNKNOWN_ADVICE)


def _shortage(error: BaseException | None, name: str) -> str | None:
    """The message for an error that came of too little memory."""
    while error is not None:
        text = str(error) if isinstance(error, RuntimeError | OSError) else ""
        for kind, signs in NO_MEMORY.items():
            typed = (
                type(error).__name__ == "OutOfMemoryError" if kind == "GPU memory" else isinstance(error, MemoryError)
            )
            if typed or any(sign in text for sign in signs):
                return f"The {name} ran out of {kind}{_advice[kind]}"
        error = error.__cause__
    return None


def launched() -> bool:
    """Whether run.py started this process."""
    return MARK in os.environ


def defer_sigterm() -> None:
    """From now on SIGTERM and Ctrl-C do not end this process, but make `asked_to_stop` true. A second Ctrl-C does."""

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in _stop_signals:
            os._exit(128 + number)
        _stop_signals.append(number)

    _on_stop_signals(note)


def _on_stop_signals(handler: Callable[[int, Any], None]) -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, handler)


def asked_to_stop() -> bool:
    return bool(_stop_signals)


def stop_status() -> int:
    """The exit status of a process that stops as asked. It may be another rank that got the signal."""
    return 128 + _stop_signals[0] if _stop_signals and not launched() else TERMINATED


def run_script(main: Callable[[], int | None], name: str) -> None:
    """Run a script's `main`. A user's error or a lack of memory is one message; any other also gets its traceback."""
    watched = [int(os.environ[MARK].partition(":")[0])] if launched() else []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        watched.append(os.getppid())
    if watched:
        threading.Thread(target=_exit_after, args=(watched,), daemon=True).start()
    if name == "sampler" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # it logs rarely and ends by SIGKILL, and a reward may print
    gc.freeze()  # the libraries' millions of objects stay for good: do not scan them now and then, or at exit
    try:
        status = main()
        if not status:
            _report(None)
        sys.exit(status)
    except KeyboardInterrupt:
        _print_error("Stopped by SIGINT.")
        sys.exit(128 + signal.SIGINT)
    except UserError as error:
        _report(" ".join(filter(None, (str(error), _shortage(error, name)))))
    except Exception as error:
        if not (shortage := _shortage(error, name)):
            _print_error(traceback.format_exc().rstrip())
        _report(shortage or f"The {name} failed: {type(error).__name__}: {error}")
    sys.stdout.flush()
    os._exit(1)  # an orderly exit can wait for ever on a collective, or on a thread of the user's


def _exit_after(pids: list[int]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        watched = [psutil.Process(pid) for pid in pids]
        while all(map(alive, watched)):
            time.sleep(0.5)
    os._exit(1)


def _report(cause: str | None, killed: bool = False, advice: str = "") -> None:
    """Tell the launcher, or else the user, why this script fails. None says that it is done."""
    if launched():
        with open(os.environ[MARK].partition(":")[2], "a") as file:
            file.write(json.dumps({"pid": os.getpid(), "cause": cause, "killed": killed, "advice": advice}) + "\n")
    elif cause:
        _print_error(cause)


def _print_error(message: str) -> None:
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        print(printable(message), file=sys.stderr, flush=True)


def torchrun() -> int:
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    def pass_on(*_: Any) -> None:
        ranks = psutil.Process().children()
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.terminate()
        if not ranks:
            os._exit(TERMINATED)

    signal.signal(signal.SIGTERM, pass_on)
    # Once one rank has failed, torchrun signals the rest. They would take its SIGTERM as a request for a checkpoint.
    api._get_default_signal = lambda: signal.SIGUSR2
    logging.disable(logging.ERROR)
    try:
        main(["--signals-to-handle=SIGINT,SIGHUP,SIGQUIT", *sys.argv[1:]])
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGUSR2, codes[rank]))
        if codes[rank] in (TERMINATED, -signal.SIGTERM):
            return TERMINATED
        told = Path(os.environ[MARK].partition(":")[2]).read_text().splitlines() if launched() else []
        advice = _last_advice([*map(json.loads, told)], error.failures[rank].pid)
        _report(_ended(f"trainer's rank {rank}", codes[rank], advice), killed=codes[rank] < 0)
        return 1
    return 0
