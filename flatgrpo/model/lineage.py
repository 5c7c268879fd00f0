"""What a model's name stands for: a whole model, or peft adapters on a base, which may be adapters in turn."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers.utils import cached_file

from flatgrpo.errors import UserError, brief

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class Source:
    """A folder, or a repository of the hub."""

    name: str
    revision: str | None = None
    named_in: Path | None = None  # the adapter's file that has it as its base


def trace(name: str) -> tuple[Source, list[Source]]:
    """The whole model under `name`, and the adapters on it in the order in which they apply."""
    source, adapters, seen = Source(name), [], set()
    while path := find(source, CONFIG_FILE):
        way_out = "Set its base_model_name_or_path to the model that the adapters were trained on."
        try:
            settings = dict(json.loads(path.read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot read {path} ({brief(error)}). Save the adapters again.") from None
        if not (isinstance(base := settings.get("base_model_name_or_path"), str) and base):
            raise UserError(f"{path} names no base. {way_out}")
        if (place := path.parent.resolve()) in seen:
            raise UserError(f"{path} is its own base. {way_out}")
        seen.add(place)
        adapters.append(source)
        source = Source(base, settings.get("revision"), path)
    return source, adapters[::-1]


def find(source: Source, file: str) -> Path | None:
    """One of its files, downloaded if need be."""
    if Path(source.name).is_dir():
        return path if (path := Path(source.name) / file).is_file() else None
    try:
        return Path(found) if (found := cached_file(source.name, file, revision=source.revision)) else None
    except (OSError, ValueError):  # if there is no such model at all, loading it says so
        return None


def folder(adapter: Source) -> Path:
    """Where an adapter's settings and weights lie on this machine."""
    if not (path := find(adapter, WEIGHTS_FILE)):  # peft would unpickle a .bin file
        raise UserError(f"{adapter.name} has no {WEIGHTS_FILE}. Save the adapters as safetensors.")
    return path.parent


def tokenizer_source(name: str) -> Source:
    """The last adapter that has tokenizer files, or else the whole model."""
    base, adapters = trace(name)
    return next((source for source in adapters[::-1] if any(find(source, file) for file in TOKENIZER_FILES)), base)
