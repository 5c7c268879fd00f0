"""Take up a run folder: refuse settings that do not fit it, and put it back to its newest checkpoint.

Every change here can be cut short and made again. What came after the checkpoint moves to abandoned/, which is
deleted only when the next checkpoint is whole.
"""

import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from flatgrpo import launch, rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, listing, numbered, read_json, refresh, remove, retried, write_json
from flatgrpo.runs import history, migrate, sharing
from flatgrpo.runs.evaluation import read_records
from flatgrpo.runs.history import Changes
from flatgrpo.runs.run_dir import Progress, RunDir, Version

# With other values of these, it may well be another experiment.
TASK = (
    "data.", "rewards", "environment.name", "environment.kwargs", "chat.tools", "chat.environment", "agent.name",
    "agent.command",
)  # fmt: skip
LIBRARIES = ["torch", "transformers", "datasets", "pyarrow", "accelerate"]
FIXED_IN_A_MIX = ("prompt_column", "prompt_template", "system_prompt")  # of a source, while it keeps its name
# A run whose last evaluation failed may change these to get it, though it has trained all its steps.
MENDING_AN_EVALUATION = ("eval.", "rewards", "data.bad_prompts", "infer.on_reward")


class Resume:
    """The start of a run, new or not. Use it while holding `run.claim("trainer")`."""

    def __init__(self, run: RunDir) -> None:
        self.run = run

    @retried
    def begin(self, digests: dict[str, str] | None = None) -> Progress | None:
        """Where the run goes on, or None if it is finished. Only the launcher knows the `digests` of the data."""
        run, config, out = self.run, self.run.config, self.run.path
        final = Version.read(out / "final")
        has_all_steps = final and final.number >= config.steps
        if not has_all_steps:  # a finished run stays untouched
            run.refresh()  # an old NFS listing could lack the newest checkpoint

        record, sampler = history.read_record(out), history.read_record(out, "sampler.json")
        changes = record.changes(config) if record else {}
        other_rows = _other_rows(sampler, digests or {})
        for name in ("metrics.jsonl", "checkpoints", "final"):  # with none of these, nothing has been trained yet
            if (out / name).exists():
                if not record:
                    raise UserError(
                        f"{out} holds {name} but no config.json, so it cannot be resumed. Set another output_dir."
                    )
                _refuse_another_run(config, changes, other_rows)
        checkpoints = list(numbered(out / "checkpoints").values())
        progress = Progress.read(checkpoints[-1]) if checkpoints else Progress(Version())

        if final and has_all_steps and self._is_finished(final.number, changes, other_rows):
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
            self._roll_back(progress.version, changes, bool(other_rows))
            _note_settings(out, progress.step, changes)
        history.write_record(config, "config.json", **(record.stored if record else {}))
        return progress

    def record_facts(self, progress: Progress, **facts: Any) -> None:
        """Add what the trainer found out, and the libraries' versions, to config.json."""
        stored = read_json(self.run.path / "config.json")
        before = stored.get("model_revision")
        if progress.step and before != facts["model_revision"]:
            raise UserError(
                f"{self.run.config.model.name} was at revision {before} when this run began, and is now at "
                f"{facts['model_revision']}. Put the old weights back (for a hub model, in the cache, "
                "and set HF_HUB_OFFLINE=1), or set another output_dir."
            )
        versions = {name: metadata.version(name) for name in LIBRARIES}
        write_json(self.run.path / "config.json", stored | {"versions": versions} | facts, self.run.config._file_mode)

    def _is_finished(self, steps: int, changes: Changes, other_rows: list[str]) -> bool:
        """For a run that has trained all its steps. Other settings are refused: it is not the result of those."""
        run, out = self.run, self.run.path
        is_evaluated = not run.config.eval.on or run.eval_result(steps).exists()
        allowed = history.INCIDENTAL if is_evaluated else history.INCIDENTAL + MENDING_AN_EVALUATION
        other_rows = [key for key in other_rows if is_evaluated or key == "data_digest"]
        refused = _listed({key: values for key, values in changes.items() if not key.startswith(allowed)}, other_rows)
        if refused:
            raise UserError(
                f"{out} holds a finished run with other settings: {refused}. "
                f"Set another output_dir, or raise steps above {steps} to go on from that run's end."
            )
        if is_evaluated:
            if edited := history.edited(run.config):
                log(f"warning: this run was made before the changes to {', '.join(edited):.500}.")
            log(f"{out} is finished after {steps} steps; the model is in {out / 'final'}. Raise steps to go on.")
            if not sharing.has_complete_card(run):  # after a kill at the very end. A complete one may be edited.
                sharing.write_cards(run)
        return is_evaluated

    def _roll_back(self, version: Version, changes: Changes, other_rows: bool) -> None:
        run, out, step = self.run, self.run.path, version.number
        task_changed = other_rows or history.task_changed_since(out, step)
        sample_again = task_changed or any(key.startswith(history.SAMPLING) for key in changes)
        if run.refusal().exists():  # an edit may have mended the code that wrote them
            sample_again |= any("code" in note and note["step"] >= step for note in history.notes(out))
        run.point_latest(step)  # first, so that no sampler takes up the later weights any more
        for name in ("weights", "checkpoints", "code"):
            for leftover in out.glob(f"{name}/.*.tmp"):
                remove(leftover)

        _set_aside_torn_parts(run, step)
        aside = list(out.glob(migrate.OLD_EVAL_PARTS))
        # The checkpoint's own weights go too. They were not flushed to disk, so the trainer publishes them afresh.
        for name in ("weights", "trained", "tokens", "curriculum"):
            aside += _from_step(out / name, step)
        for name in ("evals", "evaluated"):  # in this order, so that no kill leaves a result without its records
            aside += _from_step(out / name, step if sample_again else step + 1)
        for part in _parts(out, step):
            # A part that names no weights is another program's, which might not write it again. So it stays.
            weights_id = rollouts.metadata(part, "weights_id")
            if weights_id:
                has_failed_reward = any(row.get("scoring_error") for row in read_records(part, ["scoring_error"]))
                if sample_again or has_failed_reward or not version.descends_from(weights_id):
                    aside.append(part)
        run.set_aside(aside)
        remove(out / "stuck")  # a reward that was stuck may be mended now

        # There is one line a step. Those before the checkpoint were on disk before it was; later ones may be torn.
        metrics = out / "metrics.jsonl"
        lines = metrics.read_bytes().splitlines(keepends=True) if metrics.exists() else []
        if lines[step:]:
            for target, kept in ((out / "abandoned" / metrics.name, lines[step:]), (metrics, lines[:step])):
                with atomic(target) as temporary:
                    temporary.write_bytes(b"".join(kept))


@retried
def register_sampler(run: RunDir, digests: dict[str, str], sources: Sequence[Any] = ()) -> None:
    """Check and write sampler.json. A sampler may be started apart from the trainer, and only it sees the data."""
    config, out = run.config, run.path
    with run.lock(history.LOCK, "waiting for a sampler to start"):
        latest, record = run.latest(), history.read_record(out, "sampler.json")
        step = latest.number if latest else run.checkpointed_step()
        if record and (step or any(out.glob("rollouts/*/part-*"))):
            changes, other_rows = record.changes(config, history.SAMPLING), _other_rows(record, digests)
            _refuse_another_run(config, changes, other_rows)
            if not launch.launched():  # no trainer may ever see these settings
                _note_settings(out, step, changes)
            for key in other_rows:
                log(f"Note: {history.ROWS[key]} have changed. From step {step} on, prompts come from the new ones.")
                history.note(out, step, **{key: [record.stored[key], digests[key]]})
        _set_aside_torn_parts(run, run.checkpointed_step())
        history.snapshot_code(config, step)  # a sampler that is started again reads the user's files again
        history.write_record(config, "sampler.json", **digests, old_digests=migrate.digests_to_store(sources))


def _other_rows(sampler: history.Record | None, digests: dict[str, str]) -> list[str]:
    """The keys of the digests that differ from the stored ones."""
    return [key for key, digest in digests.items() if sampler and sampler.stored.get(key, digest) != digest]


def _refuse_another_run(config: Config, changes: Changes, other_rows: list[str]) -> None:
    out = config.output_dir
    of_task = {key: values for key, values in changes.items() if key.startswith(TASK)}
    if "output_dir" not in config.model_fields_set and (of_task or "data_digest" in other_rows):
        raise UserError(
            f"{out}, the default output_dir, holds another run: {_listed(of_task, other_rows)}. "
            f'Set another output_dir. To go on from that run all the same, set it to "{out}".'
        )
    fixed = {key: values for key, values in changes.items() if key.startswith(history.FIXED)}
    if "data.split" in changes and migrate.old_digests(out) is not None:  # such a run would ignore it
        fixed["data.split"] = changes["data.split"]
    old_mix, new_mix = map(json.loads, changes.get("data.mix", ("[]", "[]")))
    before = {source["name"]: source for source in old_mix}
    for new in new_mix:
        old = before.get(new["name"], new)
        for key in FIXED_IN_A_MIX:
            if old[key] != new[key]:
                fixed[f'{key} of "{new["name"]}" in data.mix'] = json.dumps(old[key]), json.dumps(new[key])
    if fixed:
        raise UserError(f"{out} holds another run: {_listed(fixed)}. Change it back, or set another output_dir.")


def _listed(changes: Changes, other_rows: Sequence[str] = ()) -> str:
    settings = [f"{key} was {old} and is now {new}" for key, (old, new) in changes.items()]
    return "; ".join(settings or [f"{history.ROWS[key]} have changed" for key in other_rows])


def _note_settings(out: Path, step: int, changes: Changes) -> None:
    for key, (old, new) in changes.items():
        log(f"{key} changes from {old} to {new}")
    if changes:
        history.note(out, step, settings={key: list(map(json.loads, values)) for key, values in changes.items()})


def _from_step(root: Path, first: int) -> list[Path]:
    return [path for step, path in numbered(root).items() if step >= first]


def _parts(out: Path, first_step: int) -> list[Path]:
    """The samplers' files."""
    folders = _from_step(out / "rollouts", first_step) + _from_step(out / "eval_parts", first_step)
    refresh(*folders)
    return [folder / name for folder in folders for name in listing(folder) if name.startswith("part-")]


def _set_aside_torn_parts(run: RunDir, first_step: int) -> None:
    """Our sampler writes such a file again. Another program may not, and the trainer would wait for ever."""
    if (run.path / "sampler.json").exists():
        for part in filter(rollouts.is_torn, _parts(run.path, first_step)):
            log(f"{part} is not a whole parquet file. It moves to {run.path / 'abandoned'}, and is sampled again.")
            run.set_aside([part])
