"""What a model weighs, and what it keeps of each token, found on the meta device: no weights are read.

Axes: T tokens, H query heads, Hkv key/value heads, D head size.
"""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from flatgrpo.config import Config
from flatgrpo.model import (
    attention,
    experts,
    layers,
    lineage,
    loading as models,
    lora,
    probe,
    quantize as quantized,
    recurrent,
    vision,
)
from flatgrpo.model.attention import Layer
from flatgrpo.model.recurrent import Mixer

TRACED = 256  # tokens. Recurrent layers pad to chunks of up to this many.
KEPT_PER_CHANNEL = 1.3  # values that a gated MLP keeps, for each channel into and out of its matrices


@dataclass
class Footprint:
    """The first group counts weights, and the second bytes."""

    weights: int  # without adapters
    trained: int  # the adapters, if there are any
    linear: int  # in the layers that model.quantize takes
    largest: int  # in the largest of those
    output: int  # in the output layer
    outside: int  # in the embeddings, the output layer and a vision tower
    layers: int
    vocabulary: int
    context: int | None
    experts: bool
    plain: bool  # it runs on the plain forward
    loads_whole: bool  # also in a sharded start, as in stored.py

    stored: int  # a weight in the model's files
    activations: float = 0  # a token, for the backward pass
    keys_values: float = 0  # a token
    scores: float = 0  # a pair of tokens, where attention cannot be fused
    state: int = 0  # a row, in recurrent layers


def measure(name: str, dtype: torch.dtype, learns: Config | None = None) -> Footprint:
    """Of the model as it computes in `dtype`. It is frozen, unless `learns` says what is trained."""
    config = models.load_model_config(name)
    stored, text = getattr(config.dtype, "itemsize", 4), config.get_text_config()
    with torch.device("meta"), torch.random.fork_rng([]):
        model = models.auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False).eval()
        probe.take_over(model)
        tower, output = vision.tower_parameters(model), model.get_output_embeddings().weight
        outside = tower | {output, model.get_input_embeddings().weight}
        linear = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)} - outside
        weights, quantisable = model.num_parameters(), [layer.weight.numel() for layer in quantized.chosen(model)]
        for parameter in model.parameters():
            parameter.requires_grad_(learns is not None and (learns.train.vision or parameter not in tower))
        if learns and learns.lora.rank:
            lora.add(model, learns, dtype)
    found = Footprint(
        weights=weights,
        trained=model.num_parameters(only_trainable=True),
        linear=sum(quantisable),
        largest=max(quantisable, default=0),
        output=output.numel(),
        outside=sum(weight.numel() for weight in outside),
        layers=getattr(text, "num_hidden_layers", 1),
        vocabulary=text.vocab_size,
        context=models.context_length(config),
        experts=bool(experts.fused(model)),
        plain=probe.obstacle_in_config(model) is not None,
        loads_whole=bool(lineage.trace(name)[1] or getattr(config, "quantization_config", None)),
        stored=stored,
    )
    # What reads a tensor's values cannot run on the meta device, and is taken for an ordinary transformer.
    found.activations = KEPT_PER_CHANNEL * dtype.itemsize * sum(sum(weight.shape) for weight in linear)
    found.keys_values = 2 * dtype.itemsize * found.layers * output.shape[1]
    if not found.plain:
        with suppress(Exception):
            _trace(model, found)
    elif model.config._attn_implementation == "eager":
        found.scores = 8 * found.layers * getattr(text, "num_attention_heads", 0)
    return found


@torch.inference_mode(False)
@torch.enable_grad()
def _trace(model: PreTrainedModel, found: Footprint) -> None:
    """Run the layers, and add up what autograd keeps."""
    kept: set[torch.UntypedStorage] = set()
    keys_values, scores, states = list[int](), list[int](), list[int]()

    def keep(x: Tensor) -> None:
        kept.add(x.untyped_storage())

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # [1, H or Hkv, T, D]
        keys_values.append(key.nbytes + value.nbytes)
        scores.append(query.shape[1] * (8 + query.itemsize % 4) if layer.softcap else 0)  # capped, softmax, its cast
        output = value.new_empty(1, TRACED, query.shape[1], value.shape[3]).requires_grad_().transpose(1, 2)
        for x in (query, key, value, output):  # as a fused kernel does. The meta device has none.
            keep(x)
        return output

    def recur(mixer: Mixer, x: Tensor) -> Tensor:
        output, state = recurrent.run(mixer, x)
        states.extend(part.nbytes for part in state)
        return output

    def route(module: nn.Module, x: Tensor, chosen: Tensor, *_: Tensor) -> Tensor:  # [T, hidden], [T, experts a token]
        channels = sum(sum(weight.shape[1:]) for weight in module.parameters(recurse=False) if weight.ndim == 3)
        keep(x.new_empty(chosen.numel(), round(KEPT_PER_CHANNEL * channels)))
        return x.clone()

    for name in experts.fused(model):  # where a token goes depends on its values
        module = model.get_submodule(name.rpartition(".")[0])
        if len(inspect.signature(module.forward).parameters) > 1:  # Llama 4's take every token, and can run
            module.forward = partial(route, module)
    tokens = torch.zeros(1, TRACED, dtype=torch.long, device="meta")
    layers.fuse_gelu(model)
    attention.switch(model, ours=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: tokens):
        keep(attention.hidden_states(model, tokens, tokens, attend, recur))
    kept -= {parameter.untyped_storage() for parameter in model.parameters()}
    found.activations = sum(storage.nbytes() for storage in kept) / TRACED
    found.keys_values, found.scores, found.state = sum(keys_values) / TRACED, sum(scores), sum(states)
