"""What a model's name stands for: a whole model, or peft adapters on a base, which may be adapters in turn."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from flatgrpo.errors import UserError, brief

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
NAME_A_MODEL = "Set model.name to the hub name or folder of a causal language model with safetensors weights."


@dataclass(frozen=True)
class ModelSource:
    """A folder, or a repository of the hub."""

    name: str
    revision: str | None = None
    way_out: str = NAME_A_MODEL  # what to tell the user if it cannot be loaded

    def find(self, file: str, local_files_only: bool = False) -> Path | None:
        """One of its files, downloaded if need be."""
        if Path(self.name).is_dir():
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            cached = cached_file(self.name, file, revision=self.revision, local_files_only=local_files_only)
        except (OSError, ValueError):  # if there is no such model at all, loading it says so
            return None
        return Path(cached) if cached else None

    def load(self, auto_class: Any, **kwargs: Any) -> Any:
        """`from_pretrained`, which never runs a model's own code."""
        transformers.logging.disable_progress_bar()
        try:
            return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **kwargs)
        except (OSError, ValueError) as error:
            raise UserError(f'Cannot load "{self.name}" ({brief(error)}). {self.way_out}') from None

    def chain(self) -> list["ModelSource"]:
        """The whole model underneath, and then the adapters on it in the order in which they apply."""
        chain, seen = [self], set()
        while path := chain[0].find(ADAPTER_CONFIG):
            way_out = f"Set base_model_name_or_path in {path} to the hub name or absolute path of the base."
            settings = read_settings(path, "Save the adapters again.")
            base = settings.get("base_model_name_or_path")
            if not base or not isinstance(base, str):
                raise UserError(f"{path} names no base. {way_out}")
            if path.parent.resolve() in seen:
                raise UserError(f"{path} is its own base. {way_out}")
            seen.add(path.parent.resolve())
            chain.insert(0, ModelSource(base, settings.get("revision"), way_out))
        return chain

    def base(self) -> "ModelSource":
        return self.chain()[0]

    def last_with(self, *files: str) -> "ModelSource | None":
        """The topmost of the chain that has any of these files."""
        return next((source for source in reversed(self.chain()) if any(map(source.find, files))), None)

    def tokenizer_source(self) -> "ModelSource":
        return self.last_with(*TOKENIZER_FILES) or self.base()


def read_settings(path: Path, way_out: str) -> dict[str, Any]:
    """A JSON file of a model's folder."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path} ({brief(error)}). {way_out}") from None


def portable(name: str) -> str:
    """A model's name that means the same in any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name
