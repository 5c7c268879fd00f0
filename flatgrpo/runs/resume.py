"""Take up a run folder: refuse settings that do not fit it, and put it back to its newest checkpoint.

Every change here can be cut short and made again. What came after the checkpoint moves to abandoned/, which is
deleted only when the next checkpoint is whole.
"""

import json
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from flatgrpo import launch, rollouts
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, listing, numbered, read_json, refresh, remove, retried, write_json
from flatgrpo.runs import history, migrate, model_card
from flatgrpo.runs.history import Changes
from flatgrpo.runs.run_dir import RunDir, Version

FORMAT_VERSION = 1
PROGRESS_FILE = "progress.json"
LIBRARIES = ["torch", "transformers", "datasets", "pyarrow", "accelerate"]
FIXED_IN_A_MIX = ("prompt_column", "prompt_template", "system_prompt")  # of a source, while it keeps its name
# A run whose last evaluation failed may change these to get it, though it has trained all its steps.
MENDING_AN_EVALUATION = ("eval.", "rewards", "data.bad_prompts", "infer.on_reward")


@dataclass
class Progress:
    """All that a checkpoint holds beside tensors. Prompts, seeds and the learning rate follow from the step."""

    version: Version
    skipped_updates: int = 0
    skipped_in_a_row: int = 0

    @property
    def step(self) -> int:
        return self.version.number

    @staticmethod
    def read(checkpoint: Path) -> "Progress":
        path = checkpoint / PROGRESS_FILE
        stored = read_json(path, "Move that checkpoint away to use the one before.")
        found = stored.pop("format_version", None)
        if found != FORMAT_VERSION:
            raise UserError(f"{path} is in format {found}, and this flatgrpo reads {FORMAT_VERSION}. Upgrade it.")
        return Progress(Version(**stored.pop("version")), **stored)

    def write(self, checkpoint: Path) -> None:
        write_json(checkpoint / PROGRESS_FILE, {"format_version": FORMAT_VERSION} | asdict(self))


class Resume:
    """The start of a run, new or not. Use it while holding `run.claim("trainer")`."""

    def __init__(self, run: RunDir) -> None:
        self.run, self.config, self.out = run, run.config, run.path

    @retried
    def begin(self, data_digest: str | None = None) -> Progress | None:
        """Where the run goes on, or None if it is finished."""
        run, config, out = self.run, self.config, self.out
        final = Version.read(out / "final")
        if final is None or final.number < config.steps:  # a finished run stays untouched
            run.refresh()  # an old NFS listing could lack the newest checkpoint

        record, sampler = history.read_record(out), history.read_record(out, "sampler.json")
        changes = record.changes(config) if record else {}
        for name in ("metrics.jsonl", "checkpoints", "final"):  # with none of these, nothing has been trained yet
            if (out / name).exists():
                if record is None:
                    raise UserError(
                        f"{out} holds {name} but no config.json, so it cannot be resumed. Set another output_dir."
                    )
                _refuse_another_run(out, changes)
        other_rows = bool(sampler and data_digest and sampler.stored.get("data_digest", data_digest) != data_digest)
        checkpoints = list(numbered(out / "checkpoints").values())
        progress = Progress.read(checkpoints[-1]) if checkpoints else Progress(Version())

        if final and final.number >= config.steps and self._is_finished(final, changes, other_rows):
            return None
        if (out / "final").exists() and (final is None or final.number > progress.step):
            raise UserError(
                f"{out} holds a finished run without its last checkpoint, so it cannot go on. "
                f"Set another output_dir, with {out / 'final'} as model.name. "
                f"Or move that away, to go back to step {progress.step}."
            )
        if "steps" in changes and progress.step and config.train.schedule != "constant":
            log(
                f"The {config.train.schedule} schedule now spans {config.steps} steps, counted from the start of the "
                f"run. At step {progress.step} the learning rate jumps to that curve."
            )

        with run.lock(history.LOCK, "waiting for a sampler to start"):
            history.snapshot_code(config, progress.step)
            self._roll_back(progress.version, changes, other_rows or self._task_changed_since(progress.step))
            _note_settings(out, progress.step, changes)
        write_json(out / "config.json", (record.stored if record else {}) | migrate.settings_to_store(config))
        return progress

    def record_facts(self, progress: Progress, **facts: Any) -> None:
        """Add what the trainer found out, and the libraries' versions, to config.json."""
        record = history.read_record(self.out)
        assert record is not None, "`begin` writes it"
        before = record.stored.get("model_revision")
        if progress.step and before != facts["model_revision"]:
            raise UserError(
                f"{self.config.model.name} was at revision {before} when this run began, and is now at "
                f"{facts['model_revision']}. Put the old weights back (for a hub model, in the cache, "
                "and set HF_HUB_OFFLINE=1), or set another output_dir."
            )
        versions = {name: metadata.version(name) for name in LIBRARIES}
        write_json(self.out / "config.json", record.stored | {"versions": versions} | facts)

    def _is_finished(self, final: Version, changes: Changes, other_rows: bool) -> bool:
        """For a run that has trained all its steps. Other settings are refused: it is not the result of those."""
        config, out = self.config, self.out
        is_evaluated = not config.eval.on or self.run.eval_result(final.number).exists()
        allowed = history.INCIDENTAL if is_evaluated else history.INCIDENTAL + MENDING_AN_EVALUATION
        refused = _listed({key: values for key, values in changes.items() if not key.startswith(allowed)})
        if refused or other_rows:
            raise UserError(
                f"{out} holds a finished run with other settings: {refused or 'the ' + _rows_changed(self.run)}. "
                f"Set another output_dir, or raise steps above {final.number} to go on from that run's end."
            )
        if is_evaluated:
            known, current = history.last_digests(out), history.digests(history.code_files(config))
            if edited := [name for name in current if name in known and known[name] != current[name]]:
                log(f"warning: this run was made before the changes to {', '.join(edited):.500}.")
            log(f"{out} is finished after {final.number} steps; the model is in {out / 'final'}. Raise steps to go on.")
            if not model_card.is_complete(out / "final"):  # the trainer was killed at the very end
                model_card.write(out)
        return is_evaluated

    def _task_changed_since(self, step: int) -> bool:
        """Whether the data's rows or a file of the user's has changed, so that waiting rollouts are of the old ones."""
        later = [note for note in history.notes(self.out) if note["step"] >= step]
        return any("data_digest" in note or history.changes_user_files(note) for note in later)

    def _roll_back(self, version: Version, changes: Changes, task_changed: bool) -> None:
        run, out, step = self.run, self.out, version.number
        sample_again = task_changed or any(key.startswith(history.SAMPLING) for key in changes)
        evaluate_again = sample_again or history.may_change_evaluation({"settings": changes})
        run.point_latest(step)  # first, so that no sampler takes up the later weights any more
        for leftover in [*out.glob("weights/.*.tmp"), *out.glob("checkpoints/.*.tmp"), *out.glob("code/.*.tmp")]:
            remove(leftover)
        remove(out / "stuck")  # a reward that was stuck may be mended now

        aside = list(out.glob(migrate.OLD_EVAL_PARTS))
        # The checkpoint's own weights go too. They were not flushed to disk, so the trainer publishes them afresh.
        for name in ("weights", "trained", "tokens", "curriculum"):
            aside += _from_step(out / name, step)
        for name in ("evals", "evaluated"):  # in this order, so that no kill leaves a result without its records
            aside += _from_step(out / name, step if sample_again else step + 1)
        aside += [part for part in _parts(out / "eval_parts", step) if self._is_spoilt(part, version, evaluate_again)]
        for part in _parts(out / "rollouts", step):
            if self._is_spoilt(part, version, sample_again) or _has_our_failed_reward(part):
                aside.append(part)
        run.set_aside(aside)
        self._cut_metrics(step)

    def _is_spoilt(self, part: Path, version: Version, settings_changed: bool) -> bool:
        """A part that names no weights is another program's, which might not write it again. So it stays."""
        if _is_ours_and_torn(part, self.out):
            return True
        weights_id = rollouts.metadata(part, "weights_id")
        return weights_id is not None and (settings_changed or not version.descends_from(weights_id))

    def _cut_metrics(self, step: int) -> None:
        """There is one line a step. Those before the checkpoint were on disk before it was; later ones may be torn."""
        path = self.out / "metrics.jsonl"
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        if lines[step:]:
            for target, part in ((self.out / "abandoned" / path.name, lines[step:]), (path, lines[:step])):
                with atomic(target) as temporary:
                    temporary.write_bytes(b"".join(part))


@retried
def register_sampler(run: RunDir, data_digest: str) -> None:
    """Check and write sampler.json. A sampler may be started apart from the trainer, and only it sees the data."""
    config, out = run.config, run.path
    with run.lock(history.LOCK, "waiting for a sampler to start"):
        latest, record = run.latest(), history.read_record(out, "sampler.json")
        step = latest.number if latest else run.checkpointed_step()
        if record and (step or any(out.glob("rollouts/*/part-*"))):
            changes = record.changes(config, history.SAMPLING)
            _refuse_another_run(out, changes)
            if not launch.launched():  # no trainer may ever see these settings
                _note_settings(out, step, changes, "sampler: ")
            if record.stored["data_digest"] != data_digest:
                log(f"The {_rows_changed(run)}. From step {step} on, prompts are drawn from these.")
                history.note(out, step, data_digest=[record.stored["data_digest"], data_digest])
        run.set_aside([x for x in _parts(out / "rollouts", run.checkpointed_step()) if _is_ours_and_torn(x, out)])
        history.snapshot_code(config, step)  # a sampler that is started again reads the user's files again
        write_json(out / "sampler.json", migrate.settings_to_store(config) | {"data_digest": data_digest})


def _refuse_another_run(out: Path, changes: Changes) -> None:
    fixed = {key: values for key, values in changes.items() if key.startswith(history.FIXED)}
    old_mix, new_mix = map(json.loads, changes.get("data.mix", ("[]", "[]")))
    before = {source["name"]: source for source in old_mix}
    for new in new_mix:
        old = before.get(new["name"], new)
        for key in FIXED_IN_A_MIX:
            if old[key] != new[key]:
                fixed[f'{key} of "{new["name"]}" in data.mix'] = json.dumps(old[key]), json.dumps(new[key])
    if fixed:
        raise UserError(f"{out} holds another run: {_listed(fixed)}. Change it back, or set another output_dir.")


def _listed(changes: Changes) -> str:
    return "; ".join(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())


def _rows_changed(run: RunDir) -> str:
    data = run.config.data
    return f"rows of {'data.mix' if data.mix else data.path or 'the data'} have changed"


def _note_settings(out: Path, step: int, changes: Changes, who: str = "") -> None:
    for key, (old, new) in changes.items():
        log(f"{who}{key} changes from {old} to {new}")
    if changes:
        history.note(out, step, settings={key: list(map(json.loads, values)) for key, values in changes.items()})


def _from_step(root: Path, first: int) -> list[Path]:
    return [path for step, path in numbered(root).items() if step >= first]


def _parts(root: Path, first_step: int) -> list[Path]:
    folders = _from_step(root, first_step)
    refresh(*folders)
    return [folder / name for folder in folders for name in listing(folder) if name.startswith("part-")]


def _is_ours_and_torn(part: Path, out: Path) -> bool:
    """Our sampler writes such a file again. Another program may not, and the trainer would wait for ever."""
    is_torn = (out / "sampler.json").exists() and rollouts.is_torn(part)
    if is_torn:
        log(f"{part} is not a whole parquet file. It moves to {out / 'abandoned'}, and is sampled again.")
    return is_torn


def _has_our_failed_reward(part: Path) -> bool:
    """Such a part is sampled again, since the reward may work by now."""
    names_weights = rollouts.metadata(part, "weights_id") is not None
    return names_weights and any("scoring_error" in sample.extra for sample in rollouts.read(part))
