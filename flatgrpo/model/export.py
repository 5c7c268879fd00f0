"""The folder that `save_pretrained` writes, made a file at a time and without touching the model.

So ranks can share out the files, and a thread can write them while the model runs. A pass in bfloat16, or a sharded
one, swaps the model's parameters for a while: take the `layout` between passes, and then use only that.
"""

import copy
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from flatgrpo.model import lora, stacking
from flatgrpo.model.leftovers import INDEX, SINGLE

LARGE = 5 * 10**9  # bytes, above which a model is always written by layers
Tensors = dict[str, Tensor]  # by their names in the model
Written = dict[str, dict[str, int]]  # for each file, the stored tensors' names and bytes


@dataclass(frozen=True)
class Layout:
    model: Any  # a shallow copy, with the config that is to be saved
    dtype: torch.dtype  # of the saved parameters
    files: dict[str, Tensors]  # the model's own tensors, so always the present values

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if isinstance(tensor, nn.Parameter) else tensor.dtype


def layout(model: Any, dtype: torch.dtype, by_layers: bool = False) -> Layout:
    """Which tensors go into which file: the adapters, or else the weights with one name for each tied matrix."""
    still = copy.copy(model)
    if lora.has_adapters(model):
        adapters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        return Layout(still, dtype, {lora.WEIGHTS_FILE: adapters})

    state = model.state_dict(keep_vars=True)
    still.get_parameter = state.__getitem__  # some conversions ask for a shape
    still.config = config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
    if getattr(model, "asked_for_router_logits", False):
        config.get_text_config().output_router_logits = True
    if every := getattr(model, "asked_to_rescale_every", 0):
        config.rescale_every = every

    stand_ins = {tensor: torch.zeros(1) for tensor in state.values()}  # ties are found by address, and shards have none
    named = {name: stand_ins[x] for name, x in state.items() if name not in (model._keys_to_ignore_on_save or ())}
    kept = {name: state[name] for name in remove_tied_weights_from_state_dict(named, model)}
    if not by_layers and sum(tensor.numel() for tensor in kept.values()) * dtype.itemsize <= LARGE:
        return Layout(still, dtype, {SINGLE: kept})
    parts = _layers(model, kept)
    return Layout(still, dtype, {f"model-{n:05d}-of-{len(parts):05d}.safetensors": x for n, x in enumerate(parts, 1)})


def _layers(model: Any, tensors: Tensors) -> list[Tensors]:
    """Each numbered layer, the embedding, the output layer, and the rest. Parts of one stored tensor stay together."""
    rules = getattr(model, "_weight_conversions", None) or []
    joining: list[Any] = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightConverter)]
    large = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    parts: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer = re.match(r".*?\.\d+\.", rename_source_key(name, [], joining)[0])
        parts[layer[0] if layer else name if tensor in large else ""][name] = tensor
    return list(parts.values())


def write_file(layout: Layout, file: str, whole: Tensors, folder: Path) -> Written:
    """One of the layout's files, from the whole values of its tensors."""
    if lora.has_adapters(layout.model):
        lora.save_named(layout.model, whole, folder)
        return {}
    stored = {name: tensor.contiguous() for name, tensor in revert_weight_conversion(layout.model, whole).items()}
    save_file(stored, folder / file, {"format": "pt"})
    return {file: {name: tensor.nbytes for name, tensor in stored.items()}}


def write_files(layout: Layout, values: dict[Any, Tensor], folder: Path) -> Written:
    """All of them, with `values` in place of the model's parameters."""
    folder.mkdir(parents=True, exist_ok=True)
    written: Written = {}
    for file, tensors in layout.files.items():
        written |= write_file(layout, file, {name: values.get(x, x).detach() for name, x in tensors.items()}, folder)
    return written


def complete(layout: Layout, written: Written, folder: Path) -> None:
    """Make a model's folder, or peft's, of the layout's files."""
    if lora.has_adapters(model := layout.model):
        stacking.stack(model, folder)
        return
    model.config.save_pretrained(folder)
    # Its `save_pretrained` refuses some generation defaults that `from_pretrained` takes.
    model.generation_config.to_json_file(folder / "generation_config.json")
    if SINGLE not in written:
        size = sum(sum(sizes.values()) for sizes in written.values())
        index = {"metadata": {"total_size": size}, "weight_map": {x: file for file in written for x in written[file]}}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
