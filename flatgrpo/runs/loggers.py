"""Where a run's figures go: the terminal, metrics.jsonl, evals/ and TensorBoard, and from there to wandb and Trackio.

`Logger` writes them, on the trainer's rank 0. Each tracker gets a process of its own, which reads what the logger has
written. So nothing that a tracker does can reach training: not an error, a hang, or what it makes of signals.
"""

import faulthandler
import hashlib
import itertools
import json
import math
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import Any

from flatgrpo import PACKAGE, reaper, rollouts
from flatgrpo.config import Config, LogConfig
from flatgrpo.errors import UserError, log, printable
from flatgrpo.files import Metrics, numbered, prune, refresh, retried, wait_for, write_json, writing
from flatgrpo.runs import evaluation, history, model_card
from flatgrpo.runs.best import BestWeights
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.run_dir import RunDir, Version

# k3 is half the squared gap, so these stand for log-probabilities that typically differ by 0.0014 and by 0.14.
MISMATCH_LIMIT = {"torch.float32": 1e-6, "torch.bfloat16": 1e-2}
NO_SIGNAL_STEPS = 5  # in a row, before a warning
SAMPLES_EVERY = 10  # steps between completions in TensorBoard
SAMPLER_GRACE_SECONDS = 60.0  # for a sampler to start, or be started again, when only the last evaluation is missing

TRACKERS = ("wandb", "trackio")
CALL_SECONDS = 600  # after which a call of a tracker counts as hanging
CLOSE_SECONDS = 60.0  # for the trackers to take what is left, once the run has ended
TRACKER_MARK = "FLATGRPO_TRACKER"  # in the environment of a tracker's process, and so of what that starts
# The folder of the package leaves the path again at once, or a user's files there would hide the tracker's libraries.
START_FEED = """
import sys
sys.path.insert(0, sys.argv.pop())
import flatgrpo
del sys.path[0]
from flatgrpo.runs.loggers import feed_tracker
feed_tracker()
"""
ALONE = {"WORLD_SIZE": "1", "PMI_SIZE": "1", "LOCAL_RANK": "-1"}  # or accelerate would join the trainer's ranks


class Logger:
    """All that rank 0 records. Make it once the weights of `version`, where the run goes on, have been published."""

    def __init__(self, config: Config, dtype: object, version: Version, step_line: Callable[[Metrics], str]) -> None:
        self.config, self.run, self.step_line = config, RunDir(config), step_line
        self.mismatch_limit = MISMATCH_LIMIT[str(dtype)]
        self.first_step = version.number
        self.durations: deque[float] = deque(maxlen=50)
        self.steps_without_signal = 0
        self.board = _tensorboard(self.run.path / "tensorboard", version.number)
        self._update_best(version)

    def log(self, version: Version, metrics: Metrics, files: list[Path]) -> None:
        """Record the step that made `version` from the rollouts in `files`."""
        config, out, step = self.config, self.run.path, version.number - 1
        metrics = {name: x if x is not None and math.isfinite(x) else None for name, x in metrics.items()}  # for JSON
        with writing(out / "metrics.jsonl"), open(out / "metrics.jsonl", "a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        with writing(out / "tensorboard"):
            if step % SAMPLES_EVERY == 0 and (samples := _samples_as_markdown(files)):
                self.board.add_text("samples", samples, step)
            for name, value in _numbers(metrics).items():
                self.board.add_scalar(name, value, step)
            self.board.flush()
        # Every sampler wrote its part of this step's evaluation before its rollouts. So the evaluation is joined
        # before any later checkpoint, from which a resume would not come back to it.
        self._join_evaluations(version, step)

        if step == self.first_step + 1:
            self.durations.clear()  # the first step includes the sampler's start
        self.durations.append(metrics["time_step"] or 0.0)
        left = timedelta(seconds=round(sum(self.durations) / len(self.durations) * (config.steps - step - 1)))
        log(f"step {step + 1:>{len(str(config.steps))}}/{config.steps}  {self.step_line(metrics)}  {left} left")
        self._warn(metrics)
        if config.rollouts.keep_last:
            self._prune_rollouts(version.number - config.rollouts.keep_last)

    def finish(self, version: Version, stop: Callable[[], bool]) -> bool:
        """After final/: wait for its evaluation, and write the model card. False if `stop` cut the wait short.

        The wait lasts only while a sampler lives. A run that another program feeds has none, and does not wait.
        """
        run, step = self.run, version.number
        has_had_sampler = (run.path / "sampler.json").exists() and not self.config.data.fake
        last_seen = time.monotonic()

        def poll() -> str | None:
            nonlocal last_seen
            if run.has_sampler():
                last_seen = time.monotonic()
            self._join_evaluations(version, step)
            if run.result(version):
                return "done"
            if stop():
                return "stopped"
            time.sleep(0.1)
            return "no sampler" if time.monotonic() > last_seen + SAMPLER_GRACE_SECONDS else None

        outcome = "done"
        if self.config.eval.on and has_had_sampler:
            outcome = wait_for(poll, "trainer: waiting for the last held-out result", 60)
        if outcome == "no sampler":
            log(
                "warning: the final weights have no held-out result, since no sampler is running that would give it. "
                "To get it, run the same command again, with samplers that all have these settings."
            )
        model_card.write(run.path)
        return outcome != "stopped"

    def _warn(self, metrics: Metrics) -> None:
        mismatch = metrics["mismatch_kl_no_lag"] or 0.0
        if mismatch > self.mismatch_limit:
            log(
                f"warning: rows with no policy lag have a mismatch_kl of {mismatch:.2g}, far above rounding. "
                "Check that the sampler has the trainer's weights, type and temperature, and records every eviction."
            )
        no_signal = metrics["no_signal_frac"] == 1 and self.config.loss.primary.function == "rl"
        self.steps_without_signal = self.steps_without_signal + 1 if no_signal else 0
        if self.steps_without_signal % 50 == NO_SIGNAL_STEPS:
            log(
                f"warning: for {self.steps_without_signal} steps no group has had rewards that differ, so there is "
                "nothing to learn from. Look at the samples with report.py, or with run.py CONFIG --check."
            )

    @retried
    def _join_evaluations(self, version: Version, last_step: int) -> None:
        """Record each evaluation up to `last_step` whose parts are all there."""
        run, root = self.run, self.run.path / "eval_parts"
        refresh(run.path, root)
        for step, folder in numbered(root).items():
            refresh(folder)
            parts = run.ready_parts(folder, version) if step <= last_step else None
            # Parts of different hashes are from before and after a resume. The sampler of the old one replaces it.
            if not parts or len({rollouts.metadata(part, "eval_hash") for part in parts}) > 1:
                continue
            result = evaluation.result_of(parts)
            if run.result(Version(step, result["weights_id"])):  # we were killed before we could delete the parts
                prune(root, step + 1)
                continue
            # The result comes last, and says that all the rest is there.
            self._update_best(version, result)
            evaluation.join_parts(parts, evaluation.records_path(run.path, step), result)
            write_json(run.eval_result(step), result)
            prune(root, step + 1)  # also the parts of earlier steps that a resume left incomplete

            with _tensorboard(run.path / "tensorboard" / "eval", step) as board:
                for name, value in _eval_numbers(result).items():
                    board.add_scalar(name, value, step)
            sets = "".join(f"  |  {name}: {_eval_line(own)}" for name, own in result.get("sets", {}).items())
            log(f"held-out after {step} steps: {_eval_line(result)}{sets}")

    @retried
    def _update_best(self, version: Version, new: evaluation.Result | None = None) -> None:
        if self.config.eval.keep_best:
            BestWeights(self.run).update(version, new)

    def _prune_rollouts(self, before: int) -> None:
        """Those since the newest checkpoint stay: a resume needs them again, if another program wrote them."""
        from flatgrpo.prompts.curriculum import keep_outcomes

        run, every = self.run, self.config.rollouts.keep_every
        before = min(before, run.checkpointed_step())
        for step in numbered(run.path / "rollouts"):
            if step < before and (not every or step % every):
                keep_outcomes(run, step)
        for name in ("rollouts", "trained", "tokens"):
            prune(run.path / name, before, every)


def _tensorboard(folder: Path, first_step: int) -> Any:
    """A writer that hides what earlier attempts wrote from `first_step` on."""
    from torch.utils.tensorboard import SummaryWriter  # not at the top: the launcher imports this file

    with writing(folder):
        return SummaryWriter(folder, purge_step=first_step)


def _numbers(record: dict[str, Any], prefix: str = "") -> dict[str, float]:
    return {prefix + name: x for name, x in record.items() if isinstance(x, int | float) and name != "step"}


def _eval_numbers(result: evaluation.Result) -> dict[str, float]:
    numbers = _numbers(result, "eval/")
    for name, own in result.get("sets", {}).items():
        numbers |= _numbers(own, f"eval/{name}/")
    return numbers


def _eval_line(result: evaluation.Result) -> str:
    means = "".join(f"{name} {result[name]:.3f}  " for name in ("accuracy", "reward") if result[name] is not None)
    return f"{means}({result['scored']} of {result['prompts']} prompts scored)"


def _samples_as_markdown(files: list[Path]) -> str:
    """The step's first rows. Every line is indented, which makes it a code block and keeps it text."""
    rows = itertools.islice((sample.columns() for path in files for sample in rollouts.read(path)), 4)
    texts = [f"reward {r.get('reward')}\n{printable(r['completion'][-2000:])}" for r in rows if "completion" in r]
    return "".join(f"    {line}\n" for text in texts for line in [*text.splitlines(), ""])


def check_trackers(settings: LogConfig) -> None:
    for key, names in (("log.trackers", settings.trackers), ("log.kwargs", settings.kwargs)):
        for name in names:
            if name not in TRACKERS:
                raise UserError(f'{key} names "{name}". Use "wandb" or "trackio". TensorBoard is always written.')
    for name in settings.trackers:
        if not any(metadata.distributions(name=name)):  # an import would also find a folder of that name
            raise UserError(f"log.trackers needs {name}. Install the extra: pip install 'flatgrpo[{name}]'")


class Trackers:
    """Keeps a process for each of `log.trackers` during a `with` block. One that fails costs the run one warning.

    The run goes on from `progress`. For a finished run that is None, and the trackers get only what they lack.
    """

    def __init__(self, run: RunDir, progress: Progress | None) -> None:
        self.config, self.out, self.progress = run.config, run.path.resolve(), progress
        self.started: list[
            tuple[subprocess.Popen[bytes], threading.Thread]
        ] = []  # each with the thread that watches it
        self.cleanup = ExitStack()

    def __enter__(self) -> None:
        for name in dict.fromkeys(self.config.log.trackers):
            if self.progress or any(TrackerFeed(name, self.out, self.config.log.project).unsent()):
                try:
                    self._start(name)
                except (UserError, OSError) as error:
                    self._warn(name, f"cannot start ({error})")

    def __exit__(self, *_: object) -> None:
        """Have them send the rest and finish. Ctrl-C cuts the wait short."""
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.cleanup.callback(signal.signal, signal.SIGINT, previous)
        with self.cleanup:
            deadline = time.monotonic() + CLOSE_SECONDS
            for process, _watcher in self.started:
                _tell(process, "finish")
            for process, watcher in self.started:
                watcher.join(deadline - time.monotonic())
                process.kill()
                watcher.join()

    def _start(self, name: str) -> None:
        mark = self.cleanup.enter_context(reaper.guard(TRACKER_MARK))
        environment = os.environ | ALONE | {TRACKER_MARK: str(mark)}
        log_file = self.out / "trackers" / f"{name}.log"
        with writing(log_file):
            log_file.parent.mkdir(exist_ok=True)
        with log_file.open("wb") as messages:
            command = [sys.executable, "-P", "-c", START_FEED, str(PACKAGE.parent)]
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stderr=messages, start_new_session=True
            )
        _tell(process, json.dumps(self.order(name), default=str))  # not as arguments, which a tracker would record

        def watch() -> None:
            if process.wait():
                cause = re.search(r"^FAILED (.{,300})", log_file.read_text(errors="replace"), re.MULTILINE)
                self._warn(name, f"has failed ({cause[1]})" if cause else "did not answer, or was killed")

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        self.started.append((process, watcher))

    def order(self, name: str) -> list[Any]:
        """The arguments of the process's `TrackerFeed`, and those of its `run`. `log.kwargs` may hold a token."""
        settings = self.config.log
        kwargs = {"name": settings.run_name or self.out.name} | settings.kwargs.get(name, {})
        shown = history.without_secrets(self.config.model_dump(mode="json", exclude={"log"}))
        return [
            [name, str(self.out), settings.project],
            [self.progress.step if self.progress else math.inf, kwargs, shown],
        ]

    def _warn(self, name: str, what: str) -> None:
        folder = self.out / "trackers"
        log(f"warning: {name} {what}. Training is not affected. The same command sends what is missing. See {folder}.")


def _tell(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # its watcher says why
        os.write(process.stdin.fileno(), line.encode() + b"\n")


class TrackerFeed:
    """Sends metrics.jsonl and evals/ to one tracker. trackers/<name>.json has its run and how far that has got."""

    def __init__(self, name: str, out: Path | str, project: str) -> None:
        self.name, self.out = name, Path(out)
        self.path = self.out / "trackers" / f"{name}.json"
        self.sent: dict[str, Any] = {"id": uuid.uuid4().hex, "project": project, "steps": 0, "evals": {}}
        with suppress(FileNotFoundError, ValueError):
            stored = json.loads(self.path.read_text())
            if stored["project"] == project:  # in another project it is a new tracked run
                self.sent = stored
        self.bytes_read = 0  # of metrics.jsonl
        self.evals_read: set[Path] = set()

    def unsent(self) -> Iterator[tuple[int, dict[str, float]]]:
        """The step and the values of each record that the tracker lacks. Each then counts as sent."""
        with suppress(OSError), open(self.out / "metrics.jsonl", "rb") as file:  # after an error, next time
            file.seek(self.bytes_read)
            while (line := file.readline()).endswith(b"\n"):
                self.bytes_read, record = file.tell(), json.loads(line)
                if record["step"] >= self.sent["steps"]:
                    self.sent["steps"] = record["step"] + 1
                    yield record["step"], _numbers(record)
        for path in sorted(set(self.out.glob("evals/step_*.json")) - self.evals_read):
            with suppress(OSError):
                content = path.read_bytes()
                self.evals_read.add(path)
                digest = hashlib.sha256(content).hexdigest()[:16]
                if self.sent["evals"].get(path.name) != digest:  # a resume may evaluate a step again
                    self.sent["evals"][path.name], result = digest, json.loads(content)
                    yield result["step"], _eval_numbers(result)

    def run(self, first_step: float, kwargs: dict[str, Any], settings: dict[str, Any]) -> None:
        """Send until there is more on standard input. It takes over this process's standard streams."""
        self.sent["steps"] = min(self.sent["steps"], first_step)  # the steps after the checkpoint come again
        write_json(self.path, self.sent)
        orders, terminal = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # what the tracker prints goes to its log
        faulthandler.dump_traceback_later(CALL_SECONDS, exit=True)
        tracker = self._connect(kwargs, settings)
        if self.name == "wandb" and tracker.run.url:
            with suppress(OSError):
                os.write(terminal, f"wandb: {tracker.run.url}\n".encode())
        is_last = False
        while not is_last:
            is_last = bool(select.select([orders], [], [], 1)[0])
            faulthandler.dump_traceback_later(CALL_SECONDS, exit=True)
            records = list(self.unsent())
            for step, values in records:
                if self.name == "wandb":
                    tracker.log(values | {"step": step})
                else:
                    tracker.log(values, step=step)
            if records:
                write_json(self.path, self.sent)
        tracker.finish()

    def _connect(self, kwargs: dict[str, Any], settings: dict[str, Any]) -> Any:
        """One of accelerate's trackers."""
        from accelerate import PartialState, tracking

        PartialState(cpu=True)  # its trackers' logging needs one
        project, run_id = self.sent["project"], self.sent["id"]
        if self.name == "wandb":
            os.environ.setdefault("WANDB_DIR", str(self.path.parent))
            tracker = tracking.WandBTracker(project, **{"id": run_id, "resume": "allow"} | kwargs)
            tracker.start()
            # wandb drops what is logged below its own step: a late evaluation, and the steps that a resume makes again.
            tracker.run.define_metric("*", step_metric="step")
            tracker.store_init_configuration(settings)
        else:
            tracker = tracking.TrackioTracker(project, **kwargs)
            tracker.start()
            tracker.run.id = run_id  # its `resume` goes by the name, which a run in another folder may have too
            tracker.store_init_configuration(settings)
            tracker.run.config.pop("allow_val_change", None)  # accelerate's argument, which trackio takes for a setting
        return tracker


def feed_tracker() -> None:
    """A tracker's process. The first line of its input is `Trackers.order`, and anything after it means "finish"."""
    try:
        with open(0, "rb", buffering=0, closefd=False) as orders:  # without a buffer, the rest stays unread
            feed_arguments, run_arguments = json.loads(orders.readline())
        TrackerFeed(*feed_arguments).run(*run_arguments)
    except BaseException as error:
        traceback.print_exc()
        print(f"\nFAILED {type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        os._exit(1)  # a tracker's handlers at exit may hang
    os._exit(0)
