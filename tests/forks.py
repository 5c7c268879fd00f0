"""Real processes that start in milliseconds: forks of a server that has imported the libraries, and none of ours."""

import contextlib
import multiprocessing
import os
import runpy
import secrets
import socket
import sys
import tempfile
import time
from pathlib import Path
from subprocess import CompletedProcess

ROOT = Path(__file__).parent.parent
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["preloaded"])  # conftest.py puts startup/ on PYTHONPATH


def _become(arguments, cwd, environment, log):
    import datasets

    os.chdir(cwd)
    os.environ.update(environment)
    datasets.config.HF_DATASETS_CACHE = Path(environment["HF_DATASETS_CACHE"])
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(arguments[0]))  # as `python script.py` does
    runpy.run_path(arguments[0], run_name="__main__")


def start(script, *arguments, cwd=ROOT, **environment):
    """A started `multiprocessing.Process`. Its `output()` is what it has printed so far."""
    log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as the process object)
    environment = dict(os.environ) | {"CUDA_VISIBLE_DEVICES": ""} | {k: str(v) for k, v in environment.items()}
    words = [str(ROOT / script), *map(str, arguments)]
    process = SERVER.Process(target=_become, args=(words, cwd, environment, log.name))
    process.start()
    process.output = lambda: Path(log.name).read_text()
    return process


@contextlib.contextmanager
def running(*arguments, **environment):
    process = start(*arguments, **environment)
    try:
        yield process
    finally:
        process.kill()  # its children follow
        process.join()


def free_port():
    """Below the range that the kernel hands out, so that no other socket gets it before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 10000 + secrets.randbelow(20000)))
            return port


def start_ranks(ranks, *arguments, **options):
    """With the environment that torchrun gives."""
    if ranks == 1:
        return [start(*arguments, **options)]
    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    return [start(*arguments, RANK=rank, LOCAL_RANK=rank, **shared, **options) for rank in range(ranks)]


def finish(processes, check=True, seconds=240):
    """Wait until all have ended or one has failed, and kill the rest."""
    deadline = time.monotonic() + seconds
    try:
        while None in (codes := [p.exitcode for p in processes]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.02)
    finally:
        for process in processes:
            process.kill()
            process.join()
    result = CompletedProcess([], next(filter(None, codes), 0), "".join(process.output() for process in processes))
    assert result.returncode or None not in codes, "timed out:\n" + result.stdout
    assert not check or result.returncode == 0, result.stdout
    return result
