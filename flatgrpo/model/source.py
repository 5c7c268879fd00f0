"""Read a stored model: what its name stands for (`ModelSource`), and its tensors (`WeightFiles`).

Files often name a tensor otherwise than the model does, and transformers fuses or splits some as it loads them.
`WeightFiles` applies the library's own rules to one tensor at a time. Samplers read each new version with it, sharded
ranks read their rows, and the exporter learns from it what transformers left out.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from flatgrpo.errors import UserError, brief
from flatgrpo.files import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OWN_ADAPTERS = "own_adapters.safetensors"  # a run's adapters alone, where ADAPTER_WEIGHTS has earlier ones too
PEFT_PREFIX = "base_model.model."  # of the names in peft's files


@dataclass(frozen=True)
class ModelSource:
    """A folder or a repository of the hub. It holds a whole model, or peft adapters on a base that may be adapters."""

    name: str
    revision: str | None = None
    # What to tell the user if it cannot be loaded.
    way_out: str = "Set model.name to the hub name or folder of a causal language model with safetensors weights."

    def find(self, *files: str, **options: bool) -> Path | None:
        """The first of these files that it has, downloaded if need be. `options` go to transformers' `cached_file`."""
        for file in files:
            if (path := Path(self.name, file)).is_file():
                return path
            with suppress(OSError, ValueError):  # if there is no such model at all, loading it says so
                if cached := transformers.utils.cached_file(self.name, file, revision=self.revision, **options):
                    return Path(cached)
        return None

    def load(self, auto_class: Any, **options: Any) -> Any:
        """`from_pretrained`, which never runs a model's own code."""
        transformers.logging.disable_progress_bar()
        try:
            return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise UserError(f'Cannot load "{self.name}" ({brief(error)}). {self.way_out}') from None

    def chain(self) -> list["ModelSource"]:
        """The whole model underneath, and then the adapters on it in the order in which they apply."""
        chain = [self]
        while path := chain[0].find(ADAPTER_CONFIG):
            way_out = f"Set base_model_name_or_path in {path} to the hub name or absolute path of the base."
            match read_json(path, "Save the adapters again."):
                case {"base_model_name_or_path": str(name), **settings} if name:
                    revision: Any = settings.get("revision")
                    base = ModelSource(name, revision, way_out)
                case _:
                    raise UserError(f"{path} names no base. {way_out}")
            if base in chain:
                raise UserError(f"{path} is its own base. {way_out}")
            chain.insert(0, base)
        return chain

    def base(self) -> "ModelSource":
        return self.chain()[0]

    def last_with(self, *files: str) -> "ModelSource | None":
        """The topmost of the chain that has any of these files."""
        return next((source for source in reversed(self.chain()) if source.find(*files)), None)

    def tokenizer_source(self) -> "ModelSource":
        found = self.last_with("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
        return found or self.base()


def portable(name: str) -> str:
    """A model's name that means the same in any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


class WeightFiles:
    """The safetensors files of `source`, by the names of `model`. For a model with adapters, those of the adapters.

    A *key* is a name in the files, and a *name* is one in the model's state dict.
    """

    def __init__(self, source: ModelSource, model: PreTrainedModel) -> None:
        self.model, self.state = model, model.state_dict()
        if has_adapters(model):
            files, rules = [source.find(OWN_ADAPTERS, ADAPTER_WEIGHTS)], []
        else:
            files, rules = [source.find(WEIGHTS, INDEX)], get_model_conversion_mapping(model)
        if files[0] and files[0].name == INDEX:
            files = [source.find(file) for file in set(read_json(files[0], source.way_out)["weight_map"].values())]
        self.open = cache(partial(safe_open, framework="pt"))  # maps a file into memory, where pruning cannot take it
        self.paths = {key: path for path in files if path for key in self.open(path).keys()}  # noqa: SIM118
        self.unused: list[str] = []  # the keys that the model has no place for
        self.keys: dict[str, dict] = defaultdict(dict)  # a name's keys, each with the converter's pattern that it fits

        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        split = set()
        for key, remapped in remap_keys(model, sorted(self.paths, key=dot_natural_key)).items():  # expert 2 before 10
            remapped = re.sub(r"\.lora_[AB]\.", r"\g<0>default.", remapped)  # peft's files leave out the adapter's name
            name, pattern = rename_source_key(remapped, renamings, converters, model.base_model_prefix, self.state)
            if name in self.state:
                self.keys[name][key] = pattern
                if pattern and len(self.converters[pattern].target_patterns) > 1:
                    split.add(name)
            elif remapped in self.state:
                self.keys[remapped][key] = None
            else:
                self.unused.append(key)

        # Each name, and the one under which its keys are listed. They differ where a stored tensor is split: the rules
        # name only its first part, and a dry run gives the others.
        self.names = {name: name for name in self.keys}
        self.names |= {part: name for name in split for part in self._convert(name, "meta")}

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A tensor that has to be converted is made on `device`. Any other is what `read_key` gives."""
        tensor = self._convert(self.names[name], device)[name]
        return tensor[0] if isinstance(tensor, list) else tensor

    def read_key(self, key: str) -> Tensor:
        """A tensor in its stored type. It is a mapping of its file, so only the rows that are used get read."""
        return self.open(self.paths[key]).get_tensor(key)

    def _convert(self, name: str, device: torch.device | str) -> dict[str, Any]:
        """`name`, and whatever else is split from the same stored tensor."""
        converter = None
        for key, pattern in self.keys[name].items():
            if not pattern:
                return {name: self.read_key(key)}
            converter = converter or copy.deepcopy(self.converters[pattern])
            tensor: Any = self.read_key(key).to(device, self.state[name].dtype)
            converter.add_tensor(name, key, pattern, tensor)
        assert converter
        return converter.convert(name, model=self.model, config=self.model.config)


def remap_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """What each key of a file is called in `model`, apart from transformers' own renamings.

    It loses peft's prefix. And it may have been saved from the language model of a multimodal checkpoint alone:
    AutoModelForCausalLM opens Qwen3.5, Llama 4 and others without their vision tower, and has model.layers.0 for the
    whole model's model.language_model.layers.0.
    """
    names = {key: key.removeprefix(PEFT_PREFIX) for key in keys}
    causal_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model))
    if isinstance(model, causal_class):
        return names
    embedding, output = embedding_names(model)
    decoder = embedding.rpartition(".")[0]
    parts = "|".join({name.partition(".")[0] for name in model.get_submodule(decoder).state_dict()})
    in_decoder = re.compile(rf"^model(?=\.({parts})\b)")
    return {key: re.sub(r"^lm_head\b", output, in_decoder.sub(decoder, name)) for key, name in names.items()}


# Which of a model's tensors a file holds depends on what is trained and what is tied.


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def embedding_names(model: PreTrainedModel) -> tuple[str, str]:
    """The names of the embedding and of the output layer."""
    name_of = {module: name for name, module in model.named_modules()}
    return name_of[model.get_input_embeddings()], name_of[model.get_output_embeddings()]


def embedding_weights(model: Any) -> set[nn.Parameter]:
    """The matrices of the embedding and of the output layer, which are one if they are tied."""
    return {model.get_input_embeddings().weight, model.get_output_embeddings().weight}


def is_tied(model: PreTrainedModel) -> bool:
    return len(embedding_weights(model)) == 1


def untie(model: PreTrainedModel) -> None:
    """Give the output layer a matrix of its own, and say so in the config, or transformers would tie them again."""
    if is_tied(model):
        layer = model.get_output_embeddings()
        layer.weight = copy.deepcopy(layer.weight)
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
    model.all_tied_weights_keys.pop(f"{embedding_names(model)[1]}.weight", None)
