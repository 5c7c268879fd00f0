"""Hand weights from the trainer to the samplers: publish a version, prune old ones, load the newest in place."""

import copy
import json
import os
import re
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

import models
from utils import UserError, atomic, log, step_name, wait_for

VERSION_FILE = "version.json"


@dataclass(frozen=True)
class Version:
    number: int = 0  # updates so far; 0 is the base model
    id: str = "base"  # unique to one publication


def tokenizer_files(model_name: str) -> dict[Path, bytes]:
    """The tokenizer, serialised once so that each version can carry it cheaply. Training itself needs none."""
    try:
        tokenizer = models.load_tokenizer(model_name)
    except UserError:
        log(f"trainer: no tokenizer loads from {model_name}, so the saved weights will have none")
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def save(model: PreTrainedModel, folder: Path, dtype: torch.dtype, files: dict[Path, bytes]) -> None:
    """Write an HF model folder in `dtype`, with `files` in it. It appears whole or not at all."""
    cast = {parameter: parameter.detach().to("cpu", dtype) for parameter in model.parameters()}  # tied stay tied
    state = {name: cast.get(tensor, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    with atomic(folder) as temporary:
        # `save_pretrained` refuses some generation defaults that `from_pretrained` takes, so we write those ourselves.
        defaults, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.save_pretrained(temporary, state_dict=state)
        finally:
            model.generation_config = defaults
        defaults.to_json_file(temporary / "generation_config.json")
        config = copy.deepcopy(model.config)
        config.dtype = dtype  # `save_pretrained` recorded the master weights' type
        config.save_pretrained(temporary)
        for name, content in files.items():
            (temporary / name).parent.mkdir(exist_ok=True)
            (temporary / name).write_bytes(content)


def publish(
    model: PreTrainedModel, output_dir: Path, number: int, dtype: torch.dtype, files: dict[Path, bytes]
) -> None:
    """Write weights/step_N, then point weights/latest at it."""
    version = json.dumps({"number": number, "id": uuid.uuid4().hex}).encode()
    save(model, output_dir / "weights" / step_name(number), dtype, files | {Path(VERSION_FILE): version})
    with atomic(output_dir / "weights" / "latest") as link:
        link.symlink_to(step_name(number), target_is_directory=True)


def prune(output_dir: Path, keep_last: int) -> None:
    """Delete all but the newest versions. What cannot be deleted is logged, and tried again at the next call."""
    root = output_dir / "weights"
    versions = sorted((int(match[1]), root / match[0]) for name in os.listdir(root) if (match := _numbered(name)))
    for folder in [*root.glob(".*.old"), *(folder for _, folder in versions[:-keep_last])]:
        try:
            # Out of sight first: a half-deleted version must never be found under its name.
            shutil.rmtree(folder if folder.suffix == ".old" else folder.rename(root / f".{folder.name}.old"))
        except OSError as error:
            log(f"trainer: could not delete {folder}: {error}")


def update(model: PreTrainedModel, output_dir: Path, current: Version) -> Version:
    """Copy the newest published weights into `model`, if they are newer than `current`."""
    while (number := newest(output_dir)) > current.number:
        folder = output_dir / "weights" / step_name(number)
        try:
            stored = json.loads((folder / VERSION_FILE).read_text())
            # `from_pretrained` maps the file into memory, and knows how stored names map to this version's modules.
            source = AutoModelForCausalLM.from_pretrained(
                folder, dtype=model.dtype, use_safetensors=True, local_files_only=True, trust_remote_code=False
            )
        except Exception:
            if folder.exists() or newest(output_dir) == number:
                raise
            continue  # pruned while we read it, so there is a newer one
        model.load_state_dict(source.state_dict())
        return Version(number, stored["id"])
    return current


def newest(output_dir: Path) -> int:
    link = output_dir / "weights" / "latest"
    return int(os.readlink(link).removeprefix("step_")) if link.is_symlink() else 0


def wait_for_version(output_dir: Path, number: int) -> None:
    message = f"sampler: waiting for {output_dir / 'weights' / step_name(max(number, 0))}"
    wait_for(lambda: newest(output_dir) >= number or None, message, quiet_seconds=30)


def _numbered(name: str) -> re.Match[str] | None:
    return re.fullmatch(r"step_(\d+)", name)
