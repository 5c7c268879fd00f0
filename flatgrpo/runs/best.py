"""Keep the weights with the best held-out result, for `eval.keep_best`.

The best is worked out anew each time, from the results in evals/ that can be compared with the latest. Its weights get
a folder in best_steps/, and best/ is a link, which one rename moves. An earlier best stays while a resume could go
back to it. Only the trainer's rank 0 writes here, and every change can be cut short and made again.
"""

import math
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from pathlib import Path

from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, discard, link_or_copy, numbered, read_json, remove, step_name, write_json, writing
from flatgrpo.runs import history, migrate
from flatgrpo.runs.evaluation import Result
from flatgrpo.runs.run_dir import RunDir, Version

BEST_FILE = "best.json"
MERGED = "-merged"  # ends the name of a folder whose adapters are merged into their base


@dataclass
class Candidate:
    step: int
    eval_hash: str | None  # results with equal hashes can be compared
    result: Result
    has_weights: bool = True
    folder: Path | None = None  # in best_steps/

    @staticmethod
    def read(folder: Path) -> "Candidate":
        stored = read_json(folder / BEST_FILE, f"Move {folder} away.")
        return Candidate(stored["step"], stored["measure"], stored["result"], folder=folder)


def unmerged_folders(out: Path) -> list[Path]:
    return [folder for folder in sorted(out.glob("best_steps/step_*")) if not folder.name.endswith(MERGED)]


def beats(result: Result, other: Result) -> bool:
    """By accuracy if both have one, and else by reward. Means that differ only by their rounding are a tie."""
    key = "reward" if None in (result["accuracy"], other["accuracy"]) else "accuracy"
    new, old = result[key], other[key]
    return new is not None and (old is None or (new > old and not math.isclose(new, old, rel_tol=1e-12)))


def argmax(candidates: list[Candidate]) -> Candidate:
    """A tie keeps the earlier."""
    return reduce(lambda best, other: other if beats(other.result, best.result) else best, candidates)


class BestWeights:
    def __init__(self, run: RunDir) -> None:
        self.run, self.link, self.store = run, run.path / "best", run.path / "best_steps"

    def update(self, version: Version, new: Result | None = None) -> None:
        """Make best/ the best of the weights that led to `version`.

        A `new` result is judged before it is in evals/, so that no kill leaves a recorded best without its weights.
        """
        self._restore_link()
        kept, abandoned = [], []
        for folder in unmerged_folders(self.run.path):
            old = Candidate.read(folder)
            if version.descends_from(old.result["weights_id"]):
                kept.append(old)
            else:
                abandoned.append(folder)
        candidates = self._candidates(kept, version, new)

        target, needed = None, set()
        if with_weights := [x for x in candidates if x.has_weights]:
            latest = with_weights[-1]
            comparable = [x for x in candidates if x.eval_hash == latest.eval_hash]
            best = argmax(comparable)
            if not best.has_weights:
                if new in (None, best.result):  # say it at the start, and not at every later evaluation
                    log(f"trainer: step {best.step} had the best held-out result, but its weights are gone.")
                best = argmax([x for x in comparable if x.has_weights])
            if kept and not any(x.folder for x in comparable) and new:
                log("The held-out prompts or their scoring have changed, so best/ starts anew. The old one stays.")
            target = best.folder = best.folder or self._keep(best)
            if self.run.config.lora.merge and (new["step"] if new else version.number) >= self.run.config.steps:
                target = self._merged(best.folder)
            needed = {target, *self._may_return(candidates, latest.step)}

        self._point(target)  # only then may its old folder go
        self.run.set_aside(abandoned)
        discard([*self.store.glob(".*"), *(folder for folder in self.store.glob("step_*") if folder not in needed)])

    def _candidates(self, kept: list[Candidate], version: Version, new: Result | None) -> list[Candidate]:
        """The results that have a score, in order.

        A resume with other rewards evaluates the checkpoint's step again. If that step was the best so far, its old
        result then lives on only in best_steps/. So the results there count too, until a comparable one replaces them.
        """
        run = self.run
        recorded = [read_json(path, "Move it away.") for path in numbered(run.path / "evals").values()]
        results = [x for x in [*recorded, new] if x and version.descends_from(x["weights_id"])]
        candidates = [old for old in kept if old.result not in results]
        for result in results:
            step = result["step"]
            fresh = Candidate(step, result.get("eval_hash"), result, step == 0 or run.weights(step).exists())
            candidates.append(next((old for old in kept if old.result == result), fresh))
        candidates.sort(key=lambda x: x.step)

        changed_at = {note["step"] for note in history.notes(run.path) if history.may_change_evaluation(note)}
        migrate.guess_eval_hashes(candidates, changed_at)
        # Before the first step even the model may change, so only one result of step 0 stands.
        standing = {(x.step, x.eval_hash if x.step else None): x for x in candidates}
        return [x for x in standing.values() if x.result["accuracy"] is not None or x.result["reward"] is not None]

    def _may_return(self, candidates: list[Candidate], step: int) -> Iterator[Path | None]:
        """The folders that could be the best again, after a resume or under their own eval_hash.

        A resume goes back to a checkpoint, which `step` may still get, and may evaluate it again with a lower result.
        """
        for checkpoint in [*(numbered(self.run.path / "checkpoints") or [0]), step]:
            for end, eval_hash in product((checkpoint, checkpoint + 1), {x.eval_hash for x in candidates}):
                earlier = [x for x in candidates if x.folder and x.eval_hash == eval_hash and x.step < end]
                if earlier:
                    yield earlier[-1].folder  # only a new best gets a folder, so the last is the best

    def _new_folder(self, step: int) -> Path:
        """Never one that is there, since best/ may lead to that."""
        return self.store / f"{step_name(step)}-{uuid.uuid4().hex[:6]}"

    def _keep(self, candidate: Candidate) -> Path:
        from flatgrpo.runs import weights

        step, result, folder = candidate.step, candidate.result, self._new_folder(candidate.step)
        with atomic(folder) as temporary:
            if step:
                shutil.copytree(self.run.weights(step), temporary, copy_function=link_or_copy)
            else:
                weights.copy_start(self.run.config, temporary)
            write_json(temporary / BEST_FILE, {"step": step, "measure": result.get("eval_hash"), "result": result})
        return folder

    def _merged(self, folder: Path) -> Path:
        """The folder as a whole model in float32, like final/."""
        from flatgrpo.model import export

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
            folder = self._new_folder(Candidate.read(self.link).step)
            with writing(folder):
                self.store.mkdir(exist_ok=True)
                self.link.rename(folder)

    def _point(self, folder: Path | None) -> None:
        if folder is None:
            remove(self.link)
        elif os.path.realpath(self.link) != os.path.realpath(folder):
            with atomic(self.link) as temporary:
                temporary.symlink_to(folder.relative_to(self.run.path), target_is_directory=True)
            how = ", merged" if folder.name.endswith(MERGED) else ""
            log(f"{self.link} holds the weights after {Candidate.read(folder).step} steps{how}")
