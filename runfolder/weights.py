"""Hand weights from the trainer to the samplers: publish a version, and load one in place."""

import copy
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from config import Config
from modeling import lora, models
from prompting import chat
from runfolder import storage, versions
from runfolder.versions import Version
from support.utils import UserError, atomic, log, remove
from trainer import sharding

Values = dict[nn.Parameter, Tensor]  # keyed by parameter, so that tied weights stay tied


def tokenizer_files(config: Config) -> dict[Path, bytes]:
    """The tokenizer, serialised once so that each version can carry it cheaply. Training itself needs none."""
    try:
        tokenizer = chat.load_tokenizer(config)
    except UserError as error:
        log(f"trainer: the saved weights will have no tokenizer. {error}")
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def gather(model: PreTrainedModel, dtype: torch.dtype, rank: int) -> Values:
    """The weights or adapters, whole and on rank zero's CPU. Other ranks help with one at a time, and keep none."""
    values = {}
    for parameter in lora.adapters(model).values() if lora.has_adapters(model) else model.parameters():
        value = sharding.whole(parameter.detach().to(dtype))
        if rank == 0:
            values[parameter] = value.cpu()
    return values


def write(model: PreTrainedModel, values: Values, folder: Path, version: Version, files: dict[Path, bytes]) -> None:
    """Write an HF model folder, or a peft adapter folder, with `files` in it."""
    if lora.has_adapters(model):
        lora.save(model, values, folder)
    else:
        tensors = model.state_dict(keep_vars=True)
        state = {name: values.get(tensor, tensor) for name, tensor in tensors.items()}
        # `save_pretrained` refuses some generation defaults that `from_pretrained` takes, so we write those ourselves.
        defaults, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.save_pretrained(folder, state_dict=state)
        finally:
            model.generation_config = defaults
        defaults.to_json_file(folder / "generation_config.json")
        config = copy.deepcopy(model.config)
        config.dtype = next(iter(values.values())).dtype  # `save_pretrained` recorded the master weights' type
        config.save_pretrained(folder)
    for name, content in (files | {Path(versions.FILE): json.dumps(asdict(version)).encode()}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def publish(
    model: PreTrainedModel, version: Version, dtype: torch.dtype, files: dict[Path, bytes], config: Config, rank: int
) -> None:
    """Write weights/step_N, point weights/latest at it, and delete old versions. Every rank must call it."""
    values, settings = gather(model, dtype, rank), config.weights
    if rank == 0:
        # Flushing to disk is slow, and a resume publishes again. So only what is kept as history is flushed.
        history = settings.keep_every > 0 and version.number % settings.keep_every == 0
        with atomic(versions.folder(config.output_dir, version.number), durable=history) as temporary:
            write(model, values, temporary, version, files)
        versions.point_latest(config.output_dir, version.number)
        storage.prune(config.output_dir / "weights", version.number - settings.keep_last + 1, settings.keep_every)


def write_final(model: PreTrainedModel, version: Version, files: dict[Path, bytes], config: Config, rank: int) -> None:
    """Write final/ in float32. Every rank must call it."""
    values = gather(model, torch.float32, rank)
    if rank == 0:
        with atomic(config.output_dir / "final") as temporary:
            write(model, values, temporary, version, files)
            if config.lora.rank and config.lora.merge:
                whole = lora.merged(models.load_weights(config.model.name, torch.float32), temporary)
                remove(temporary)
                write(whole, gather(whole, torch.float32, rank), temporary, version, files)


def load(model: PreTrainedModel, version: Version, config: Config) -> bool:
    """Copy a published version into `model`. False if it was pruned or abandoned meanwhile: the model may then hold
    anything, until a newer version is loaded.
    """
    folder = versions.folder(config.output_dir, version.number)
    if version.number == 0:  # the trainer has gone back to the start
        if config.lora.rank:
            for parameter in lora.adapters(model).values():
                parameter.data.zero_()
        else:
            model.load_state_dict(models.load_weights(config.model.name, model.dtype).state_dict())
        return True
    try:
        if config.lora.rank:
            lora.load(model, folder)
        else:
            # `from_pretrained` maps the file into memory, and knows how stored names map to this version's modules.
            source = AutoModelForCausalLM.from_pretrained(
                folder, dtype=model.dtype, use_safetensors=True, local_files_only=True, trust_remote_code=False
            )
            model.load_state_dict(source.state_dict())
    except Exception:
        if versions.read(folder) == version:
            raise
        return False
    return versions.read(folder) == version
