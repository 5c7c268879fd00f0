"""The embedding and the output layer: how many rows an adapter needs of them, and whether they are one matrix."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel

from flatgrpo.errors import UserError, brief

# How peft names a layer's tensors that have an axis for the vocabulary, and which axis that is.
ROWS = dict.fromkeys(("weight", "base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight"), 0)
EMBEDDING_AXES, OUTPUT_AXES = ROWS | {"lora_embedding_A": 1}, ROWS | {"lora_B.weight": 0}


def names(model: PreTrainedModel) -> tuple[str, str]:
    """Those of the embedding and of the output layer."""
    name_of = {module: name for name, module in model.named_modules()}
    return name_of[model.get_input_embeddings()], name_of[model.get_output_embeddings()]


def stored_rows(layers: tuple[str, str], path: Path, prefix: str) -> int | None:
    """The size of the vocabulary that the tensors of an adapter's file have in the two `layers`, if any shows it."""
    pairs = zip(layers, (EMBEDDING_AXES, OUTPUT_AXES), strict=True)
    axes = {f"{prefix}{layer}.{tensor}": axis for layer, tensors in pairs for tensor, axis in tensors.items()}
    try:
        with safe_open(path, "pt") as file:
            return max((file.get_slice(key).get_shape()[axes[key]] for key in axes.keys() & file.keys()), default=None)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} ({brief(error)}). Save or download the adapters again.") from None


def trained_rows(path: Path) -> int:
    """How many rows reach to the last token that an adapter's settings list as trained."""
    settings = json.loads(path.read_text())
    indices = settings.get("trainable_token_indices") or settings.get("token_indices") or []
    return 1 + max(
        (i for ids in (indices.values() if isinstance(indices, dict) else [indices]) for i in ids), default=-1
    )


@torch.no_grad()
def resize(model: PreTrainedModel, rows: int) -> None:
    """New rows are the mean of the old. HF adds noise to that, which would differ between trainer and sampler."""
    old = model.config.get_text_config().vocab_size
    model.resize_token_embeddings(rows, mean_resizing=False)
    for tensor in [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]:
        tensor[old:] = tensor[:old].mean(0, dtype=torch.float32)


def unfilled(model: PreTrainedModel, old: int) -> bool:
    """Whether the first row that `resize` added to either layer is still the mean that it began as."""
    weights: list[Any] = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    return any(len(x) > old and x[old].equal(x[:old].mean(0, dtype=torch.float32).to(x.dtype)) for x in weights)


def tied(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def untie(model: PreTrainedModel) -> None:
    """Give the output layer a matrix of its own, and say so in the config, or HF would tie them again."""
    if tied(model):
        layer = model.get_output_embeddings()
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
    model.all_tied_weights_keys.pop(f"{names(model)[1]}.weight", None)
