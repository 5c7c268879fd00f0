"""The weights in a run folder: read a version or a checkpoint, find and export a step, and keep a copy of the base.

trainer/checkpoint.py writes versions and checkpoints. Nothing here changes them.
"""

import json
import os
import pickle
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief, lacking_memory, log
from flatgrpo.files import atomic, link_or_copy, listing, numbered, read_json, refresh, retried, write_json
from flatgrpo.model import export, loading, lora, vision
from flatgrpo.model.source import ADAPTER_CONFIG, OWN_ADAPTERS, ModelSource, portable, remap_keys, trained_parameters
from flatgrpo.runs import history, migrate, retention
from flatgrpo.runs.resume import Progress
from flatgrpo.runs.run_dir import VERSION_FILE, RunDir, Version

# With another value of one of these, a run's weights would be read into another model.
SHAPING = ("model.quantize", "lora.rank", "lora.alpha", "lora.targets", "train.vision")
# All that a checkpoint's index needs: torch's descriptions of tensors.
INDEX_CLASSES = {
    "torch": "Size float64 float32 bfloat16 float16 int64 int32 int8 uint8 bool",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING "
    "TensorStorageMetadata ChunkStorageMetadata BytesStorageMetadata",
}


# Versions


def tokenizer_files(config: Config) -> dict[str, bytes]:
    """The tokenizer and the processor, serialised once so that each version can carry them cheaply."""
    files = vision.processor_files(config.model.name, config.model.processor_kwargs)
    try:
        tokenizer = loading.load_chat_tokenizer(config)
    except UserError as error:
        log(f"trainer: the saved weights will have no tokenizer. {error}")
        return files
    for name in files.keys() & loading.TEMPLATE_FILES:
        settings = json.loads(files[name])
        if config.chat.template and "chat_template" in settings:  # a processor would take it before the tokenizer's
            files[name] = json.dumps(settings | {"chat_template": tokenizer.chat_template}).encode()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            files[os.path.relpath(path, folder)] = path.read_bytes()
    return files


def add_files(folder: Path, version: Version, files: dict[str, bytes]) -> None:
    """Make a version of a folder of weights: add version.json, and the `tokenizer_files`."""
    for name, content in (files | {VERSION_FILE: json.dumps(asdict(version)).encode()}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def copy_start(config: Config, folder: Path) -> None:
    """Write version 0, which nobody publishes. No hard links: the files are the user's, who may write to them."""
    settings = ModelSource(config.model.name).find(ADAPTER_CONFIG, "config.json")
    if settings is None:
        raise UserError(f"{config.model.name} is gone, and eval.keep_best needs a copy of it. Put it back.")
    folder.mkdir()
    for path in export.model_files(settings.parent):
        shutil.copyfile(path, folder / path.name)
    add_files(folder, Version(), tokenizer_files(config))


def load_version(engine: Any, run: RunDir, version: Version) -> bool:
    """Give an engine a published version.

    False if that was pruned or abandoned meanwhile. The engine may then hold anything, until a newer one is loaded.
    """
    if version.number == 0:  # the trainer has gone back to the start
        engine.load_weights(None)
        return True
    folder = run.weights(version.number)
    refresh(folder)  # a rank on this machine may have seen it half written
    return _read_while_there(folder, version, retried(engine.load_weights))


def _read_while_there(folder: Path, version: Version, read: Callable[[Path], object]) -> bool:
    """Call `read`, and say whether the folder still holds `version`. A folder loses its name before any file."""
    try:
        read(folder)
    except Exception:
        if Version.read(folder) == version:
            raise
        return False
    return Version.read(folder) == version


def _require_version(folder: Path, version: Version, read: Callable[[Path], object]) -> None:
    if not _read_while_there(folder, version, read):
        raise UserError(f"{folder} was pruned while it was read. Choose a step that its run keeps for longer.")


# Checkpoints


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":  # where it was saved, which nothing uses
            return PurePosixPath
        if name not in INDEX_CLASSES.get(module, "").split():
            raise pickle.UnpicklingError(f".metadata asks for {module}.{name}, which is no part of a checkpoint")
        return super().find_class(module, name)


class _SafeReader(dcp.FileSystemReader):
    """torch's own reader would run whatever .metadata tells it to. The tensors it reads with `weights_only`."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


@retried
@torch.no_grad()
def read_checkpoint(folder: Path, model: Any, optimizer: Any = None, group: Any = None) -> None:
    """Copy a checkpoint into the trained parameters, one tensor at a time, and into an optimizer if one is given.

    Tensors are stored by name, so any number of ranks can read them, sharded or not. `group` is those ranks'.
    """
    try:
        reader = _SafeReader(folder)
        entries = reader.read_metadata().state_dict_metadata.items()
        # Any other kind of entry is a pickle, which torch would load.
        index = {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}
        names = remap_keys(model, [key.removeprefix("model.") for key in index if key.startswith("model.")])
        missing, trained = loading.match_stored(model, names.values()), trained_parameters(model)
        parameters = {key: trained[name] for key, name in names.items() if name in trained}
        tensors: dict[str, Any] = {f"model.{key}": parameter for key, parameter in parameters.items()}
        for key, entry in index.items():
            # Make the optimizer's state from the stored shapes. Stepping it to create the state would count a step.
            owner, _, field = key.removeprefix("optimizer.").rpartition(".")
            if optimizer and owner in parameters:
                parameter = parameters[owner]
                counter = torch.zeros((), dtype=entry.properties.dtype, device=parameter.device)
                tensors[key] = torch.zeros_like(parameter) if entry.size else counter
                optimizer.state[parameter][field] = tensors[key]
        allow_one_process()
        dcp.load(tensors, storage_reader=reader, process_group=group, no_dist=group is None)
        migrate.repair_checkpoint(folder, model, missing, optimizer.state if optimizer else {})
        if missing:
            raise ValueError(f"it lacks {min(missing)}")
    except (Exception, dcp.CheckpointException) as error:
        cause = first_failure(error)
        if lacking_memory(cause) or isinstance(cause, torch.distributed.DistError):
            raise cause from None
        raise UserError(
            f"Cannot load {folder} ({brief(cause)}). If its files are damaged, move it away to use the one before."
        ) from None


def allow_one_process() -> None:
    """torch warns of a checkpoint that one process reads or writes, which is no mistake."""
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")


def first_failure(error: BaseException) -> BaseException:
    """torch wraps each rank's error in one that `except Exception` does not catch."""
    return next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error


# A step of a run, for eval.py --step and --export


def check_fits_run(config: Config) -> Config:
    """The settings to load the run's model by. Those of another model are refused."""
    out = config.output_dir
    record = history.read_record(out)
    if record is None:
        raise UserError(f"--step needs a run, and {out} has no config.json. Name the run with --output_dir.")
    revision = record.stored.get("model_revision")
    # With a revision to go by, the same weights may lie under another name by now.
    changes = record.changes(config, SHAPING if revision else (*SHAPING, "model.name"))
    wrong = [f"{key} is {new} and the run's is {old}" for key, (old, new) in changes.items()]
    config = with_snapshots(config)
    name = config.model.name
    if revision and not wrong:
        loading.load_model_config(name)  # which fetches what `revision` looks for
        if (ours := loading.revision(name)) != revision:
            wrong = [f"model.name is {name} at {ours} and the run's {record.config.model.name} at {revision}"]
    if wrong:
        raise UserError(f"These settings do not fit {out}: {'; '.join(wrong)}. Give the run's config and flags.")
    return config


def check_outside_run(output_dir: Path, path: Path, flag: str) -> None:
    for name in [*retention.OWN.split(), "rollouts"]:
        if path.resolve().is_relative_to((output_dir / name).resolve()):
            raise UserError(f"{flag} is {path}, and {output_dir / name} is the run's own. Name another place.")


@dataclass(frozen=True)
class SavedStep:
    """The weights after some steps, wherever the run still has them. It may be in progress, and prune them."""

    config: Config
    version: Version
    folder: Path | None = None  # of a version. With neither this nor a checkpoint, it is the start.
    checkpoint: Path | None = None

    @staticmethod
    def find(config: Config, step: int | None) -> "SavedStep":
        """Look in weights/, best_steps/, checkpoints/ and final/, in that order. None is the newest."""
        out = config.output_dir
        checkpoints = numbered(out / "checkpoints")
        folders = [*numbered(out / "weights").values(), *sorted(out.glob("best_steps/step_*"))]
        if step not in checkpoints:
            folders.append(out / "final")
        found = {0: SavedStep(config, Version())}
        for folder in folders:
            version = Version.read(folder)
            if version and (folder / ADAPTER_CONFIG).exists() == bool(config.lora.rank):  # not if it has been merged
                found.setdefault(version.number, SavedStep(config, version, folder))
        step = max(found | checkpoints) if step is None else step
        if step in found:
            return found[step]
        if step in checkpoints:
            return SavedStep(config, Progress.read(checkpoints[step]).version, checkpoint=checkpoints[step])
        raise UserError(
            f"{out} has no weights after {step} steps. It keeps: {', '.join(map(str, sorted(found | checkpoints)))}. "
            "To keep more, set weights.keep_every or checkpoint.keep_every."
        )

    def load_into(self, engine: Any) -> None:
        """Give an engine that holds the start these weights, just as the run's sampler held them."""
        if self.folder:
            _require_version(self.folder, self.version, engine.load_weights)
        elif self.checkpoint and engine.model is not None:
            read_checkpoint(self.checkpoint, engine.model)
            dtype = self._published_dtype()
            for parameter in trained_parameters(engine.model).values():
                parameter.data.copy_(parameter.data.to(dtype))
        elif self.checkpoint:  # vLLM takes only folders
            with tempfile.TemporaryDirectory(prefix="flatgrpo-step-") as temporary:
                self._write_as_published(Path(temporary))
                engine.load_weights(Path(temporary))

    def export(self, target: Path) -> None:
        """Write a model folder with its tokenizer. Adapters are merged into their base unless `lora.merge` is off."""
        check_outside_run(self.config.output_dir, target, "--export")
        if target.is_file() or listing(target):
            raise UserError(f"--export is {target}, which is already there. Name a new folder.")
        with atomic(target.resolve()) as temporary:
            self._write_as_published(temporary)
            if self.config.lora.merge and (temporary / ADAPTER_CONFIG).exists():
                export.merge_adapters(temporary)

    def _write_as_published(self, target: Path) -> None:
        """Make `target` what weights/step_N is or was."""
        config, name = self.config, self.config.model.name
        if self.folder:
            copy = partial(shutil.copytree, dst=target, ignore=shutil.ignore_patterns("best.json"))
            _require_version(self.folder, self.version, copy)
            if config.lora.rank:  # the adapters say where their base was, and another model may lie there now
                base = ModelSource(name).base().name if (target / OWN_ADAPTERS).exists() else name
                path = target / ADAPTER_CONFIG
                write_json(path, read_json(path) | {"base_model_name_or_path": portable(base)})
        elif self.checkpoint:
            # As the trainer holds it: what is saved of adapters depends on their base, and buffers stay in float32.
            dtype = self._published_dtype()
            model = loading.load_weights(name, dtype if config.lora.rank else torch.float32, config.model.quantize)
            if config.lora.rank:
                lora.add(model, config, dtype)
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
            read_checkpoint(self.checkpoint, model)
            export.export(model, target)
            add_files(target, self.version, tokenizer_files(config))
        else:
            copy_start(config, target)

    def _published_dtype(self) -> torch.dtype:
        stored = read_json(self.config.output_dir / "config.json")
        return {str(x): x for x in (torch.bfloat16, torch.float16)}.get(stored.get("compute_dtype"), torch.float32)


# Snapshots. Another run may prune its weights/ and best/ at any time, so a run that starts from one copies it to base/.


@retried
def snapshot_bases(config: Config) -> None:
    """Copy the policy's start and the teacher, if they are such models and that is still to do."""
    for name in filter(None, [config.model.name, config.loss.teacher]):
        source = Path(os.path.realpath(name))  # weights/latest may move on meanwhile
        version = Version.read(source) if source.parent.name in ("weights", "best_steps") else None
        if version is None:
            continue
        snapshot = _snapshot_folder(config.output_dir, name)
        with RunDir(config).lock("base", f"waiting for {snapshot}"):
            if not snapshot.exists():
                with atomic(snapshot) as temporary:
                    copy = partial(shutil.copytree, dst=temporary, copy_function=link_or_copy)
                    _require_version(source, version, copy)
            elif Version.read(snapshot) != version:
                log(f"{name} holds other weights now. This run goes on with those that it began with, in {snapshot}.")


def with_snapshots(config: Config) -> Config:
    """The settings to load models by: with the run's copies in place of the names that were given."""
    config = migrate.as_begun(config).model_copy(deep=True)
    for section, key in ((config.model, "name"), (config.loss, "teacher")):
        snapshot = _snapshot_folder(config.output_dir, getattr(section, key))
        if snapshot.is_dir():
            setattr(section, key, str(snapshot))
    return config


def _snapshot_folder(output_dir: Path, name: str) -> Path:
    return output_dir / "base" / f"{Path(name).name}-{zlib.crc32(os.fsencode(name)):08x}"
