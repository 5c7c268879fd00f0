"""Check every CUDA path against its slow twin on random weights, and print speed and memory. Needs no network.

    python benchmarks/gpu_check.py                      # under ten minutes
    python benchmarks/gpu_check.py --only 'graphs_*' fsdp --logs logs
    python benchmarks/gpu_check.py --device cpu         # tiny models, with no capture

Each check has its own process, since a CUDA fault poisons one. Those of speed run alone, the others a few at a time.
A path that falls back to a slower one has failed, and so has a check that the budget left no time for.
"""

import argparse
import contextlib
import fnmatch
import importlib
import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import SkipTest

sys.path[:0] = [str(Path(__file__).resolve().parent.parent), str(Path(__file__).resolve().parent)]
os.environ |= {"HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "VLLM_NO_USAGE_STATS": "1"}

import gpu_handover
import gpu_memory
import gpu_quant
import gpu_sharding
import gpu_topk
import torch
import transformers
from gpu_paths import CHECKS, REAL, Bench

from flatgrpo.errors import brief

CHECKS |= gpu_sharding.CHECKS | gpu_handover.CHECKS | gpu_topk.CHECKS | gpu_quant.CHECKS
CHECKS |= gpu_memory.CHECKS  # last, as some of them run alone
FALL_BACK = re.compile(r"^.*(sampler: no graph with|trainer: cannot use|on the plain forward).*$", re.MULTILINE)


def child(name, device, folder):
    os.setsid()  # so that whatever it starts ends with it
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    gpu, memory = device == "cuda", ""
    try:
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(2 if gpu else 1)
        if gpu:
            torch.cuda.set_device(0)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        status, seen = "passed", CHECKS[name](Bench(torch.device("cuda:0" if gpu else "cpu"), folder))
        if gpu:
            torch.cuda.synchronize()  # a kernel's fault may show only now
        peak = torch.cuda.max_memory_allocated() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        memory = "" if name in ("run", "speed_vllm") else f"{peak / 1e9:.1f} GB"  # theirs is in other processes
    except SkipTest as reason:
        status, seen = "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        status, seen = "failed", brief(error).removeprefix("AssertionError: ")
    sys.stdout.flush()
    sys.stderr.flush()
    (folder / "result").write_text(json.dumps([status, memory, seen]))
    os._exit(0)  # a poisoned process may hang on its way out


def end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(5)


def outcome(process, folder, seconds):
    """End a check. Returns its status, time, memory and what it saw."""
    cause = "out of time" if process.is_alive() else f"its process died with status {process.exitcode}"
    end(process)
    status, memory, seen = "failed", "", cause
    with contextlib.suppress(OSError, ValueError):
        status, memory, seen = json.loads((folder / "result").read_text())
    said = (folder / "log").read_text(errors="replace")
    if fell_back := FALL_BACK.search(said):
        status, seen = "failed", f"{fell_back[0]} [{seen}]"
    print(f"{folder.name}: {status} after {seconds:.0f} s: {seen}", flush=True)
    if status == "failed":
        print("".join(f"    {line:.300}\n" for line in said.splitlines()[-25:]), end="", flush=True)
    return status, f"{seconds:.0f} s", memory, seen


def run_all(names, options, root, deadline):
    context = multiprocessing.get_context("spawn" if options.device == "cuda" else "fork")  # CUDA survives no fork
    waiting, running, results = list(names), {}, {}
    try:
        while waiting or running:
            now = time.monotonic()
            for name, (process, start) in list(running.items()):
                if not process.is_alive() or now > min(start + options.limit, deadline):
                    results[name] = outcome(running.pop(name)[0], root / name, now - start)
                    if options.logs:
                        shutil.copy(root / name / "log", options.logs / f"{name}.log")
                    shutil.rmtree(root / name, ignore_errors=True)
            if now > deadline:
                results |= dict.fromkeys(waiting, ("failed", "", "", "not started: the budget was spent"))
                waiting = []
            if waiting and len(running) < (1 if waiting[0].startswith("speed_") else options.jobs):
                (folder := root / (name := waiting.pop(0))).mkdir()
                (folder / "log").touch()
                (process := context.Process(target=child, args=(name, options.device, folder))).start()
                running[name] = process, now
            time.sleep(0.02)
    finally:
        for process, _ in running.values():
            end(process)
    return results


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", action="extend", metavar="NAME", help=f"or patterns: {', '.join(CHECKS)}")
    parser.add_argument("--budget", type=float, default=540, help="seconds for all checks")
    parser.add_argument("--limit", type=float, default=180, help="seconds for one")
    parser.add_argument("--jobs", type=int, help="checks at a time; by default as cores and GPU memory allow")
    parser.add_argument("--logs", type=Path, help="a folder to keep each check's output in")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.only or () if not fnmatch.filter(CHECKS, pattern)]:
        parser.error(f"no check is named {unknown[0]}. There are: {', '.join(CHECKS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. With --device cpu the checks run small.")
    hardware, room = "CPU", 2
    if options.device == "cuda":
        card = torch.cuda.get_device_properties(0)
        hardware, room = card.name, min(int(card.total_memory // 16e9), os.cpu_count() // 2)
    else:  # once, for all the forks
        kinds = [kind.removesuffix("_text") for kind in REAL]
        for module in ("datasets", *(f"transformers.models.{kind}.modeling_{kind}" for kind in kinds)):
            importlib.import_module(module)
    options.jobs = max(1, options.jobs or room)
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)

    names = [name for name in CHECKS if any(fnmatch.fnmatch(name, pattern) for pattern in options.only or ["*"])]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        results = run_all(names, options, Path(root), start + options.budget)
    print("\n| check | result | time | peak memory | seen |\n" + "|---" * 5 + "|")
    for name in names:
        print(f"| {name} | {' | '.join(results[name]):.400} |")
    statuses = [result[0] for result in results.values()]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    print(f"\n{counts} in {time.monotonic() - start:.0f} s")
    return int("failed" in statuses)


if __name__ == "__main__":
    sys.exit(main())
