"""Send a run to the trackers of `log.trackers`. Each gets a process, follower.py, which reads the run folder.

So nothing that a tracker does can reach training: not an error, a hang, or what it makes of signals and output.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from flatgrpo import launch as processes
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import wait_for, write_json, writing
from flatgrpo.guard import guarding
from flatgrpo.runs import follower, model_card as card, resume, storage, versions

NAMES = ("wandb", "trackio")
CLOSE_SECONDS = 60  # for the trackers to take what is left, once the run has ended
MARK = "FLATGRPO_TRACKER"  # in the environment of a follower, and so of what its tracker starts
ALONE = {"WORLD_SIZE": "1", "PMI_SIZE": "1", "LOCAL_RANK": "-1"}  # or accelerate would join the trainer's ranks
Follower = tuple[processes.Process, threading.Thread]  # and the thread that tells of its failure


def check(config: Config) -> None:
    for key, names in (("log.trackers", config.log.trackers), ("log.kwargs", config.log.kwargs)):
        if unknown := [name for name in names if name not in NAMES]:
            choices = " or ".join(f'"{name}"' for name in NAMES)
            raise UserError(f'{key} names "{unknown[0]}". Use {choices}. TensorBoard is always written.')
    for name in config.log.trackers:
        if not any(metadata.distributions(name=name)):  # an import would also find a folder of that name
            raise UserError(f"log.trackers needs {name}. Install the extra: pip install 'flatgrpo[{name}]'")


def are_behind(config: Config) -> bool:
    return any(_is_behind(config, name) for name in config.log.trackers)


def _is_behind(config: Config, name: str) -> bool:
    return any(follower.news(config.output_dir, _sent(config, name), {}))


def _sent(config: Config, name: str) -> dict[str, Any]:
    """Which tracked run this folder's is, and what it has got. In another project it is a new one."""
    path = config.output_dir / "trackers" / f"{name}.json"
    with contextlib.suppress(FileNotFoundError, ValueError):
        if (stored := json.loads(path.read_text()))["project"] == config.log.project:
            return stored
    return {"id": uuid.uuid4().hex, "project": config.log.project, "steps": 0, "evals": {}}


@contextlib.contextmanager
def following(config: Config, progress: resume.Progress | None) -> Iterator[None]:
    """Around a run that goes on from `progress`. For a finished one, the trackers get only what they lack."""
    names = [name for name in dict.fromkeys(config.log.trackers) if progress or _is_behind(config, name)]
    if not names:
        yield
        return
    with guarding(MARK, config.output_dir / "trackers" / uuid.uuid4().hex) as mark:
        started = []
        for name in names:
            try:
                started.append(_start(config, name, progress, mark))
            except (UserError, OSError) as error:
                _warn(config, name, f"cannot start ({error})")
        try:
            yield
            _wait_for_last_result(config)
        finally:
            _close(started)


def prepare(config: Config, name: str, progress: resume.Progress | None) -> dict[str, Any]:
    """Record where a follower is to go on. Returns its order."""
    out, sent = config.output_dir.resolve(), _sent(config, name)
    if progress:  # the steps after the checkpoint come again
        sent["steps"] = min(sent["steps"], progress.step)
    write_json(out / "trackers" / f"{name}.json", sent)
    order = {"tracker": name, "folder": str(out), "name": config.log.run_name or out.name}
    settings = card.public(config.model_dump(mode="json", exclude={"log"}))
    return order | {"kwargs": config.log.kwargs.get(name, {}), "settings": settings}


def _start(config: Config, name: str, progress: resume.Progress | None, mark: dict[str, str]) -> Follower:
    order = prepare(config, name, progress)
    with writing(path := config.output_dir / "trackers" / f"{name}.log"), open(path, "wb") as messages:
        command, environment = [sys.executable, "-P", follower.__file__], os.environ | ALONE | mark
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stderr=messages, start_new_session=True
        )
    _tell(process, json.dumps(order, default=str))  # a tracker records its arguments, and kwargs may hold a token

    def watch() -> None:
        if process.wait():
            cause = re.search(r"^FAILED (.{,300})", path.read_text(errors="replace"), re.MULTILINE)
            _warn(config, name, f"has failed ({cause[1]})" if cause else "did not answer, or was killed")

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    return process, watcher


def _tell(process: processes.Process, line: str) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # its watcher says why
        os.write(process.stdin.fileno(), line.encode() + b"\n")


def _wait_for_last_result(config: Config) -> None:
    """Without run.py we are the trainer, and samplers may still be evaluating its last weights."""
    out, final = config.output_dir, versions.read(config.output_dir / "final")

    def is_over() -> bool | None:
        evaluated = not final or final.number < config.steps or final.number in storage.numbered(out / "evals")
        return not config.eval.on or evaluated or processes.asked_to_stop() or not _has_sampler(config) or None

    wait_for(is_over, "trainer: waiting for the last held-out result, to send it to the trackers", 60)


def _has_sampler(config: Config) -> bool:
    for worker in range(config.infer.workers):
        if not (lock := storage.try_lock(config.output_dir, f"sampler-{worker}")):
            return True
        with lock:
            pass
    return False


def _close(started: list[Follower]) -> None:
    """Have them send the rest and finish. Ctrl-C cuts the wait short."""
    previous, deadline = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic() + CLOSE_SECONDS
    try:
        for process, _ in started:
            _tell(process, "finish")
        for process, watcher in started:
            watcher.join(max(0.0, deadline - time.monotonic()))
            process.kill()
            watcher.join()
    finally:
        signal.signal(signal.SIGINT, previous)


def _warn(config: Config, name: str, what: str) -> None:
    folder = config.output_dir / "trackers"
    log(f"warning: {name} {what}. The run is not affected, and the same command sends what is missing. See {folder}.")
