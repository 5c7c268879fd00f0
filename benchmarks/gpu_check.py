"""Check every CUDA path against its slow twin, then print speed and memory. Needs no network.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --only 'test_pag*' decoding --logs logs

The checks are the tests marked `cuda`, a file at a time, and three benchmarks on random weights. Each has a process of
its own, since a CUDA fault poisons one. A check that the budget left no time for has failed.
"""

import argparse
import contextlib
import fnmatch
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
BENCHMARKS = {"decoding": ["--quick"], "training": ["--lengths", "8192"], "memory": ["--quick"]}


def all_checks():
    """Python's arguments for each check, by its name."""
    pytest = ["-m", "pytest", "-q", "-m", "cuda"]
    listed = subprocess.run([sys.executable, *pytest, "--collect-only"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        sys.exit(f"{listed.stdout}{listed.stderr}The tests do not load. They need requirements-dev.txt.")
    files = [line.partition("::")[0] for line in listed.stdout.splitlines() if "::" in line]
    checks = {Path(file).stem: [*pytest, file] for file in files}
    return checks | {name: [f"benchmarks/{name}.py", *flags] for name, flags in BENCHMARKS.items()}


def run(arguments, seconds, log):
    """What went wrong, if anything."""
    if seconds <= 0:
        return "not started: the budget was spent"
    with open(log, "w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=file, stderr=file, start_new_session=True
        )
    try:
        status = process.wait(seconds)
        return f"exit status {status}" if status else ""
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="checks, or patterns of their names")
    parser.add_argument("--budget", type=float, default=540, help="seconds for all checks")
    parser.add_argument("--limit", type=float, default=180, help="seconds for one")
    parser.add_argument("--logs", type=Path, help="a folder to keep each check's output in")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="on a CPU the tests are skipped")
    options = parser.parse_args()
    deadline = time.monotonic() + options.budget
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "torch", torch.__version__, flush=True)

    checks = all_checks()
    if unknown := [pattern for pattern in options.only if not fnmatch.filter(checks, pattern)]:
        parser.error(f"no check is named {unknown[0]}. There are: {', '.join(checks)}")
    failed = []
    with tempfile.TemporaryDirectory() as temporary:
        logs = options.logs or Path(temporary)
        logs.mkdir(parents=True, exist_ok=True)
        for name, arguments in checks.items():
            if not any(fnmatch.fnmatch(name, pattern) for pattern in options.only):
                continue
            start, log = time.monotonic(), logs / f"{name}.log"
            log.write_text("")
            fault = run(arguments, min(options.limit, deadline - start), log)
            print(f"\n{name}: {fault or 'ok'}, {time.monotonic() - start:.0f} s")
            shown = 40 if fault or name in BENCHMARKS else 1  # pytest's last line counts what passed
            print(*log.read_text(errors="replace").splitlines()[-shown:], sep="\n", flush=True)
            if fault:
                failed.append(name)
    print(f"\nFailed: {', '.join(failed) or 'none'}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
