"""Hand weights from the trainer to the samplers: make a version of the written tensors, and load one in place."""

import json
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import remove
from flatgrpo.model import (
    embeddings,
    export as saving,
    leftovers,
    lineage,
    loading as models,
    lora,
    processors,
    textual,
)
from flatgrpo.model.export import Layout, Written
from flatgrpo.runs import storage, versions
from flatgrpo.runs.versions import Version

Values = dict[nn.Parameter, Tensor]  # keyed by parameter, so that tied weights stay tied
MODEL_FILES = ("config.json", "generation_config.json", lineage.CONFIG_FILE, "*.safetensors", leftovers.INDEX)


def tokenizer_files(config: Config) -> dict[Path, bytes]:
    """The tokenizer and the processor, serialised once so that each version can carry them cheaply."""
    files = {
        Path(name): data for name, data in processors.files(config.model.name, config.model.processor_kwargs).items()
    }
    try:
        tokenizer = models.load_chat_tokenizer(config)
    except UserError as error:
        log(f"trainer: the saved weights will have no tokenizer. {error}")
        return files
    for path in files.keys() & map(Path, models.TEMPLATE_FILES) if config.chat.template else ():
        if "chat_template" in (settings := json.loads(files[path])):  # a processor would take it before the tokenizer's
            files[path] = json.dumps(settings | {"chat_template": tokenizer.chat_template}).encode()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return files | {
            path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
        }


def write(model: PreTrainedModel, values: Values, folder: Path, version: Version, files: dict[Path, bytes]) -> None:
    """Write an HF model folder, or a peft adapter folder, with `files` in it. For weights that one process holds."""
    layout = saving.layout(model, next(iter(values.values())).dtype)
    complete(layout, saving.write_files(layout, values, folder), folder, version, files)


def complete(layout: Layout, written: Written, folder: Path, version: Version, files: dict[Path, bytes]) -> None:
    """Add all the rest to a folder that has the layout's tensors."""
    saving.complete(layout, written, folder)
    _add_files(folder, version, files)


def _add_files(folder: Path, version: Version, files: dict[Path, bytes]) -> None:
    for name, content in (files | {Path(versions.FILE): json.dumps(asdict(version)).encode()}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def is_history(version: Version, config: Config) -> bool:
    """Flushing to disk is slow, and a resume publishes again. So only these versions are flushed."""
    return config.weights.keep_every > 0 and version.number % config.weights.keep_every == 0


def announce(version: Version, config: Config) -> None:
    """Point weights/latest at a version that has been written, and delete old ones."""
    settings = config.weights
    versions.point_latest(config.output_dir, version.number)
    # After a resume, rollouts that were waiting can take the trainer past weights that may yet prove the best.
    spare = versions.being_evaluated(config.output_dir) if config.eval.keep_best else ()
    storage.prune(config.output_dir / "weights", version.number - settings.keep_last + 1, settings.keep_every, spare)


def finish(
    layout: Layout,
    written: Written,
    tied: Values,
    folder: Path,
    version: Version,
    files: dict[Path, bytes],
    config: Config,
) -> None:
    """Like `complete`, for what becomes final/. `tied` has at least the whole values of the tied weights."""
    model = layout.model
    if config.lora.rank and config.lora.merge:
        model = lora.merged(models.load_weights(config.model.name, torch.float32, config.model.quantize), folder)
        remove(folder)
        write(model, {parameter: parameter.detach() for parameter in model.parameters()}, folder, version, files)
    else:
        complete(layout, written, folder, version, files)
    if not lora.has_adapters(model):
        leftovers.restore(model, tied, lineage.trace(config.model.name)[0], folder)


def copy_start(config: Config, folder: Path) -> None:
    """Version 0, which nobody publishes. No hard links: the files are the user's, who may write to them."""
    base, adapters = lineage.trace(config.model.name)
    settings = lineage.find(adapters[-1], lineage.CONFIG_FILE) if adapters else lineage.find(base, "config.json")
    if settings is None:
        raise UserError(f"{config.model.name} is gone, and eval.keep_best needs a copy of it. Put it back.")
    folder.mkdir()
    for path in (path for pattern in MODEL_FILES for path in settings.parent.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    _add_files(folder, Version(), tokenizer_files(config))


def write_merged(adapters: Path, folder: Path, config: Config) -> None:
    """A version's adapters as a whole model in float32, like final/."""
    model = models.load_weights(str(adapters), torch.float32)
    values: Values = {parameter: parameter.detach() for parameter in model.parameters()}
    write(model, values, folder, versions.read(adapters) or Version(), tokenizer_files(config))
    leftovers.restore(model, values, lineage.trace(config.model.name)[0], folder)


def load(model: PreTrainedModel, version: Version, config: Config) -> bool:
    """Copy a published version into `model`. False if it was pruned or abandoned meanwhile: the model may then hold
    anything, until a newer version is loaded.
    """
    folder = versions.folder(config.output_dir, version.number)
    if version.number == 0:  # the trainer has gone back to the start
        if config.lora.rank:
            for parameter in lora.trained(model):
                parameter.data.zero_()
        else:
            model.load_state_dict(models.load_weights(config.model.name, model.dtype).state_dict())
        return True
    try:
        if config.lora.rank:
            lora.load(model, folder)
        else:
            # `from_pretrained` maps the file into memory, and knows how stored names map to this version's modules.
            options = {"use_safetensors": True, "local_files_only": True, "trust_remote_code": False}
            stored = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            source = models.auto_class(stored).from_pretrained(folder, dtype=model.dtype, **options)
            if not embeddings.tied(source):
                embeddings.untie(model)  # the trainer's two matrices may have been equal in our type at the start
            with textual.fitting(model, state := source.state_dict()) as fitted:
                fitted.load_state_dict(state)
    except Exception:
        if versions.read(folder) == version:
            raise
        return False
    return versions.read(folder) == version
