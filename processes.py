"""Processes that live and die together: the launcher's side, and each script's side.

The launcher gives its children a mark in the environment, which holds its process id and the name of a file. A
script appends to that file that it is done, or why it failed, and exits if its launcher is gone. At the end the
launcher kills whatever carries its mark, which also reaches the ranks that torchrun starts in sessions of their own.

Run as a script, this file is torchrun, except that after SIGTERM it waits for the ranks' checkpoint however long
that takes, after a crash it does not wait at all, and its failure report is one line.
"""

import contextlib
import gc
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
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from support.utils import UserError, printable

MARK = "FLATGRPO_LAUNCHER"  # "<process id>:<file for reports>"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
TERMINATED = 128 + signal.SIGTERM  # the exit status after SIGTERM, as shells report it
_sigterm = threading.Event()


@dataclass
class Child:
    name: str
    arguments: list[str]  # for Python
    environment: dict[str, str]  # on top of the launcher's


def supervise(children: list[Child]) -> int:
    """Run the children until all succeed, one fails or we get a signal. Returns our exit status.

    The first child is the trainer. After a SIGTERM to any process, it alone stays, until it has saved a checkpoint.
    """
    received: list[int] = []
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda number, _: received.append(number))

    with tempfile.NamedTemporaryFile("r", prefix="flatgrpo-reports-") as file:
        mark = f"{os.getpid()}:{file.name}"
        reports: list[dict[str, Any]] = []
        running: dict[str, subprocess.Popen[bytes]] = {}
        try:
            for child in children:
                running[child.name] = subprocess.Popen(
                    [sys.executable, *child.arguments],
                    env=os.environ | child.environment | {MARK: mark},
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C reaches only us, so no child prints a traceback for it
                )
            trainer, *samplers = running.values()
            stopping = False
            while True:
                ended = {name: code for name, process in running.items() if (code := process.poll()) is not None}
                reports += map(json.loads, file.readlines())
                # Status 0 is not enough: a user's code may call exit(), and the other side would wait for ever.
                done = {report["pid"] for report in reports if report["cause"] is None}
                failed = {name: code for name, code in ended.items() if code or running[name].pid not in done}
                if not stopping and (signal.SIGTERM in received or {TERMINATED, -signal.SIGTERM} & {*ended.values()}):
                    stopping = True
                    trainer.terminate()
                    for sampler in samplers:
                        sampler.kill()
                if stopping:
                    code = ended.get(children[0].name, 0)
                    failed = {} if code in (0, TERMINATED, -signal.SIGTERM) else {children[0].name: code}
                if {*received} - {signal.SIGTERM} or failed or len(ended) == len(running):
                    break
                time.sleep(0.05)
        finally:
            for process in running.values():
                process.kill()
                process.wait()
            _kill_marked(mark)

    if {*received} - {signal.SIGTERM} or (stopping and not failed):
        cause = min({*received} - {signal.SIGTERM}, default=signal.SIGTERM)
        _print_error(f"Stopped by {signal.Signals(cause).name}.")
        return 128 + cause
    if failed:
        name, code = min(failed.items(), key=lambda item: item[1])
        # A killed rank cannot speak, and its peers report only a lost connection. So a kill outranks their word.
        causes = [report["cause"] for report in sorted(reports, key=lambda r: not r["killed"]) if report["cause"]]
        _print_error(causes[0] if causes and code > 0 else _ended(name, code))
    return 1 if failed else 0


def _kill_marked(mark: str) -> None:
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) == mark]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        while any(map(alive, marked)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _ended(name: str, code: int) -> str:
    if code >= 0:
        return f"The {name} exited with status {code} before it was done."
    hint = " If nobody sent it, the machine may have run out of memory." if code == -signal.SIGKILL else ""
    return f"The {name} was killed by {signal.Signals(-code).name}.{hint}"


def launched() -> bool:
    """Whether run.py started this process."""
    return MARK in os.environ


def defer_sigterm() -> None:
    """From now on SIGTERM does not end this process, but makes `asked_to_stop` true."""
    signal.signal(signal.SIGTERM, lambda *_: _sigterm.set())


def asked_to_stop() -> bool:
    return _sigterm.is_set()


def run_script(main: Callable[[], int | None], name: str) -> None:
    """Run a script's `main`. A user's error is one message; any other also gets its traceback."""
    watched = [int(os.environ[MARK].partition(":")[0])] if launched() else []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        watched.append(os.getppid())
    if watched:
        threading.Thread(target=_exit_after, args=(watched,), daemon=True).start()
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
        _report(str(error))
    except Exception as error:
        _print_error(traceback.format_exc().rstrip())
        _report(f"The {name} failed: {type(error).__name__}: {error}")
    sys.stdout.flush()
    os._exit(1)  # an orderly exit can wait for ever on a collective, or on a thread of the user's


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _exit_after(pids: list[int]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        watched = [psutil.Process(pid) for pid in pids]
        while all(map(alive, watched)):
            time.sleep(0.5)
    os._exit(1)


def _report(cause: str | None, killed: bool = False) -> None:
    """Tell the launcher, or else the user, why this script fails. None says that it is done."""
    if launched():
        with open(os.environ[MARK].partition(":")[2], "a") as file:
            file.write(json.dumps({"pid": os.getpid(), "cause": cause, "killed": killed}) + "\n")
    elif cause:
        _print_error(cause)


def _print_error(message: str) -> None:
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        print(printable(message), file=sys.stderr, flush=True)


def _torchrun() -> int:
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
        _report(_ended(f"trainer's rank {rank}", codes[rank]), killed=codes[rank] < 0)
        return 1
    return 0


if __name__ == "__main__":
    run_script(_torchrun, "trainer")
