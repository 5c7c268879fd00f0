"""The run folder, which is all that the samplers and the trainer share. docs/formats.md lists what it holds.

A sampler writes only its own parts, in rollouts/step_N/ and eval_parts/step_N/. The trainer writes weights/,
checkpoints/ and final/, and its rank 0 writes metrics.jsonl, evals/, evaluated/ and best/, and deletes what is old.
So none of these needs a lock. The locks say who is the trainer and who is sampler I. One more, `history.LOCK`, lets
one process at a time start up, and only its holder writes sampler.json, changes.jsonl, code/ and a resume's changes.
"""

import json
import math
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import (
    REFRESH_SECONDS,
    atomic,
    numbered,
    read_json,
    refresh,
    remove,
    retried,
    step_name,
    wait_for,
    write_json,
    writing,
)
from flatgrpo.runs import history
from flatgrpo.runs.retention import check_is_ours, discard, prune

VERSION_FILE = "version.json"
PROGRESS_FILE = "progress.json"
CHECKPOINT_FORMAT = 1
ATTEMPT = uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Version:
    """Which weights these are.

    A resume goes back to a checkpoint, so the numbers come round again. The id is therefore the number together with
    the attempt that made it. One attempt is one start of the trainer.
    """

    number: int = 0  # steps so far; 0 is the base model
    id: str = "base"
    history: dict[str, int] = field(default_factory=dict)  # each attempt that led here, and its last number that did

    @staticmethod
    @retried
    def read(folder: Path) -> "Version | None":
        """The version of a weights folder, or None if it is not there."""
        try:
            return Version(**json.loads((folder / VERSION_FILE).read_text()))
        except FileNotFoundError:
            return None

    def next(self) -> "Version":
        number = self.number + 1
        return Version(number, f"{ATTEMPT}-{number}", self.history | {ATTEMPT: number})

    def descends_from(self, weights_id: object) -> bool:
        """Whether that is this version or an ancestor. None, from a writer that names no id, passes too."""
        attempt, _, number = str(weights_id).rpartition("-")
        return weights_id in (None, "base") or (number.isdecimal() and int(number) <= self.history.get(attempt, -1))


@dataclass
class Progress:
    """All that a checkpoint holds beside tensors. Prompts, seeds and the learning rate follow from the step."""

    version: Version
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = 2.0**14  # only float16 uses it

    @property
    def step(self) -> int:
        return self.version.number

    @staticmethod
    def read(checkpoint: Path) -> "Progress":
        path = checkpoint / PROGRESS_FILE
        stored = read_json(path, "Move that checkpoint away to use the one before.")
        found = stored.pop("format_version", None)
        if found != CHECKPOINT_FORMAT:
            raise UserError(f"{path} is in format {found}, and this flatgrpo reads {CHECKPOINT_FORMAT}. Upgrade it.")
        return Progress(Version(**stored.pop("version")), **stored)

    def write(self, checkpoint: Path) -> None:
        write_json(checkpoint / PROGRESS_FILE, {"format_version": CHECKPOINT_FORMAT} | asdict(self))


@dataclass(frozen=True)
class Job:
    """A sampler's next piece of work: its part of a step's rollouts, or of an evaluation."""

    version: Version  # the weights to sample with
    step: int
    worker: int
    path: Path  # of the part
    is_eval: bool = False


class RunDir:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.path = config.output_dir
        self._first_differences: history.Changes | None = None  # see `_check_settings`
        self._refreshed_at = -math.inf

    # Paths

    def weights(self, number: int) -> Path:
        return self.path / "weights" / step_name(number)

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / step_name(step)

    def eval_parts(self, step: int) -> Path:
        return self.path / "eval_parts" / step_name(step)

    def eval_result(self, step: int) -> Path:
        return self.path / "evals" / f"{step_name(step)}.json"

    def refusal(self) -> Path:
        """It exists if the trainer last stopped at rollouts that it could not use."""
        return self.path / "stuck" / "trainer.txt"

    def stuck_notes(self, worker: int) -> Path:
        """Where a sampler counts the reward calls of its current job that hung and got it killed."""
        return self.path / "stuck" / f"sampler-{worker}"

    def refresh(self) -> None:
        """From here on, see what other machines have put into the run folder and into the folders in it."""
        refresh(self.path)
        refresh(*self.path.glob("*/"))

    def set_aside(self, paths: list[Path]) -> None:
        """Move what a resume gives up to abandoned/, where it stays until the next checkpoint is whole."""
        for path in paths:
            target = self.path / "abandoned" / path.relative_to(self.path)
            with writing(target):
                discard([target] if target.exists() else [], self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)

    # Locks. Each is held until its `with` block ends, or the process in whatever way.

    @retried
    def _try_lock(self, role: str) -> AcquireReturnProxy | None:
        path = self.path / "locks" / role
        if not path.parent.exists():  # nothing is written to a run folder before some lock is held
            history.read_record(self.path)
            check_is_ours(self.path)
        with writing(path), suppress(Timeout):
            return FileLock(path, fallback_to_soft=False).acquire(timeout=0)  # a soft lock would outlive `kill -9`
        return None

    def claim(self, role: str) -> AcquireReturnProxy:
        """Become the run's only `role`, or fail."""
        if lock := self._try_lock(role):
            return lock
        raise UserError(f"Another {role} is running in {self.path}. Stop it first, or set another output_dir.")

    def lock(self, role: str, message: str, quiet_seconds: float = 60) -> AcquireReturnProxy:
        """Become the run's only `role`, however long that takes."""
        lock = wait_for(lambda: self._try_lock(role), message, quiet_seconds)
        self.refresh()  # the last to hold it may have been on another machine
        return lock

    def sampler_lock(self, worker: int) -> AcquireReturnProxy:
        message = f"sampler: another sampler {worker} is running in {self.path}; this one takes over when it ends"
        return self.lock(f"sampler-{worker}", message, 0.5)  # `has_sampler` holds it too, for a moment

    def has_sampler(self) -> bool:
        for worker in range(self.config.infer.workers):
            lock = self._try_lock(f"sampler-{worker}")
            if not lock:
                return True
            lock.lock.release()
        return False

    # Weights, checkpoints and results

    @retried
    def latest(self) -> Version | None:
        """None while weights/latest leads nowhere, as it does from a resume until the trainer has published again."""
        link = self.path / "weights" / "latest"
        try:
            link.lstat()  # `is_symlink` would hide ESTALE in some versions of Python
        except (FileNotFoundError, NotADirectoryError):
            return Version()
        return Version.read(link)

    def point_latest(self, number: int) -> None:
        link = self.path / "weights" / "latest"
        if number == 0 or not link.is_symlink():  # `cp -L` and many other ways to copy a run make it a folder
            with writing(link):
                remove(link)
        if number:
            with atomic(link, durable=False) as temporary:
                temporary.symlink_to(step_name(number))

    def announce(self, number: int) -> None:
        """Point weights/latest at a version that has been written, and delete old ones."""
        self.point_latest(number)
        settings, evaluating = self.config.weights, self.path / "eval_parts"
        refresh(self.path, evaluating)
        spare = numbered(evaluating) if self.config.eval.keep_best else {}  # these may yet prove the best
        prune(self.path / "weights", number - settings.keep_last + 1, settings.keep_every, spare)

    def checkpointed_step(self) -> int:
        return max(numbered(self.path / "checkpoints"), default=0)

    def prune_checkpoints(self) -> None:
        """Call it once a new checkpoint is whole."""
        root, settings = self.path / "checkpoints", self.config.checkpoint
        prune(root, list(numbered(root))[-settings.keep_last :][0], settings.keep_every)
        discard([*self.path.glob(".abandoned.old"), *self.path.glob("abandoned")], self.path)

    @retried
    def result(self, version: Version) -> dict[str, Any]:
        """The held-out result of exactly these weights, or {}. After a resume, others may have had their number."""
        try:
            result = json.loads(self.eval_result(version.number).read_text())
        except FileNotFoundError:
            return {}
        return result if result["weights_id"] == version.id else {}

    def ready_parts(self, folder: Path, version: Version) -> list[Path] | None:
        """The parts in `folder`, once all are there and none is from weights that a resume has abandoned.

        A sampler that outlived an earlier trainer may have added such a part. It replaces that file itself.
        """
        parts = rollouts.complete_parts(folder)
        return parts if parts and all(_is_live(part, version) for part in parts) else None

    def ready_rollouts(self, version: Version) -> list[Path] | None:
        return self.ready_parts(self.rollouts(version.number), version)

    # The sampler's side

    def sampler_jobs(self, worker: int, eval_hash: str = "") -> Iterator[Job]:
        """Wait for each job of this sampler, until the run has no more.

        Every job is worked out anew from what the folder holds. So one that was left undone comes again, and a sampler
        follows a trainer that goes back to a checkpoint. `eval_hash` is that of the sampler's `Evaluator`.
        """
        self._check_settings()
        while True:
            self._refreshed_at = -math.inf
            job = wait_for(lambda: self.next_job(worker, eval_hash), "sampler: waiting for new weights", 60)
            if not isinstance(job, Job):
                return
            self._check_settings()
            if job.is_eval:
                with writing(job.path):  # `announce` spares the weights that have this folder
                    job.path.parent.mkdir(parents=True, exist_ok=True)
            yield job
            remove(self.stuck_notes(worker))

    def write_rollouts(self, job: Job, samples: list[Any], metadata: dict[str, Any]) -> None:
        self._check_settings()
        rollouts.write(job.path, samples, {"weights_id": job.version.id} | metadata)

    @retried
    def next_job(self, worker: int, eval_hash: str = "", under_way: Container[int] = ()) -> Job | str | None:
        """A job, or "exit", or None if we must wait for the trainer. It passes over the steps `under_way`."""
        if time.monotonic() > self._refreshed_at + REFRESH_SECONDS:  # the trainer may be on another machine
            refresh(self.path, self.path / "weights", self.path / "checkpoints", self.path / "evals")
            self._refreshed_at = time.monotonic()
        config, version = self.config, self.latest()
        if version is None:
            return None
        name, step = f"part-{worker:03d}-of-{config.infer.workers:03d}.parquet", version.number
        # Look at the part before the result, since the trainer deletes the part after it has written the result.
        part = self.eval_parts(step) / name
        if self._is_eval_step(step) and not _is_live(part, version, eval_hash) and not self.result(version):
            return Job(version, step, worker, part, is_eval=True)

        while step < config.steps and (step in under_way or _is_live(self.rollouts(step) / name, version)):
            step += 1
        # Poll again if the trainer has moved on, since it may have pruned what we looked for. Do so too if a checkpoint
        # is ahead of weights/latest, which means that our NFS view is stale.
        checkpointed = self.checkpointed_step()
        if self.latest() != version or step < checkpointed:
            return None
        if step >= config.steps:
            # Stay while a resume could still ask for some steps again, and for the last evaluation.
            will_be_asked = config.eval.on or history.task_changed_since(self.path, version.number)
            is_over = checkpointed >= version.number and (version.number >= config.steps or not will_be_asked)
            return "exit" if is_over else None
        # An evaluation is of exactly its step's weights. The trainer cannot pass them before it has our rollouts.
        # And vLLM's first reload is checked on rollouts without lag.
        is_on_policy = self._is_eval_step(step) or (config.infer.engine == "vllm" and step == 1)
        max_lag = 0 if is_on_policy else config.infer.max_staleness
        return Job(version, step, worker, self.rollouts(step) / name) if step <= version.number + max_lag else None

    def _is_eval_step(self, step: int) -> bool:
        config = self.config
        return config.eval.on and (step == config.steps or step % (config.eval.every or config.steps) == 0)

    def _check_settings(self) -> None:
        """Stop a sampler that has outlived its trainer, if the run has been resumed with other sampling settings.

        A sampler that is started by hand may differ from the trainer all along, so only new differences count.
        """
        refresh(self.path)
        record = history.read_record(self.path)
        if record is None:
            return
        differences = record.changes(self.config, history.SAMPLING)
        if self._first_differences is None:
            self._first_differences = differences
        for key, values in differences.items():
            if self._first_differences.get(key) != values:
                raise UserError(f"The run was resumed with {key} = {values[0]}. Start this sampler again with it.")


def read_metrics(folder: Path) -> tuple[dict[int, dict[str, Any]], list[int]]:
    """The records of metrics.jsonl by step, and the numbers of the lines that are none. The run may be live."""
    path, records, broken = folder / "metrics.jsonl", {}, []
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        record = _json_object(line)
        if isinstance(record.get("step"), int):
            records[record["step"]] = record
        elif line.strip() and line.endswith(b"\n"):  # without its newline, the trainer is still writing it
            broken.append(number)
    return records, broken


def read_results(folder: Path) -> dict[int, dict[str, Any]]:
    """Those in evals/, by step. A file that holds no result gives an empty one."""
    results = {}
    for step, path in numbered(folder / "evals").items():
        with suppress(FileNotFoundError, IsADirectoryError):  # a resume has just moved it, or it is the user's
            results[step] = _json_object(path.with_suffix(".json").read_bytes())
    return results


def _json_object(raw: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(raw), dict):
            return value
    return {}


def _is_live(part: Path, version: Version, eval_hash: str = "") -> bool:
    """Whether the part is there, is from `version` or one of its ancestors, and has the `eval_hash` if one is given."""
    try:
        if eval_hash and rollouts.metadata(part, "eval_hash") != eval_hash:
            return False
        return version.descends_from(rollouts.metadata(part, "weights_id"))
    except UserError as error:
        if isinstance(error.__context__, FileNotFoundError):
            return False
        raise
