"""Keep the weights with the best held-out result, for `eval.keep_best`.

Weights that beat the best so far get a folder in best_steps/, and best/ is a link, which one rename moves. So of the
folders with one *measure*, a digest of how the result was come by, the last is the best. An earlier one stays while a
resume could go back to it. Every change here is made under `lock`, and can be cut short and made again.
"""

import hashlib
import json
import math
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatgrpo import nfs
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, remove, step_name, wait_for, write_json, writing
from flatgrpo.model import lineage
from flatgrpo.runs import history, resume, storage, versions, weights
from flatgrpo.runs.versions import Version

FILE, STORE, MERGED = "best.json", "best_steps", "-merged"
# Results cannot be compared across a change of these. Those that a resume refuses to change need no mention.
MEASURING = (
    *("rewards", "chat.", "environment.", "compaction.", "eval.temperature", "eval.top_", "eval.samples"),
    *("infer.max_new_tokens", "infer.stop", "infer.on_reward_error", "data.tools_column", "data.bad_prompts"),
)
ASKING = ("eval.path", "eval.subset", "eval.split", "eval.kwargs", "eval.sets", "eval.max_prompts", "data.answer_")
Result = dict[str, Any]  # as in evals/


@dataclass
class Kept:
    folder: Path
    step: int
    measure: str | None  # None: evaluated before eval.keep_best was set
    result: Result


def lock(output_dir: Path, who: str) -> AbstractContextManager[Any]:
    """Over evals/ and all that this file writes."""
    return wait_for(lambda: storage.try_lock(output_dir, "evaluation"), f"{who}: waiting for a sampler's result", 60)


def trainer_lock(config: Config, rank: int) -> AbstractContextManager[Any]:
    return lock(config.output_dir, "trainer") if config.eval.keep_best and rank == 0 else nullcontext()


def measure_of(config: Config, asked: dict[str, Any]) -> str:
    """A digest of all but the weights that a result depends on. `asked` describes the held-out prompts."""
    settings = resume.flattened(config.model_dump(mode="json", exclude_defaults=True))
    found = [asked, {key: value for key, value in settings.items() if _measures(key)}, _code(config)]
    return hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()[:16]


def _measures(key: str) -> bool:
    return key.startswith(MEASURING) and not key.endswith(".concurrency")


def scoring_files(config: Config) -> dict[str, Path]:
    """Those of the user's rewards, tools and environment, by their names in code/."""
    scoring = Config(model=config.model, rewards=config.rewards, chat=config.chat, environment=config.environment)
    return {name: path for name, path in history.code_files(scoring).items() if name.startswith("user/")}


def _code(config: Config) -> dict[str, str]:
    """Their digests, as they were when a process last read them."""
    known = history.last_digests(config.output_dir)
    return {name: known[name] for name in scoring_files(config) if name in known}


def beats(result: Result, other: Result | None) -> bool:
    """By accuracy if both have one, and else by reward. Means that differ only by their rounding are a tie."""
    key = "accuracy" if all(x["accuracy"] is not None for x in (result, other or result)) else "reward"
    new, old = result[key], other[key] if other else None
    return new is not None and (old is None or (new > old and not math.isclose(new, old, rel_tol=1e-12)))


def offer(config: Config, result: Result, measure: str, newest: Version) -> bool:
    """Judge a result before it is recorded, so that no kill leaves a recorded best without its weights.

    False if it is the best and its weights are gone.
    """
    step, kept = result["step"], _read_all(config, newest)
    for old in kept:
        if old.measure is None and old.step in _unjudged(config) and old.result["prompts"] == result["prompts"]:
            _describe(old.folder, old.result, measure)
            old.measure = measure
    # A resume may have a step evaluated again. Before the first step it may even change the model.
    kept = [old for old in kept if old.step != step or (step and old.measure != measure)]
    leader = _last(kept, measure)
    if beats(result, leader.result if leader else None):
        if not (new := _keep(config, result, measure)):
            return False
        if kept and not leader:
            log(f"The held-out prompts or their scoring have changed, so best/ starts anew. {kept[-1].folder} stays.")
        kept.append(new)
    _settle(config, kept, measure, step, finished=step >= config.steps)
    return True


@nfs.retried
def take_up(config: Config, version: Version) -> None:
    """At the trainer's start: go back with the run, and catch up on results from before `eval.keep_best` was set."""
    out, kept = config.output_dir, _read_all(config, version)
    measure = _read(out / "best").measure if (out / "best" / FILE).exists() else None
    evals, unjudged = storage.numbered(out / "evals"), _unjudged(config)
    leader = _last([old for old in kept if old.step >= unjudged.start], measure)
    top = held = leader.result if leader else None
    lost = None
    for step in (step for step in evals if step in unjudged and all(step > old.step for old in kept)):
        result = resume.read_json(evals[step], "Move it away.")
        if version.descends_from(result["weights_id"]) and beats(result, top):
            if not step or versions.folder(out, step).exists():
                top = result
            elif beats(result, lost):
                lost = result
    if lost and beats(lost, top):
        log(f"trainer: step {lost['step']} had the best held-out result, but its weights are gone. It does not count.")
    if top and top is not held and (new := _keep(config, top, None)):
        kept, measure = [*kept, new], None
    _settle(config, kept, measure, version.number, finished=max(evals, default=0) >= config.steps)


def _unjudged(config: Config) -> range:
    """The steps before `eval.keep_best` was set whose results, by changes.jsonl, compare with today's."""
    first, last, code = 0, 0, _code(config)  # the base model is always at hand
    for note in history.notes(config.output_dir):
        keys = note.get("settings", {})
        if keys.get("eval.keep_best") == [False, True]:
            last = note["step"]
        if any(_measures(key) or key.startswith(ASKING) for key in keys) or code.keys() & note.get("files", ()):
            first = max(first, note["step"] + 1)
    return range(first, last + 1)


def _last(kept: list[Kept], measure: str | None, before: float = math.inf) -> Kept | None:
    return next((old for old in reversed(kept) if old.measure == measure and old.step < before), None)


def _read(folder: Path) -> Kept:
    stored = resume.read_json(folder / FILE, f"Move {folder} away.")
    return Kept(folder, stored["step"], stored["measure"], stored["result"])


def _read_all(config: Config, newest: Version) -> list[Kept]:
    """In order. Weights that did not lead to `newest` move to abandoned/, as the rest of their steps did."""
    out, link = config.output_dir, config.output_dir / "best"
    if link.exists() and not link.is_symlink():  # `cp -L` and many other ways to copy a run make it a folder
        if not (link / FILE).exists():
            raise UserError(f"{link} was not written by eval.keep_best. Move it away.")
        with writing(place := _new_folder(out, _read(link).step)):
            place.parent.mkdir(exist_ok=True)
            link.rename(place)
        _point(out, place)
    found = [_read(folder) for folder in sorted(out.glob(f"{STORE}/step_*")) if not folder.name.endswith(MERGED)]
    found.sort(key=lambda old: old.step)
    kept = [old for old in found if newest.descends_from(old.result["weights_id"])]
    if gone := [old for old in found if old not in kept]:
        if link.exists() and not newest.descends_from((linked := _read(link)).result["weights_id"]):
            _point(out, (_last(kept, linked.measure) or kept[-1]).folder if kept else None)
        resume.set_aside(out, [old.folder for old in gone])
    return kept


def _new_folder(out: Path, step: int) -> Path:
    """Never one that is there, which best/ may lead to. Later ones sort last."""
    taken = [int(folder.name.split("-")[1]) for folder in out.glob(f"{STORE}/{step_name(step)}-*")]
    return out / STORE / f"{step_name(step)}-{max(taken, default=0) + 1:03d}"


def _describe(folder: Path, result: Result, measure: str | None) -> None:
    write_json(folder / FILE, {"step": result["step"], "measure": measure, "result": result})


def _keep(config: Config, result: Result, measure: str | None) -> Kept | None:
    """None if the weights have been pruned or abandoned."""
    step, folder = result["step"], _new_folder(config.output_dir, result["step"])
    source = versions.folder(config.output_dir, step)

    def is_there() -> bool:
        return not step or bool((version := versions.read(source)) and version.id == result["weights_id"])

    try:
        with atomic(folder) as temporary:
            if step:
                shutil.copytree(source, temporary, copy_function=storage.link_or_copy)
            else:
                weights.copy_start(config, temporary)
            if not is_there():  # a folder loses its name before it loses any file
                raise FileNotFoundError(source)
            _describe(temporary, result, measure)
    except UserError:
        if is_there():
            raise
        return None
    return Kept(folder, step, measure, result)


def _settle(config: Config, kept: list[Kept], measure: str | None, step: int, finished: bool) -> None:
    """Point best/ at the best of `kept`, and only then delete what nothing can come back to."""
    out, leader = config.output_dir, _last(kept, measure) or next(reversed(kept), None)
    target = leader.folder if leader else None
    if leader and finished and config.lora.merge and (leader.folder / lineage.CONFIG_FILE).exists():
        target = leader.folder.with_name(leader.folder.name + MERGED)
        if not target.exists():
            _point(out, leader.folder)  # the merge takes long
            with atomic(target) as temporary:
                weights.write_merged(leader.folder, temporary, config)
                _describe(temporary, leader.result, leader.measure)
    _point(out, target)

    # A resume goes back to a checkpoint, and may evaluate that step again with a lower result.
    ends = {end for n in (*(storage.numbered(out / "checkpoints") or [0]), step) for end in (n, n + 1)} | {math.inf}
    needed = {old.folder for x in kept for end in ends if (old := _last(kept, x.measure, end))} | {target}
    storage.discard([*out.glob(f"{STORE}/.*"), *(x for x in out.glob(f"{STORE}/step_*") if x not in needed)])


def _point(out: Path, folder: Path | None) -> None:
    link = out / "best"
    if folder is None:
        remove(link)
    elif not link.is_symlink() or Path(os.readlink(link)) != folder.relative_to(out):
        with atomic(link) as temporary:
            temporary.symlink_to(folder.relative_to(out), target_is_directory=True)
        log(f"{link} holds the weights after {_read(folder).step} steps" + ", merged" * folder.name.endswith(MERGED))
