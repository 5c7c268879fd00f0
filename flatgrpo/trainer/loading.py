"""Load the models that a trainer needs, whole or sharded, and choose which of their weights learn.

With FSDP2 each rank keeps a slice of every weight, gradient and optimizer state, and gathers one layer at a time. No
rank ever builds the whole model. transformers loads it on the meta device, which checks names and shapes and reads no
weight. Each parameter then becomes a placeholder: the right shape, type and device over a single NaN. peft can add
adapters to that as to any model. As each layer is sharded, each rank reads its own rows from the files.
"""

import ctypes
import math
import platform
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import swap_tensors
from torch.utils.checkpoint import checkpoint

from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.model import attention, layers, loading, lora, probe, vision
from flatgrpo.model.source import ModelSource, WeightFiles, is_tied, untie
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loss_terms import experts_per_token
from flatgrpo.trainer.policy import Policy

M_MMAP_THRESHOLD = -3  # of glibc's malloc.h


def load_policies(config: Config, dtype: torch.dtype, world: World) -> tuple[Policy, Policy | None, Policy | None]:
    """The policy, the reference and the teacher. What is trained is float32, and what is frozen the compute `dtype`."""
    settings, shard = config.model, config.train.shard and world.size > 1
    if shard and settings.quantize:  # torchrun may have started more ranks than train.ranks says
        raise UserError("Quantised weights cannot be sharded. Set train.shard to false, or remove model.quantize.")

    def load(name: str, quantize: str = "", learns: bool = False) -> Policy:
        in_float32 = learns and (shard or not config.lora.rank)  # FSDP2 wants one type in a layer, adapters included
        held = torch.float32 if in_float32 else dtype
        if shard:
            meta = MetaModel(name, held, settings.processor_kwargs, world)
            model = meta.model
        else:
            model = loading.load_model(name, held, world.device, quantize, settings.processor_kwargs)
        policy = Policy(model, dtype).requires_grad_(learns)
        if learns:
            choose_trained(model, config, world)
        if config.compaction.window_size:
            attention.require_fast_path(model, "compaction.window_size is set")
        if shard:
            meta.shard(policy)
        return policy

    policy, reference = load(settings.name, settings.quantize, learns=True), None
    if config.loss.balance_coef:
        experts_per_token(policy.model)  # refuses a model with no routers
    if config.loss.kl_coef:
        if config.lora.rank and not shard:  # a sharded layer can have only one root
            reference = Policy(policy.model, dtype, adapters_off=True)
        else:
            reference = load(settings.name, settings.quantize)
    return policy, reference, load(config.loss.teacher) if config.loss.teacher else None


def choose_trained(model: Any, config: Config, world: World) -> None:
    """Freeze the vision tower unless it is to be trained. With LoRA, freeze all and add the adapters."""
    tower = vision.tower_parameters(model)
    if config.train.vision and not tower:
        raise UserError(f'train.vision is set, but "{config.model.name}" has no vision tower. Set it to false.')
    for parameter in tower:
        parameter.requires_grad_(config.train.vision)
    if config.lora.rank:
        lora.add(model, config, torch.float32)
        if world.rank == 0 and (note := lora.note_on_experts(model)):
            log(f"trainer: {note}")


class MetaModel:
    """What `loading.load_model` gives, with placeholders for weights until `shard` fills them."""

    def __init__(self, name: str, dtype: torch.dtype, processor_kwargs: dict, world: World) -> None:
        if world.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            # Or glibc would keep most of the layers that a pass has gathered and freed, and sharding would save little.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
        nan = torch.tensor(torch.nan, device=world.device)
        self.world, self.device = world, nan.device  # `to("cpu:0")` would copy what is on "cpu"
        self.readers: dict[Tensor, Callable[[], Tensor]]  # how to get a parameter's values, in any type on any device
        try:
            model = self._open_files(name, dtype)
        except NotImplementedError as obstacle:
            if world.rank == 0:
                log(f"trainer: every rank loads all of {name} into CPU memory before it takes its slice: {obstacle}.")
            model = loading.load_weights(name, dtype)
            self.readers = {parameter: partial(torch.as_tensor, parameter.data) for parameter in model.parameters()}
        for parameter in model.parameters():  # a swap keeps the object, and so every tie
            swap_tensors(parameter, nn.Parameter(nan.to(parameter.dtype).expand(parameter.shape), False))
        self.model = model.to(self.device)  # which moves the buffers

        self.layers = layers.decoder_layers(model)
        probe.take_over(model)
        vision.use_processor(model, name, processor_kwargs)
        probe.adopt(model, world.on_rank_zero(partial(self._probe, name)))

    def _open_files(self, name: str, dtype: torch.dtype) -> Any:
        """Set `readers`, and return a model with real buffers and with parameters on the meta device."""
        source, *adapters = ModelSource(name).chain()
        if adapters:
            raise NotImplementedError("it holds adapters, which have to be merged")
        config = loading.load_model_config(name)
        for key in ("quantization_config", "transformers_weights"):
            if getattr(config, key, None) or getattr(config.get_text_config(), key, None):
                raise NotImplementedError(f"its config has {key}")
        model = loading.load_base(source, dtype, device_map="meta", use_kernels=False)  # the hub has none for meta
        files, state = WeightFiles(source, model), model.state_dict(keep_vars=True)

        def read(key: str) -> Tensor:
            files.open.cache_clear()  # so that the pages which were read before leave the process
            return files.read(key, self.device)

        self.readers = {state[key]: partial(read, key) for key in files.names}  # of tied names, one is enough
        for key, parameter in model.named_parameters():
            if parameter not in self.readers:
                raise NotImplementedError(f"its files lack {key}")

        # Where both names of a tie are stored, their values decide.
        model.all_tied_weights_keys = {
            key: other
            for key, other in model.all_tied_weights_keys.items()
            if state[key] is state[other] or self.read(state[key]).equal(self.read(state[other]))
        }
        model.tie_weights(recompute_mapping=False)
        if not is_tied(model):
            untie(model)

        empty = loading.empty_model(config, dtype)  # for the buffers that no file has
        for key, buffer in model.named_buffers():
            swap_tensors(buffer, (self.read(buffer) if buffer in self.readers else empty.get_buffer(key)).clone())
        return model

    def read(self, placeholder: Tensor) -> Tensor:
        """All of its values, in its type and on this rank's device."""
        return self.readers[placeholder]().to(self.device, placeholder.dtype)

    def _probe(self, name: str) -> probe.Verdict:
        """Run the probe with no more weights than a sharded pass holds: each layer reads its own for each call."""
        forwards = {layer: layer.forward for layer in self.layers}
        # What lies outside the layers is there throughout, and so are the recurrent layers that the probe calls itself.
        throughout = self.readers.keys() - nn.ModuleList(self.layers).parameters()
        for recurrent in probe.run_alone(self.model):
            throughout.update(recurrent.module.parameters())
        for layer, forward in forwards.items():  # checkpointing lets go of the weights until the backward pass
            layer.forward = partial(checkpoint, self._loaded(layer, self.readers)(forward), use_reentrant=False)
        with self._loaded(self.model, throughout):
            verdict = probe.verdict(self.model, name)
        for layer, forward in forwards.items():
            layer.forward = forward
        return verdict

    @contextmanager
    def _loaded(self, module: nn.Module, placeholders: Container[Tensor]) -> Iterator[None]:
        """Inside, `module` has real weights for these placeholders."""
        weights = {name: self.read(weight) for name, weight in module.named_parameters() if weight in placeholders}
        with _reparametrize_module(module, weights, tie_weights=True):
            yield

    def shard(self, policy: Policy) -> None:
        """Shard the policy around this model, a layer at a time. New adapters have their values already."""
        world = policy.sharded_over = self.world
        mesh = torch.distributed.init_device_mesh(world.device.type, (world.size,))
        precision = MixedPrecisionPolicy(policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # The root keeps the embeddings and the output layer, which may be one tensor, and a vision tower, which each
        # rank runs as often as it has images.
        for module in [*reversed(self.layers), policy]:
            for parameter in self.readers.keys() & module.parameters():
                # FSDP2 wants a whole tensor. It copies this rank's `chunk` of rows, so only those are filled.
                count = math.ceil(len(parameter) / world.size)
                rows = slice(world.rank * count, (world.rank + 1) * count)
                parameter.data = parameter.new_empty(parameter.shape)
                parameter.data[rows] = self.readers.pop(parameter)()[rows]
            fully_shard(module, mesh=mesh, mp_policy=precision)
        if hasattr(policy, "set_reduce_scatter_unused_params"):  # older versions lack it
            policy.set_reduce_scatter_unused_params(True)  # type: ignore[operator]  # rows may use different weights
