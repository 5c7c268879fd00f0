"""Mixtures of experts: where a model keeps its fused experts and its routers."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def fused(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """The weights that hold one matrix for each expert, [experts, rows, columns]."""
    return {
        name: parameter
        for path, module in model.named_modules()
        if hasattr(module, "num_experts") or path.endswith("experts")
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.ndim == 3
    }


def routers(model: PreTrainedModel) -> dict[nn.Module, int]:
    """The modules that transformers takes `router_logits` from, each with their place in its output."""
    found: dict[nn.Module, int] = {}
    for part in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        declared: Any = part.can_record_outputs.get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            kind, place = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 1)
            found |= {module: place for module in part.modules() if type(module) is kind}
    return found
