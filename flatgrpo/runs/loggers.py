"""What the trainer's rank 0 records: each step's metrics and findings, held-out results, and the best weights.

It is the only writer of metrics.jsonl, tensorboard/, evals/, evaluated/, best/ and best_steps/.
"""

import json
import math
import shutil
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from flatgrpo import files, rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log, printable
from flatgrpo.files import Metrics, atomic, numbered, read_json, write_json, writing
from flatgrpo.model import export
from flatgrpo.prompts.curriculum import keep_outcomes
from flatgrpo.runs import evaluation, migrate, weights
from flatgrpo.runs.diagnosis import Diagnosis, Finding
from flatgrpo.runs.evaluation import Result, headline, numbers
from flatgrpo.runs.history import last_evaluation_change
from flatgrpo.runs.retention import discard, prune
from flatgrpo.runs.run_dir import RunDir, Version, read_metrics, read_results
from flatgrpo.runs.sharing import write_cards

SAMPLES_EVERY = 10  # steps between completions in TensorBoard
SAMPLER_GRACE_SECONDS = 60  # for a sampler to start, or be started again, when only the last evaluation is missing
BEST_FILE = "best.json"
MERGED = "-merged"  # ends the name of a folder in best_steps/ whose adapters are merged into their base


class Logger:
    """Make it once the weights of `version`, where the run goes on, have been published."""

    def __init__(self, config: Config, dtype: object, version: Version, step_line: Callable[[Metrics], str]) -> None:
        self.config, self.run, self.step_line = config, RunDir(config), step_line
        self.first_step = version.number
        self.durations: deque[float] = deque(maxlen=50)
        self.graded: set[str] = set()  # the rewards that have given more than 0 and 1 in training, and so no accuracy
        self.board_folder = self.run.path / "tensorboard"
        with writing(self.board_folder):  # `purge_step` hides what earlier attempts wrote from that step on
            self.board = SummaryWriter(self.board_folder, purge_step=version.number)
        BestWeights(self.run).update(version)
        self.diagnosis = Diagnosis(config, dtype)
        if version.number:  # what it finds in the steps so far has been printed before
            self.diagnosis.replay(read_metrics(self.run.path)[0], read_results(self.run.path))

    def log(self, version: Version, metrics: Metrics, rollout_files: list[Path]) -> None:
        """Record the step that made `version`."""
        config, path, step = self.config, self.run.path / "metrics.jsonl", version.number - 1
        metrics = {name: x if x is not None and math.isfinite(x) else None for name, x in metrics.items()}  # for JSON
        with writing(path), open(path, "a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        with writing(self.board_folder):
            if step % SAMPLES_EVERY == 0 and (samples := _samples_as_markdown(rollout_files[0])):
                self.board.add_text("samples", samples, step)
            for name, value in numbers(metrics).items():
                self.board.add_scalar(name, value, step)
            self.board.flush()
        unknown = [name for name in metrics if name.startswith("reward_") and name not in self.graded]
        if config.eval.on and unknown:
            for row in evaluation.read_records(rollout_files[0], unknown):
                self.graded |= {name for name, score in row.items() if score not in (0, 1, None)}
        findings = self.diagnosis.add_step({"step": step} | metrics)
        # Every sampler wrote its part of this step's evaluation before its rollouts. So the evaluation is joined
        # before any later checkpoint, from which a resume would not come back to it.
        self._join_evaluations(version)

        if step == self.first_step + 1:
            self.durations.clear()  # the first step includes the sampler's start
        self.durations.append(metrics["time_step"] or 0)
        left = timedelta(seconds=round(sum(self.durations) / len(self.durations) * (config.steps - version.number)))
        log(f"step {version.number:>{len(str(config.steps))}}/{config.steps}  {self.step_line(metrics)}  {left} left")
        _announce(findings)
        if config.rollouts.keep_last:
            self._prune_rollouts(version.number - config.rollouts.keep_last)

    def finish(self, version: Version, stop: Callable[[], bool]) -> bool:
        """After final/: write the model card, and wait for the last result. False if `stop` cut the wait short.

        The wait lasts only while a sampler lives. A run that another program feeds has none, and does not wait.
        """
        run, last_seen = self.run, time.monotonic()
        write_cards(run)
        if not self.config.eval.on or self.config.data.fake or not (run.path / "sampler.json").exists():
            return True
        log("trainer: waiting for the last held-out result")
        while not run.result(version):
            if stop():
                return False
            if run.has_sampler():
                last_seen = time.monotonic()
            elif time.monotonic() > last_seen + SAMPLER_GRACE_SECONDS:
                log(
                    "warning: the final weights have no held-out result, since no sampler is running that would give "
                    "it. To get it, run the same command again, with samplers that all have these settings."
                )
                break
            time.sleep(0.1)
            self._join_evaluations(version)
        write_cards(run)
        return True

    @files.retried
    def _join_evaluations(self, version: Version) -> None:
        """Record each evaluation whose parts are all there. To do so twice, as after a kill, does no harm."""
        run, root = self.run, self.run.path / "eval_parts"
        files.refresh(run.path, root)
        for step, folder in numbered(root).items():
            files.refresh(folder)
            parts = run.ready_parts(folder, version)
            # Parts of different hashes are from before and after a resume. The sampler of the old one replaces it.
            if not parts or len({rollouts.metadata(part, "eval_hash") for part in parts}) > 1:
                continue
            result = evaluation.result_of(parts, self.graded)
            BestWeights(run).update(version, result)
            evaluation.join_parts(parts, evaluation.records_path(run.path, step), result)
            write_json(run.eval_result(step), result)  # last, since it says that all the rest is there
            prune(root, step + 1)  # also the parts of earlier steps that a resume left incomplete

            with writing(self.board_folder), SummaryWriter(self.board_folder / "eval", purge_step=step) as board:
                for name, value in numbers(result, "eval/").items():
                    board.add_scalar(name, value, step)
            key, kind = headline([result]), "on training prompts" if result.get("on_training_prompts") else "held-out"
            sets = "".join(f"  |  {name}: {_result_line(own, key)}" for name, own in result.get("sets", {}).items())
            log(f"{kind} after {step} steps: {_result_line(result, key)}{sets}")
            _announce(self.diagnosis.add_result(result))

    def _prune_rollouts(self, before: int) -> None:
        """Those since the newest checkpoint stay: a resume needs them again, if another program wrote them."""
        run, every = self.run, self.config.rollouts.keep_every
        before = min(before, run.checkpointed_step())
        for step in numbered(run.path / "rollouts"):
            if step < before and (not every or step % every):
                keep_outcomes(run, step)
        for name in ("rollouts", "trained", "tokens"):
            prune(run.path / name, before, every)


def _announce(findings: list[Finding]) -> None:
    for finding in findings:
        log(f"finding: {finding}")


def _result_line(result: Result, key: str) -> str:
    mean = "none" if result[key] is None else f"{result[key]:.3f}"
    return f"{key} {mean}  ({result['scored']} of {result['prompts']} prompts scored)"


def _samples_as_markdown(rollout_file: Path) -> str:
    """The file's first rows. Every line is indented, which makes it a code block and keeps it text."""
    lines = []
    for row in islice(evaluation.read_records(rollout_file, ["reward", "completion"]), 4):
        if isinstance(row.get("completion"), str):
            lines += [f"reward {row.get('reward')}", *printable(row["completion"][-2000:]).splitlines(), ""]
    return "".join(f"    {line}\n" for line in lines)


@dataclass
class Candidate:
    """A held-out result, as in best.json."""

    step: int
    measure: str | None  # its eval_hash. Results with equal hashes can be compared.
    result: Result
    folder: Path | None = None  # in best_steps/

    @staticmethod
    def read(folder: Path) -> "Candidate":
        return Candidate(**read_json(folder / BEST_FILE, f"Move {folder} away."), folder=folder)


def best_of(candidates: list[Candidate]) -> Candidate:
    """By the run's headline figure. A tie, also up to rounding, keeps the earlier."""
    best, key = candidates[0], headline([candidate.result for candidate in candidates])
    for other in candidates:
        new, old = other.result.get(key), best.result.get(key)
        if new is not None and (old is None or (new > old and not math.isclose(new, old, rel_tol=1e-12))):
            best = other
    return best


class BestWeights:
    """best/, for `eval.keep_best`.

    The best is worked out anew each time, from the results in evals/ that can be compared with the latest. Its weights
    get a folder in best_steps/, and best/ is a link, which one rename moves. An earlier best stays while a resume could
    go back to it. Every change can be cut short and made again.
    """

    def __init__(self, run: RunDir) -> None:
        self.run, self.link, self.store = run, run.path / "best", run.path / "best_steps"

    @files.retried
    def update(self, version: Version, new: Result | None = None) -> None:
        """Make best/ the best of the weights that led to `version`.

        A `new` result is judged before it is in evals/, so that no kill leaves a recorded best without its weights.
        """
        run = self.run
        if not run.config.eval.keep_best:
            return
        self._restore_link()
        stored = [Candidate.read(x) for x in sorted(self.store.glob("step_*")) if not x.name.endswith(MERGED)]
        candidates = self._candidates(stored, version, new)
        with_weights = [x for x in candidates if x.folder or x.step == 0 or run.weights(x.step).exists()]
        needed = set()
        if with_weights:
            latest = with_weights[-1]
            best = best_of([x for x in with_weights if x.measure == latest.measure])
            lost = best_of([x for x in candidates if x.measure == latest.measure])
            if lost != best and new in (None, lost.result):  # say it at the start, not at every later evaluation
                log(f"trainer: step {lost.step} had the best held-out result, but its weights are gone.")
            if new and stored and all(x.measure != latest.measure for x in stored):
                log("The held-out prompts or their scoring have changed, so best/ starts anew. The old one stays.")
            target = best.folder = best.folder or self._keep(best)
            if run.config.lora.merge and (new["step"] if new else version.number) >= run.config.steps:
                target = self._merged(target)
            self._point(target)  # only then may its old folder go
            needed = {target, *self._may_return(candidates, latest.step)}
        else:
            files.remove(self.link)
        run.set_aside([x.folder for x in stored if x.folder and not version.descends_from(x.result["weights_id"])])
        discard([path for path in self.store.glob("*") if path not in needed], run.path)

    def _candidates(self, stored: list[Candidate], version: Version, new: Result | None) -> list[Candidate]:
        """The results that have a score and led to `version`, in order.

        A resume with other rewards evaluates the checkpoint's step again. If that step was the best so far, its old
        result then lives on only in best_steps/. So the results there count too, until a comparable one replaces them.
        """
        found = list(stored)
        for result in [*map(read_json, numbered(self.run.path / "evals").values()), new]:
            if result and result not in [x.result for x in stored]:
                found.append(Candidate(result["step"], result.get("eval_hash"), result))
        found = sorted((x for x in found if version.descends_from(x.result["weights_id"])), key=lambda x: x.step)
        migrate.guess_eval_hashes(found, last_evaluation_change(self.run.path))
        # Before the first step even the model may change, so only one result of step 0 stands.
        standing = {(x.step, x.step and x.measure): x for x in found}
        return [x for x in standing.values() if x.result[headline([x.result])] is not None]

    def _may_return(self, candidates: list[Candidate], step: int) -> list[Path]:
        """The folders that could be the best again, after a resume or under their own eval_hash.

        A resume goes back to a checkpoint, which `step` may still get, and may evaluate it again with a lower result.
        """
        checkpoints = [*(numbered(self.run.path / "checkpoints") or [0]), step]
        folders = []
        beaten_at: dict[str | None, int] = {}  # only a new best gets a folder, so each was beaten by the next
        for x in reversed(candidates):
            if x.folder:
                if x.measure not in beaten_at or any(x.step <= n <= beaten_at[x.measure] for n in checkpoints):
                    folders.append(x.folder)
                beaten_at[x.measure] = x.step
        return folders

    def _new_folder(self, step: int) -> Path:
        """Never one that is there, since best/ may lead to that."""
        return self.store / f"{files.step_name(step)}-{uuid.uuid4().hex[:6]}"

    def _keep(self, best: Candidate) -> Path:
        folder = self._new_folder(best.step)
        with atomic(folder) as temporary:
            if best.step:
                shutil.copytree(self.run.weights(best.step), temporary, copy_function=files.link_or_copy)
            else:
                weights.copy_start(self.run.config, temporary)
            stored = {"step": best.step, "measure": best.result.get("eval_hash"), "result": best.result}
            write_json(temporary / BEST_FILE, stored)
        return folder

    def _merged(self, folder: Path) -> Path:
        """The folder as a whole model in float32, like final/."""
        if not (folder / "adapter_config.json").exists():
            return folder
        merged = folder.with_name(folder.name + MERGED)
        if not merged.exists():
            self._point(folder)  # the merge takes long
            with atomic(merged) as temporary:
                export.merge_adapters(shutil.copytree(folder, temporary))
                shutil.copy(folder / BEST_FILE, temporary)
        return merged

    def _restore_link(self) -> None:
        """`cp -L`, and many other ways to copy a run, make best/ a folder."""
        if self.link.exists() and not self.link.is_symlink():
            if not (self.link / BEST_FILE).exists():
                raise UserError(f"{self.link} was not written by eval.keep_best. Move it away.")
            with writing(self.store):
                self.store.mkdir(exist_ok=True)
                self.link.rename(self._new_folder(Candidate.read(self.link).step))

    def _point(self, folder: Path) -> None:
        if self.link.resolve() != folder.resolve():
            with atomic(self.link) as temporary:
                temporary.symlink_to(folder.relative_to(self.run.path))
            log(f"{self.link} holds the weights after {Candidate.read(folder).step} steps, in {folder.name}")
