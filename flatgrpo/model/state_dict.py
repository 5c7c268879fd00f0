"""A model's tensors by name: which are trained, which are tied, and how to read them from safetensors files.

Files often name a tensor otherwise than the model does, and transformers fuses or splits some as it loads them.
`WeightFiles` applies the library's own rules to one tensor at a time. Samplers read each new version with it, sharded
ranks read their rows, and the exporter learns from it what transformers left out.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from flatgrpo.model import vision
from flatgrpo.model.source import ADAPTER_WEIGHTS, ModelSource

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OWN_ADAPTERS = "own_adapters.safetensors"  # a run's adapters alone, where ADAPTER_WEIGHTS has earlier ones too
PEFT_PREFIX = "base_model.model."  # of the names in peft's files
ALL_ROWS = slice(None)


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def embedding_names(model: PreTrainedModel) -> tuple[str, str]:
    """The names of the embedding and of the output layer."""
    name_of = {module: name for name, module in model.named_modules()}
    return name_of[model.get_input_embeddings()], name_of[model.get_output_embeddings()]


def is_tied(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def untie(model: PreTrainedModel) -> None:
    """Give the output layer a matrix of its own, and say so in the config, or transformers would tie them again."""
    if is_tied(model):
        layer = model.get_output_embeddings()
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
    model.all_tied_weights_keys.pop(f"{embedding_names(model)[1]}.weight", None)


def untie_if_both_stored(model: PreTrainedModel, stored_names: Collection[str]) -> None:
    """The trainer may hold two matrices that were equal in our compute type at the start, and so tied here."""
    if all(f"{layer}.weight" in stored_names for layer in embedding_names(model)):
        untie(model)


def remap_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """What each key of a file is called in `model`, apart from transformers' own renamings.

    It loses peft's prefix. And it may have been saved from the language model of a multimodal checkpoint alone:
    AutoModelForCausalLM opens Qwen3.5, Llama 4 and others without their vision tower, and has model.layers.0 for the
    whole model's model.language_model.layers.0.
    """
    names = {key: key.removeprefix(PEFT_PREFIX) for key in keys}
    causal_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if not vision.takes_images(model.config) or causal_class is None or isinstance(model, causal_class):
        return names
    embedding, output = embedding_names(model)
    decoder = embedding.rpartition(".")[0]
    parts = "|".join({name.partition(".")[0] for name in model.get_submodule(decoder).state_dict()})
    in_decoder = re.compile(rf"^model(?=\.({parts})\b)")
    return {key: re.sub(r"^lm_head\b", output, in_decoder.sub(decoder, name)) for key, name in names.items()}


def lacking(model: PreTrainedModel, stored_names: Collection[str]) -> set[str]:
    """The trained parameters that are not stored. A whole vision tower may be absent: it was frozen then."""
    state = model.state_dict(keep_vars=True)
    stored = {state.get(name) for name in stored_names}  # of tied names, one is enough
    absent = {name: parameter for name, parameter in trained_parameters(model).items() if parameter not in stored}
    return set() if {*absent.values()} == vision.tower_parameters(model) else set(absent)


class WeightFiles:
    """The safetensors files of `source`, by the names of `model`. For a model with adapters, those of the adapters.

    A *key* is a name in the files, and a *name* is one in the model's state dict.
    """

    def __init__(self, source: ModelSource, model: PreTrainedModel) -> None:
        self.model = model
        self.state = model.state_dict()
        self.open = cache(partial(safe_open, framework="pt"))  # maps a file into memory, where pruning cannot take it
        self.paths = {key: path for path in _files(source, model) if path for key in self.open(path).keys()}  # noqa: SIM118
        self.unused: list[str] = []  # the keys that the model has no place for
        self.keys: dict[str, dict[str, Any]] = defaultdict(dict)  # a name's keys, and the pattern that each matched

        rules = [] if has_adapters(model) else get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        split = set()
        for key, remapped in remap_keys(model, sorted(self.paths, key=dot_natural_key)).items():  # expert 2 before 10
            remapped = re.sub(r"\.lora_[AB]\.", r"\g<0>default.", remapped)  # peft's files leave out the adapter's name
            name, pattern = rename_source_key(remapped, renamings, converters, model.base_model_prefix, self.state)
            if name not in self.state:
                name, pattern = remapped, None
            if name not in self.state:
                self.unused.append(key)
                continue
            self.keys[name][key] = pattern
            if pattern and len(self.converters[pattern].target_patterns) > 1:
                split.add(name)

        # The rules name only the first part of a tensor that is split. A dry run gives the others.
        self.names = {name: name for name in self.keys}
        self.names |= {part: name for name in split for part in self._convert(name, "meta")}

    def read(self, name: str, rows: slice = ALL_ROWS, device: torch.device | str = "cpu") -> Tensor:
        """Some rows of a tensor, in the model's type. Unless it has to be converted, no others are read."""
        key, pattern = next(iter(self.keys[self.names[name]].items()))
        tensor = self._convert(self.names[name], device)[name] if pattern else self.read_key(key)
        return take_rows(tensor[0] if isinstance(tensor, list) else tensor, rows, device).to(self.state[name].dtype)

    def read_key(self, key: str) -> Tensor:
        """A tensor just as it is stored, which is a mapping of its file."""
        return self.open(self.paths[key]).get_tensor(key)

    def _convert(self, name: str, device: torch.device | str) -> dict[str, Any]:
        """`name`, and whatever else is split from the same stored tensor."""
        keys = self.keys[name]
        converter = copy.deepcopy(self.converters[next(iter(keys.values()))])
        for key, pattern in keys.items():
            converter.add_tensor(name, key, pattern, self.read_key(key).to(device, self.state[name].dtype))
        return converter.convert(name, model=self.model, config=self.model.config)


def take_rows(tensor: Tensor, rows: slice, device: torch.device | str) -> Tensor:
    return (tensor[rows] if tensor.ndim else tensor).to(device)


def _files(source: ModelSource, model: PreTrainedModel) -> list[Path | None]:
    if has_adapters(model):
        return [source.find(OWN_ADAPTERS) or source.find(ADAPTER_WEIGHTS)]
    index = source.find(INDEX) if source.find(WEIGHTS) is None else None
    names = set(json.loads(index.read_text())["weight_map"].values()) if index else [WEIGHTS]
    return [source.find(name) for name in names]
