"""The steps whose weights a run still has, and their export. Nothing here locks or changes the run's own files."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import atomic, remove, write_json
from flatgrpo.model import lineage, loading as models, lora
from flatgrpo.runs import best, borrowed, checkpoints, evaluated, resume, storage, versions, weights
from flatgrpo.runs.versions import Version

SHAPING = ("model.quantize", "lora.rank", "lora.alpha", "lora.targets", "train.vision")
RUNS_OWN = (
    *("weights", "checkpoints", "final", "best", best.STORE, "base", "abandoned"),
    *("rollouts", "trained", "tokens", "evals", evaluated.FOLDER),
)


@dataclass(frozen=True)
class Kept:
    version: Version
    folder: Path | None = None  # None is the start
    is_checkpoint: bool = False


def fitted(config: Config) -> Config:
    """The settings to load the run's model by. Those of another model are refused."""
    out, path = config.output_dir, config.output_dir / "config.json"
    if not path.exists():
        raise UserError(f"--step needs a run, and {out} has no config.json. Name the run with --output_dir.")
    changed = resume.changes(stored := resume.read_json(path), config)
    wrong = [f"{key} is {new} and the run's is {old}" for key, (old, new) in changed.items() if key in SHAPING]
    config, theirs = borrowed.resolved(config), stored.get("model_revision")
    if not wrong and theirs:  # the same weights may lie under another name by now
        models.load_model_config(config.model.name)  # which fetches what `revision` looks for
        if (ours := models.revision(config.model.name)) != theirs:
            wrong = [f"model.name is {config.model.name} at {ours} and the run's {stored['model']['name']} at {theirs}"]
    elif not theirs and "model.name" in changed:
        wrong.append("model.name is {1} and the run's is {0}".format(*changed["model.name"]))
    if wrong:
        raise UserError(f"These settings do not fit {out}: {'; '.join(wrong)}. Give the run's config and flags.")
    return config


def find(config: Config, step: int) -> Kept:
    out, found = config.output_dir, dict[int, Kept]()
    bests = [path for path in sorted(out.glob(f"{best.STORE}/step_*")) if not path.name.endswith(best.MERGED)]

    def add_weights(folders: list[Path]) -> None:
        for folder in folders:  # a LoRA run's final/ may be merged
            if (version := versions.read(folder)) and (folder / lineage.CONFIG_FILE).exists() == bool(config.lora.rank):
                found.setdefault(version.number, Kept(version, folder))

    found[0] = Kept(Version())
    add_weights([*storage.numbered(out / "weights").values(), *bests])
    saved = storage.numbered(out / "checkpoints")
    if step in saved and step not in found:
        progress = resume.read_json(path := saved[step] / resume.PROGRESS_FILE, "Choose another step.")
        if (number := progress.get("format_version")) != resume.FORMAT_VERSION:
            raise UserError(f"{path} is in format {number}, which this flatgrpo does not read. Upgrade it.")
        return Kept(Version(**progress["version"]), saved[step], is_checkpoint=True)
    add_weights([out / "final"])
    if step not in found:
        raise UserError(
            f"{out} has no weights after {step} steps. It keeps: {', '.join(map(str, sorted({*found, *saved})))}. "
            "To keep more, set weights.keep_every or checkpoint.keep_every."
        )
    return found[step]


def pruned(kept: Kept) -> UserError:
    return UserError(f"The run removed {kept.folder} while it was read. Choose a step that it keeps for longer.")


def published_dtype(config: Config) -> torch.dtype:
    stored = resume.read_json(config.output_dir / "config.json")
    return torch.bfloat16 if stored.get("compute_dtype") == str(torch.bfloat16) else torch.float32


def check_place(config: Config, path: Path, flag: str) -> None:
    for name in RUNS_OWN:
        if path.resolve().is_relative_to((config.output_dir / name).resolve()):
            raise UserError(f"{flag} is {path}, and {config.output_dir / name} is the run's own. Name another place.")


def as_published(config: Config, kept: Kept, folder: Path) -> None:
    """Make `folder` what weights/step_N is or was."""
    if kept.folder is None:
        weights.copy_start(config, folder)
    elif kept.is_checkpoint:
        name, dtype = config.model.name, published_dtype(config)
        if config.lora.rank:  # what is saved of adapters depends on their base, so it is the trainer's
            model = models.load_model(name, dtype, torch.device("cpu"), config.model.quantize)
            lora.add(model, config, dtype)
        else:
            model = models.load_weights(name, torch.float32)  # in which the trainer saves buffers
        saved = lora.trained(model) if config.lora.rank else [*model.parameters()]
        for parameter in saved:
            parameter.data = parameter.data.to(dtype)
        checkpoints.read(kept.folder, model, config, dtype)
        weights.write(model, {p: p.detach() for p in saved}, folder, kept.version, weights.tokenizer_files(config))
    else:
        try:
            shutil.copytree(kept.folder, folder, ignore=shutil.ignore_patterns(best.FILE))
        finally:
            if versions.read(kept.folder) != kept.version:  # a folder loses its name before it loses any file
                raise pruned(kept)
        if (path := folder / lineage.CONFIG_FILE).exists():  # it says where the base was, and another may lie there now
            base = lineage.trace(config.model.name)[0].name if (folder / lora.OWN_FILE).exists() else config.model.name
            write_json(path, resume.read_json(path) | {"base_model_name_or_path": lora.portable(base)})


def export(config: Config, kept: Kept, target: Path) -> None:
    """An HF model folder with its tokenizer. Adapters are merged into their base unless `lora.merge` is off."""
    check_place(config, target, "--export")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--export is {target}, which is already there. Name a new folder.")
    with atomic(target.resolve()) as temporary:
        as_published(config, kept, temporary)
        if config.lora.merge and (temporary / lineage.CONFIG_FILE).exists():
            remove(adapters := temporary.with_suffix(".adapters"))
            try:
                weights.write_merged(temporary.rename(adapters), temporary, config)
            finally:
                remove(adapters)
