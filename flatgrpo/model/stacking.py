"""Adapters that were trained on merged adapters, rewritten as one adapter on the whole model underneath.

peft loads one adapter on one base. Plain LoRAs add up to one of the summed rank: B1 A1 + B2 A2 = [B1 B2] [A1; A2].
Whatever else the earlier adapters changed (embeddings, saved modules, biases, DoRA's layers) goes into the file as
whole tensors under the base's names, which is how peft itself saves embeddings.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from flatgrpo.errors import UserError
from flatgrpo.model import embeddings, lineage, loading as models, lora, textual

Factors = dict[str, list[tuple[Tensor, Tensor]]]  # by layer: each A [rank, in], and its B [out, rank] times the scale


@dataclass
class Earlier:
    """How the model that the adapters are trained on differs from the whole model."""

    base: lineage.Source
    factors: Factors
    tensors: dict[str, Tensor]
    copied: list[str]  # the output layer, if it is tied in the base and must not be here


def check(model: Any) -> None:
    """Refuse at the start what `stack` cannot do."""
    own = model.peft_config["default"]
    if own.target_parameters and lineage.trace(own.base_model_name_or_path)[1]:
        raise UserError(
            f"{own.base_model_name_or_path} holds adapters, and new ones on fused experts cannot be stacked on those. "
            "Set model.name to a merged model, or take the experts out of lora.targets."
        )


def stack(model: Any, folder: Path) -> None:
    """Rewrite the folder that `lora.save` wrote, if its base is an adapter. The samplers keep the file as it was."""
    import peft

    own = model.peft_config["default"]
    if not (earlier := merged_before(model)):
        return
    stored = load_file((folder / lora.WEIGHTS_FILE).rename(folder / lora.OWN_FILE))
    factors = defaultdict(list, {layer: list(pairs) for layer, pairs in earlier.factors.items()})
    for key in filter(lambda key: key.endswith(".lora_A.weight"), stored):
        a, b = stored[key].float(), stored[key.replace(".lora_A.", ".lora_B.")].float()
        factors[key.removeprefix(lora.PREFIX).removesuffix(".lora_A.weight")].append((a, b * own.lora_alpha / own.r))

    state, rank = {}, max(sum(len(a) for a, _ in pairs) for pairs in factors.values())
    for layer, pairs in factors.items():  # padded to one rank, since not every reader knows peft's rank_pattern
        a, b = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
        state[f"{layer}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        state[f"{layer}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
    for name, tensor in earlier.tensors.items():
        layer, _, leaf = name.rpartition(".")
        state[f"{layer}.base_layer.{leaf}" if layer in factors else name] = tensor
    lora.write(model, state, folder)
    peft.LoraConfig(
        base_model_name_or_path=lora.portable(earlier.base.name),
        revision=earlier.base.revision,
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(factors),
        modules_to_save=earlier.copied or None,
        fan_in_fan_out=own.fan_in_fan_out,
        **lora.base_class(model),
    ).save_pretrained(str(folder))


def merged_before(model: Any) -> Earlier | None:
    """What `stack` adds. It is worked out once."""
    if "earlier_adapters" not in vars(model):
        name = model.peft_config["default"].base_model_name_or_path
        model.earlier_adapters = _earlier(name, model.get_input_embeddings().weight.dtype)
    return model.earlier_adapters


def _earlier(name: str, dtype: torch.dtype) -> Earlier | None:
    """Merge the adapters once more, and watch what changes."""
    base, adapters = lineage.trace(name)
    if not adapters:
        return None
    model = models.load_whole(base, dtype)
    was_tied, output = embeddings.tied(model), embeddings.names(model)[1]
    factors: Factors = defaultdict(list)
    changed, before = set[str](), _digests(model)
    for adapter in adapters:
        folder, plain = lineage.folder(adapter), set()
        with textual.fitting(models.resized(model, adapter), lora.stored_names(folder)) as fitted:
            wrapped = lora.opened(fitted, folder)
            for layer, module in model.named_modules():
                if layer == output or not _is_plain(module):
                    continue
                # PiSSA, for one, changes the weight under the adapter.
                if _digest(module.get_base_layer().weight) == before.get(f"{layer}.weight"):
                    a, b = (half["default"].weight.detach().float() for half in (module.lora_A, module.lora_B))
                    factors[layer].append((a, b * module.scaling["default"]))
                    plain.add(f"{layer}.weight")
            lora.merge(wrapped, folder)
        after = _digests(model)
        changed |= {key for key in after.keys() - plain if after[key] != before.get(key)}
        before = after

    copied = [output] if was_tied and not embeddings.tied(model) else []
    if copied:
        changed |= {f"{output}.{key}" for key in model.get_output_embeddings().state_dict()}
    elif was_tied:  # loading the embedding fills both
        changed.discard(f"{output}.weight")
    factors = {layer: pairs for layer, pairs in factors.items() if f"{layer}.weight" not in changed}
    return Earlier(base, factors, {key: x.clone() for key, x in model.state_dict().items() if key in changed}, copied)


def _is_plain(module: Any) -> bool:
    """Whether it is a linear layer with a LoRA that only adds B A to its weight."""
    import peft

    return type(module) is peft.tuners.lora.Linear and not module.lora_variant


def _digests(model: PreTrainedModel) -> dict[str, bytes]:
    return {name: _digest(tensor) for name, tensor in model.state_dict().items()}


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().flatten().view(torch.uint8).numpy().data).digest()
