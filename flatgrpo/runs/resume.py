"""Take up a run folder: refuse settings that do not fit it, and put it back to its newest checkpoint.

Every change here can be cut short and made again. What came after the checkpoint moves to abandoned/, which is
deleted only when the next checkpoint is whole.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import Any

from flatgrpo import launch as processes, nfs, rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, remove, write_json, writing
from flatgrpo.runs import history, outcomes, storage, versions
from flatgrpo.runs.storage import numbered, prune
from flatgrpo.runs.versions import Version

FORMAT_VERSION = 1
PROGRESS_FILE = "progress.json"
LIBRARIES = ["torch", "transformers", "datasets", "pyarrow", "accelerate"]
# These say which model the checkpoint is of, and which experiment: how prompts are built, and in what order.
FIXED = (
    *("model.", "lora.rank", "lora.alpha", "lora.targets", "train.optimizer", "train.vision"),
    *("data.prompt_", "data.chat", "data.system_prompt", "data.messages_column", "data.image_column", "data.fake"),
    *("seed", "infer.prompts_per_step", "infer.resample_"),
)
FIXED_IN_A_MIX = ("prompt_column", "prompt_template", "system_prompt")  # of a source, while it keeps its name
# When one of these changes, rollouts that have not been trained on are sampled again.
SAMPLING = (*FIXED, "data.", "rewards", "infer.", "chat.", "environment.", "compaction.")
# These change how a run is carried out and what it keeps, but not what it learns.
INCIDENTAL = (
    *("steps", "train.ranks", "train.shard", "train.export_tokens", "train.max_bad_gradients"),
    *("infer.workers", "infer.batch_size", "infer.cache_gb", "infer.compile", "infer.engine", "infer.reward_"),
    *("chat.concurrency", "environment.concurrency", "eval.keep_best"),
    *("repetition.", "weights.", "checkpoint.", "rollouts.", "log."),
)


@dataclass
class Progress:
    """All that a checkpoint holds beside tensors. Prompts, seeds and the learning rate follow from the step."""

    version: Version
    skipped_updates: int = 0
    skipped_in_a_row: int = 0

    @property
    def step(self) -> int:
        return self.version.number


def checkpointed_step(output_dir: Path) -> int:
    return max(numbered(output_dir / "checkpoints"), default=0)


def read_progress(output_dir: Path) -> Progress:
    """That of the newest checkpoint."""
    checkpoints = list(numbered(output_dir / "checkpoints").values())
    if not checkpoints:
        return Progress(Version())
    stored = read_json(path := checkpoints[-1] / PROGRESS_FILE, "Move that checkpoint away to use the one before.")
    if (found := stored.pop("format_version")) != FORMAT_VERSION:
        raise UserError(f"{path} is in format {found}, and this flatgrpo reads {FORMAT_VERSION}. Upgrade it.")
    return Progress(Version(**stored.pop("version")), **stored)


@nfs.retried
def begin(config: Config, data_digest: str | None = None) -> Progress | None:
    """Where the run goes on, or None if it is finished. Call it while holding the trainer's lock."""
    out, record = config.output_dir, config.output_dir / "config.json"
    if (final := versions.read(out / "final")) is None or final.number < config.steps:  # a finished run stays untouched
        storage.refresh(out)  # an old listing could lack the newest checkpoint
    used = [name for name in ("metrics.jsonl", "checkpoints", "final") if (out / name).exists()]
    if used and not record.exists():
        raise UserError(f"{out} holds {used[0]} but no config.json, so it cannot be resumed. Set another output_dir.")
    stored, settings = read_json(record) if record.exists() else {}, _settings(config)
    changed = changes(stored, config) if stored else {}
    if used:
        refuse_changes(out, _fixed(changed))
    sampler = read_json(out / "sampler.json") if (out / "sampler.json").exists() else {}
    other_rows = data_digest is not None and sampler.get("data_digest", data_digest) != data_digest
    progress = read_progress(out)
    if _is_finished(config, progress, changed, other_rows):
        return None

    if "steps" in changed and progress.step and config.train.schedule != "constant":
        log(
            f"The {config.train.schedule} schedule now spans {config.steps} steps, counted from the start of the run. "
            f"At step {progress.step} the learning rate jumps to that curve."
        )
    with history.lock(out):
        history.keep_code(config, progress.step)
        sample_again = other_rows or history.task_changed_since(out, progress.step)
        _roll_back(out, progress.version, sample_again or any(key.startswith(SAMPLING) for key in changed))
        _note_settings(out, progress.step, changed)
    write_json(record, stored | settings)
    return progress


@nfs.retried
def as_begun(config: Config) -> Config:
    """A run whose records have no data.image_column began without images, and "auto" goes on without them."""
    paths = [config.output_dir / name for name in ("config.json", "sampler.json")]
    records = [read_json(path) for path in paths if path.exists()]
    is_old = any(_predates_images(x) and x.get("model", {}).get("name") == config.model.name for x in records)
    if not is_old or config.data.image_column != "auto":
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"image_column": ""})})


def _predates_images(record: dict[str, Any]) -> bool:
    return "image_column" not in record.get("data", {})


def _settings(config: Config) -> dict[str, Any]:
    """For a record, which must go on telling `as_begun` how the run began."""
    return config.model_dump(mode="json", exclude=None if as_begun(config) is config else {"data": {"image_column"}})


def _note_settings(out: Path, step: int, changed: dict[str, tuple[str, str]], who: str = "") -> None:
    for key, (old, new) in changed.items():
        log(f"{who}{key} changes from {old} to {new}")
    if changed:
        history.note(out, step, settings={key: [*map(json.loads, both)] for key, both in changed.items()})


def _is_finished(config: Config, progress: Progress, changed: dict[str, tuple[str, str]], other_rows: bool) -> bool:
    """A finished run that is asked for with other settings is refused: it is not the result of those."""
    out, final = config.output_dir, versions.read(config.output_dir / "final")
    if final and final.number >= config.steps:
        evaluated = not config.eval.on or final.number in numbered(out / "evals")
        open_to = INCIDENTAL if evaluated else (*INCIDENTAL, "eval.", "rewards", "data.bad_prompts", "infer.on_reward")
        listed = _listed({key: values for key, values in changed.items() if not key.startswith(open_to)})
        if listed := listed or f"the rows of {_data_name(config)} have changed" * other_rows:
            raise UserError(
                f"{out} holds a finished run with other settings: {listed}. "
                f"Set another output_dir, or raise steps above {final.number} to go on from that run's end."
            )
        if evaluated:
            if edited := history.edited(config):
                log(f"warning: this run was made before the changes to {', '.join(edited):.500}.")
            log(f"{out} is finished after {final.number} steps; the model is in {out / 'final'}. Raise steps to go on.")
            return True
    if (out / "final").exists() and (final is None or final.number > progress.step):
        raise UserError(
            f"{out} holds a finished run without its last checkpoint, so it cannot go on. "
            f"Set another output_dir, with {out / 'final'} as model.name. "
            f"Or move that away, to go back to step {progress.step}."
        )
    return False


def changes(stored: dict[str, Any], config: Config) -> dict[str, tuple[str, str]]:
    """Each key whose stored value differs, with both values. A key newer than the record had its default."""
    old = Config.model_validate({key: value for key, value in stored.items() if key in Config.model_fields})
    if _predates_images(stored) and config.data.image_column != "auto":  # see `as_begun`
        old.data.image_column = ""
    before, now = (flattened(c.model_dump(mode="json", exclude={"output_dir"})) for c in (old, config))
    return {key: (before[key], now[key]) for key in now if before[key] != now[key]}


def _fixed(changed: dict[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Those of the changes that would make it another run."""
    found = {key: both for key, both in changed.items() if key.startswith(FIXED)}
    old, new = ({x["name"]: x for x in json.loads(text)} for text in changed.get("data.mix", ("[]", "[]")))
    for name, key in product([name for name in new if name in old], FIXED_IN_A_MIX):
        if old[name][key] != new[name][key]:
            found[f'{key} of "{name}" in data.mix'] = json.dumps(old[name][key]), json.dumps(new[name][key])
    return found


def _data_name(config: Config) -> str:
    return "data.mix" if config.data.mix else config.data.path or "the data"


def refuse_changes(output_dir: Path, changed: dict[str, tuple[str, str]]) -> None:
    if changed:
        raise UserError(
            f"{output_dir} holds another run: {_listed(changed)}. Change it back, or set another output_dir."
        )


def _listed(changed: dict[str, tuple[str, str]]) -> str:
    return "; ".join(f"{key} was {old} and is now {new}" for key, (old, new) in changed.items())


def record_facts(config: Config, progress: Progress, **facts: Any) -> None:
    """Add what the trainer found out, and the libraries' versions, to config.json."""
    stored = read_json(path := config.output_dir / "config.json")
    if progress.step and stored.get("model_revision") != facts["model_revision"]:
        raise UserError(
            f"{config.model.name} was at revision {stored.get('model_revision')} when this run began, and is now at "
            f"{facts['model_revision']}. Put the old weights back (for a hub model, in the cache, "
            "and set HF_HUB_OFFLINE=1), or set another output_dir."
        )
    write_json(path, stored | {"versions": {name: metadata.version(name) for name in LIBRARIES}} | facts)


@nfs.retried
def check_sampler(config: Config, data_digest: str) -> None:
    """The sampler's own record: it may be started apart from the trainer, and only it sees the data.

    Call it while holding `history.lock`.
    """
    out, path = config.output_dir, config.output_dir / "sampler.json"
    version = versions.newest(out)
    step = version.number if version else checkpointed_step(out)
    if (step or any(out.glob("rollouts/*/part-*"))) and path.exists():
        stored = read_json(path)
        changed = {key: both for key, both in changes(stored, config).items() if key.startswith(SAMPLING)}
        refuse_changes(out, _fixed(changed))
        if not processes.launched():  # no trainer may ever see these settings
            _note_settings(out, step, changed, "sampler: ")
        if stored["data_digest"] != data_digest:
            log(f"The rows of {_data_name(config)} have changed. From step {step} on, prompts are drawn from these.")
            history.note(out, step, data_digest=[stored["data_digest"], data_digest])
    set_aside(out, [part for part in _parts_from(out, checkpointed_step(out)) if _is_ours_and_torn(part, out)])
    history.keep_code(config, step)  # a sampler that is started again reads the user's files again
    write_json(path, _settings(config) | {"data_digest": data_digest})


@nfs.retried
def cache_size(config: Config, worker: int, free: float, anew: bool = False) -> float:
    """In GB. A full cache changes the batches and so the rounding, so a run keeps the size that it first found free."""
    path, size = config.output_dir / "cache" / f"sampler-{worker}.json", config.infer.cache_gb or round(free, 3)
    if not (anew or config.infer.cache_gb) and path.exists() and (stored := read_json(path))["automatic"]:
        if stored["cache_gb"] <= 1.2 * free:  # `free` leaves a margin
            return stored["cache_gb"]
        log(f"sampler: the cache may take {size:g} GB now, and not {stored['cache_gb']:g} as before: less is free.")
    write_json(path, {"cache_gb": size, "automatic": not config.infer.cache_gb})
    return size


def prune_rollouts(config: Config, step: int) -> None:
    """Those since the newest checkpoint stay: a resume needs them again, if another program wrote them."""
    if config.rollouts.keep_last:
        out, every = config.output_dir, config.rollouts.keep_every
        before = min(step - config.rollouts.keep_last, checkpointed_step(out))
        for old in numbered(out / "rollouts"):
            if old < before and (not every or old % every):
                outcomes.keep(out, old)
        for name in ("rollouts", "trained", "tokens"):
            prune(out / name, before, every)


def watch_settings(config: Config) -> Callable[[], None]:
    """A check for a sampler that may outlive its trainer: has the run been resumed with other sampling settings?"""
    path = config.output_dir / "config.json"
    first: list[dict[str, str]] = []  # a sampler that is started by hand may differ from the trainer all along

    @nfs.retried
    def check() -> None:
        nfs.refresh(config.output_dir)
        if path.exists():
            differing = {
                key: old for key, (old, _) in changes(read_json(path), config).items() if key.startswith(SAMPLING)
            }
            first[:] = first or [differing]
            if key := next((key for key, value in differing.items() if first[0].get(key) != value), None):
                raise UserError(f"The run was resumed with {key} = {differing[key]}. Start this sampler again with it.")

    check()
    return check


def _roll_back(out: Path, version: Version, sample_again: bool) -> None:
    step = version.number
    versions.point_latest(out, step)  # first, so that no sampler takes up the later weights any more
    for leftover in [*out.glob("weights/.*.tmp"), *out.glob("checkpoints/.*.tmp"), *out.glob("code/.*.tmp")]:
        remove(leftover)
    # The checkpoint's own weights go too. They were not flushed to disk, so the trainer publishes them afresh.
    by_step = ("weights", "trained", "tokens", outcomes.KEY)
    aside = [path for name in by_step for n, path in numbered(out / name).items() if n >= step]
    for name in ("evals", "evaluated"):  # in this order, so that no kill leaves a result without its records
        aside += [path for n, path in numbered(out / name).items() if n > step or (n == step and sample_again)]
    aside += [path for path in out.glob("evals/.shares-*") if sample_again or path.name != f".shares-{version.id}"]
    for part in _parts_from(out, step):
        if _is_ours_and_torn(part, out):
            aside.append(part)
        elif (weights_id := rollouts.metadata(part, "weights_id")) is not None:
            failed = any("scoring_error" in record for record in rollouts.stream(part))  # it may work again now
            aside += [part] if sample_again or failed or not version.descends_from(weights_id) else []
    set_aside(out, aside)
    remove(out / "stuck")  # a reward that was stuck may be mended now

    # One line a step, and those before the checkpoint were on disk before it was. Later ones may be torn.
    if (metrics := out / "metrics.jsonl").exists():
        with metrics.open("rb+") as file:
            for _ in range(step):
                file.readline()
            end = file.tell()
            if rest := file.read():
                with atomic(out / "abandoned" / "metrics.jsonl") as temporary:
                    temporary.write_bytes(rest)
                file.truncate(end)


def _parts_from(out: Path, step: int) -> list[Path]:
    nfs.refresh(*(folders := [folder for n, folder in numbered(out / "rollouts").items() if n >= step]))
    return [folder / name for folder in folders for name in storage.listing(folder) if name.startswith("part-")]


def _is_ours_and_torn(part: Path, out: Path) -> bool:
    """Our sampler writes such a file again. Another program may not, and the trainer would wait for ever."""
    if torn := (out / "sampler.json").exists() and rollouts.is_torn(part):
        log(f"{part} is not a whole parquet file. It moves to {out / 'abandoned'}, and is sampled again.")
    return torn


def set_aside(out: Path, paths: list[Path]) -> None:
    for path in paths:
        with writing(target := out / "abandoned" / path.relative_to(out)):
            remove(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)


def flattened(settings: dict[str, Any]) -> dict[str, str]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return {key: json.dumps(value, sort_keys=True) for key, value in flat.items()}


@nfs.retried
def read_json(path: Path, way_out: str = "Restore it, or set another output_dir.") -> dict[str, Any]:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). {way_out}") from None
