"""A model whose weights stay in their files until someone asks for them, whole or some rows.

transformers loads it on the meta device, which checks names and shapes and reads no weight. Each parameter then becomes
a placeholder: the right shape, type and device over a single NaN. peft can add adapters to that as to any model.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from flatgrpo.model import embeddings, leftovers, lineage, loading as models

Read = Callable[[slice, torch.device], Tensor]  # some rows of one tensor, on a device
Absent = dict[nn.Parameter, Read]  # how to get what each placeholder stands for
ALL, META = slice(None), torch.device("meta")


def open_model(name: str, dtype: torch.dtype, device: torch.device) -> tuple[PreTrainedModel, Absent, str | None]:
    """`models.load_weights` with placeholders. Last comes why the weights had to be loaded whole, if they had."""
    nan = torch.tensor(torch.nan, device=device)
    device = nan.device  # `to("cpu:0")` would copy what is on "cpu"
    try:
        (model, reads), obstacle = _from_files(name, dtype, device), None
    except NotImplementedError as error:
        model, obstacle = models.load_weights(name, dtype), str(error)
        reads = {key: partial(_held, parameter.detach()) for key, parameter in model.named_parameters()}
    placeholders = {p: nn.Parameter(nan.to(p.dtype).expand(p.shape), False) for p in model.parameters()}
    absent = {placeholders[parameter]: reads[key] for key, parameter in model.named_parameters()}
    _replace(model.modules(), placeholders)
    return model.to(device), absent, obstacle  # which moves the buffers


def _held(tensor: Tensor, rows: slice, device: torch.device) -> Tensor:
    return (tensor if rows == ALL else tensor[rows]).to(device)  # a buffer may have no axis


def _from_files(name: str, dtype: torch.dtype, device: torch.device) -> tuple[PreTrainedModel, dict[str, Read]]:
    """A model with real buffers and with parameters on the meta device, and how to read each of those."""
    source, adapters = lineage.trace(name)
    if adapters:
        raise NotImplementedError("it holds adapters, which have to be merged")
    config = models.load_model_config(name)
    for key in ("quantization_config", "transformers_weights"):
        if any(getattr(part, key, None) for part in (config, config.get_text_config())):
            raise NotImplementedError(f"its config has {key}")
    model = models.load_whole(source, dtype, device_map=META, use_kernels=False)  # the hub has none for meta
    reads, state = _reads(model, leftovers.files(source)), model.state_dict(keep_vars=True)
    found = {state[key]: read for key, read in reads.items()}  # of tied names, one is stored
    if lacking := [key for key, parameter in model.named_parameters() if parameter not in found]:
        raise NotImplementedError(f"its files lack {lacking[0]}")

    for key, other in list(model.all_tied_weights_keys.items()):  # if both are stored, their values decide
        if state[key] is not state[other] and _equal(found[state[key]], found[state[other]], len(state[key]), device):
            _replace(model.modules(), {state[key]: state[other]})
        elif state[key] is not state[other]:
            del model.all_tied_weights_keys[key]
    if not embeddings.tied(model):
        embeddings.untie(model)

    with init_empty_weights(include_buffers=False):  # for the buffers that no file has, such as rotary frequencies
        fresh = models.auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
    for key, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, leaf = key.rpartition(".")
        value = found[buffer](ALL, device).clone() if buffer in found else fresh.get_buffer(key)
        setattr(model.get_submodule(path), leaf, value)
    return model, {key: found[parameter] for key, parameter in model.named_parameters()}


def _equal(one: Read, other: Read, length: int, device: torch.device) -> bool:
    blocks = (slice(start, start + 1024) for start in range(0, length, 1024))
    return all(torch.equal(one(rows, device), other(rows, device)) for rows in blocks)


def _reads(model: PreTrainedModel, files: dict[str, Path]) -> dict[str, Read]:
    """By the model's names, through transformers' own rules for renaming, fusing and splitting stored tensors."""
    rules, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    sources: dict[str, dict[str, Any]] = defaultdict(dict)  # for a name: its stored keys, and the pattern each matched
    for key in sorted(files, key=dot_natural_key):  # expert 2 before expert 10
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], prefix, state)
        if name in state:
            sources[name][key] = pattern

    def tensors(name: str, rows: slice, device: torch.device) -> dict[str, Tensor]:
        """`name`, and whatever else is split from the same stored tensor."""
        # Files are mapped anew each time, so that the pages that were read leave the process with the tensor.
        opened = cache(lambda path: safe_open(path, "pt"))

        def get(key: str, rows: slice) -> Tensor:
            return _held(opened(files[key]).get_tensor(key), rows, device).to(state[name].dtype)

        first, pattern = next(iter(sources[name].items()))
        if pattern is None:
            return {name: get(first, rows)}
        rule = copy.deepcopy(by_pattern[pattern])
        for key, pattern in sources[name].items():
            rule.add_tensor(name, key, pattern, partial(get, key, ALL))  # type: ignore[arg-type]
        made = rule.convert(name, model=model, config=model.config)
        return {key: _held(x[0] if isinstance(x, list) else x, rows, device) for key, x in made.items()}

    def read(name: str, part: str, rows: slice, device: torch.device) -> Tensor:
        return tensors(name, rows, device)[part]

    parts = {name: tensors(name, ALL, META) if any(keys.values()) else [name] for name, keys in sources.items()}
    return {part: partial(read, name, part) for name in parts for part in parts[name] if part in state}


def _replace(modules: Iterable[nn.Module], new: dict[Any, Any]) -> None:
    for module in list(modules):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in new:
                setattr(module, name, new[parameter])


@contextmanager
def _present(modules: list[nn.Module], absent: Absent) -> Iterator[None]:
    needed = dict.fromkeys(p for module in modules for p in module.parameters(recurse=False) if p in absent)
    whole = {p: nn.Parameter(absent[p](ALL, p.device), requires_grad=False) for p in needed}
    _replace(modules, whole)
    try:
        yield
    finally:
        _replace(modules, {parameter: placeholder for placeholder, parameter in whole.items()})


@contextmanager
def layer_by_layer(
    model: PreTrainedModel, absent: Absent, layers: list[nn.Module], kept: Iterable[nn.Module]
) -> Iterator[None]:
    """Inside, the model runs. Each layer reads its weights for each call, and again for a backward pass.

    What lies outside the layers, or in a module that is `kept`, is there throughout.
    """

    def run(layer: nn.Module, *arguments: Any, **kwargs: Any) -> Any:
        with _present(list(layer.modules()), absent):
            return forwards[layer](*arguments, **kwargs)

    def forward(layer: nn.Module, *arguments: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(run, layer, **kwargs), *arguments, use_reentrant=False)

    forwards = {layer: layer.forward for layer in layers}
    passing = {m for layer in layers for m in layer.modules()} - {m for module in kept for m in module.modules()}
    try:
        for layer in layers:
            layer.forward = partial(forward, layer)
        with _present([module for module in model.modules() if module not in passing], absent):
            yield
    finally:
        for layer in layers:
            layer.forward = forwards[layer]
