"""FSDP2: each rank keeps a slice of every weight, gradient and optimizer state, and gathers one layer at a time.

No rank ever builds the whole model. transformers loads it on the meta device, which checks names and shapes and reads
no weight. Each parameter then becomes a placeholder: the right shape, type and device over a single NaN. peft can add
adapters to that as to any model. Once the model is sharded, each rank reads its own rows from the files.
"""

import ctypes
import math
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from flatgrpo.errors import log
from flatgrpo.model import attention, loading, probe, vision
from flatgrpo.model.source import ModelSource
from flatgrpo.model.state_dict import ALL_ROWS, WeightFiles, is_tied, take_rows, untie
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.policy import Policy

M_MMAP_THRESHOLD = -3  # of glibc's malloc.h
Readers = dict[Tensor, Callable[[slice, torch.device], Tensor]]  # for each tensor, how to get some rows onto a device


class MetaModel:
    """What `loading.load_model` gives, with placeholders for weights until `shard` fills them."""

    def __init__(self, name: str, dtype: torch.dtype, processor_kwargs: dict[str, Any], world: World) -> None:
        if world.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            # Or glibc would keep most of the layers that a pass has gathered and freed, and sharding would save little.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
        nan = torch.tensor(torch.nan, device=world.device)
        self.world, self.device = world, nan.device  # `to("cpu:0")` would copy what is on "cpu"
        try:
            model, readers = self._open_files(name, dtype)
        except NotImplementedError as obstacle:
            if world.rank == 0:
                log(f"trainer: every rank loads all of {name} into CPU memory before it takes its slice: {obstacle}.")
            model = loading.load_weights(name, dtype)
            readers = {parameter: partial(take_rows, parameter.detach()) for parameter in model.parameters()}
        placeholders = {old: nn.Parameter(nan.to(old.dtype).expand(old.shape), False) for old in model.parameters()}
        _replace(model.modules(), placeholders)
        self.readers: Readers = {new: readers[old] for old, new in placeholders.items()}
        self.model = model.to(self.device)  # type: ignore[arg-type]  # which moves the buffers

        language = attention.language_model(model)
        layer_classes = {*(model._no_split_modules or ()), *(language._no_split_modules or ())}
        self.layers = [module for module in language.modules() if type(module).__name__ in layer_classes]
        loading.prepare(model)
        probe.take_over(model)
        vision.use_processor(model, name, processor_kwargs)
        probe.adopt(model, world.on_rank_zero(partial(self._probe, name)))

    def _open_files(self, name: str, dtype: torch.dtype) -> tuple[PreTrainedModel, Readers]:
        """A model with real buffers and with parameters on the meta device, and how to read each of those."""
        source, *adapters = ModelSource(name).chain()
        if adapters:
            raise NotImplementedError("it holds adapters, which have to be merged")
        config = loading.load_model_config(name)
        for key in ("quantization_config", "transformers_weights"):
            if getattr(config, key, None) or getattr(config.get_text_config(), key, None):
                raise NotImplementedError(f"its config has {key}")
        model = loading.load_base(source, dtype, device_map="meta", use_kernels=False)  # the hub has none for meta
        files, state = WeightFiles(source, model), model.state_dict(keep_vars=True)

        def read(key: str, rows: slice, device: torch.device) -> Tensor:
            tensor = files.read(key, rows, device)
            files.open.cache_clear()  # so that the pages which were read leave the process with the tensor
            return tensor

        readers: Readers = {state[key]: partial(read, key) for key in files.names}  # of tied names, one is stored
        for key, parameter in model.named_parameters():
            if parameter not in readers:
                raise NotImplementedError(f"its files lack {key}")

        for key, other in list(model.all_tied_weights_keys.items()):
            if state[key] is not state[other]:  # both are stored, so their values decide
                blocks = (slice(start, start + 1024) for start in range(0, len(state[key]), 1024))
                if all(read(key, rows, self.device).equal(read(other, rows, self.device)) for rows in blocks):
                    _replace(model.modules(), {state[key]: state[other]})
                else:
                    del model.all_tied_weights_keys[key]
        if not is_tied(model):
            untie(model)

        empty = loading.empty_model(config, dtype)  # for the buffers that no file has
        for key, buffer in list(model.named_buffers(remove_duplicate=False)):
            path, _, leaf = key.rpartition(".")
            value = readers[buffer](ALL_ROWS, self.device).clone() if buffer in readers else empty.get_buffer(key)
            setattr(model.get_submodule(path), leaf, value)
        return model, readers

    def _probe(self, name: str) -> probe.Verdict:
        """Run the probe with no more weights than a sharded pass holds: each layer reads its own for each call."""

        def run(layer: nn.Module, *arguments: Any, **kwargs: Any) -> Any:
            with self._loaded(list(layer.modules())):
                return forwards[layer](*arguments, **kwargs)

        def forward(layer: nn.Module, *arguments: Any, **kwargs: Any) -> Any:
            return checkpoint(partial(run, layer, **kwargs), *arguments, use_reentrant=False)  # and again in backward

        forwards = {layer: layer.forward for layer in self.layers}
        # What lies outside the layers is there throughout, and so are the recurrent layers that the probe calls itself.
        throughout = set(self.model.modules()) - {module for layer in self.layers for module in layer.modules()}
        for recurrent in probe.run_alone(self.model):
            throughout.update(recurrent.module.modules())
        for layer in self.layers:
            layer.forward = partial(forward, layer)
        with self._loaded(list(throughout)):
            verdict = probe.verdict(self.model, name)
        for layer in self.layers:
            layer.forward = forwards[layer]
        return verdict

    @contextmanager
    def _loaded(self, modules: list[nn.Module]) -> Iterator[None]:
        """Inside, these modules have their own weights in place of the placeholders."""
        needed = {
            parameter for module in modules for parameter in module.parameters(recurse=False)
        } & self.readers.keys()
        whole = {
            placeholder: nn.Parameter(self.readers[placeholder](ALL_ROWS, self.device), False) for placeholder in needed
        }
        _replace(modules, whole)
        try:
            yield
        finally:
            _replace(modules, {parameter: placeholder for placeholder, parameter in whole.items()})

    def shard(self, policy: Policy) -> None:
        """Shard the policy around this model, a layer at a time, and read this rank's rows."""
        world = self.world
        mesh = init_device_mesh(world.device.type, (world.size,))
        precision = MixedPrecisionPolicy(policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # FSDP2 replaces the parameters, so from here on they go by name. New adapters have their values already.
        by_name = {
            name: self.readers[parameter] for name, parameter in policy.named_parameters() if parameter in self.readers
        }
        # The root keeps the embeddings and the output layer, which may be one tensor, and a vision tower, which each
        # rank runs as often as it has images.
        for module in [*reversed(self.layers), policy]:
            for parameter in module.parameters():
                if self.readers.pop(
                    parameter, None
                ):  # FSDP2 wants a contiguous tensor. It copies a slice and drops it.
                    parameter.data = parameter.new_empty(parameter.shape)
            fully_shard(module, mesh=mesh, mp_policy=precision)
        if hasattr(policy, "set_reduce_scatter_unused_params"):  # older versions lack it
            policy.set_reduce_scatter_unused_params(True)  # type: ignore[operator]  # rows may use different weights
        while by_name:
            name, read = by_name.popitem()  # which frees a tensor that was loaded whole
            sharded: Any = policy.get_parameter(name).detach()
            own = sharded.to_local()
            start = world.rank * math.ceil(len(sharded) / world.size)  # as `torch.chunk` cuts
            own.copy_(read(slice(start, start + len(own)), own.device))
        policy.sharded_over = world


def _replace(modules: Iterable[nn.Module], new: dict[Any, Any]) -> None:
    for module in list(modules):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in new:
                setattr(module, name, new[parameter])
