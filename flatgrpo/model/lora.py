"""LoRA (Hu et al. 2021, arXiv:2106.09685) through peft.

A run's own adapters sit inside the HF model (`add`). Neither a trainer nor a sampler merges them, so the base stays the
same, bit for bit. Adapters that `model.name` holds are merged as the model is loaded (`StoredAdapter`).

peft takes a second to import, so each function imports it for itself.
"""

import copy
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief, log
from flatgrpo.files import read_json
from flatgrpo.model import vision
from flatgrpo.model.layers import fused_experts
from flatgrpo.model.quantize import QuantizedLinear
from flatgrpo.model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    ModelSource,
    embedding_names,
    embedding_weights,
    is_tied,
    portable,
    remap_keys,
    trained_parameters,
    untie,
)

QUANTIZED_AS = "flatgrpo_quantize"  # in the metadata of the adapters' file: the kind of base that they were trained on
# The values of peft's `init_lora_weights` that leave the base as it is. PiSSA, for one, does not.
KEEPS_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
# How peft names those tensors of the embedding or the output layer that have an axis for the vocabulary, and that axis.
VOCABULARY_AXIS = {
    "weight": 0,
    "base_layer.weight": 0,
    "original_module.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_B.weight": 0,
    "lora_embedding_A": 1,
}
Factors = tuple[Tensor, Tensor]  # A [rank, in], and B [out, rank] times the scale


def add(model: Any, config: Config, dtype: torch.dtype) -> None:
    """Freeze the model, and give it adapters of type `dtype` that start out changing nothing."""
    import peft

    layers, expert_weights = _targets(model, config.lora.targets, config.train.vision)
    if expert_weights and ModelSource(config.model.name).find(ADAPTER_CONFIG):
        raise UserError(
            f"{config.model.name} holds adapters, and new ones on fused experts cannot be stacked on those. "
            "Set model.name to a merged model, or take the experts out of lora.targets."
        )
    settings = peft.LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,  # type: ignore[arg-type]
        target_modules=layers,
        target_parameters=expert_weights or None,
        fan_in_fan_out=any(type(model.get_submodule(name)) is Conv1D for name in layers),
    )
    # peft's auto classes learn from these how to load the base.
    if vision.takes_images(model.config):
        settings.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    else:
        settings.task_type = "CAUSAL_LM"
    torch.manual_seed(config.seed)  # the same start on every rank
    model.add_adapter(settings)
    settings.base_model_name_or_path = portable(config.model.name)  # which may be adapters, merged at load
    # peft took a quantised Conv1D for a linear layer. Whoever opens the adapters finds a Conv1D.
    settings.fan_in_fan_out |= any(getattr(layer, "original_class", None) is Conv1D for layer in model.modules())
    # peft shortens a long list to names such as down_proj, and on load takes those for the experts'.
    if fused_experts(model):
        settings.target_modules = layers
    for parameter in trained_parameters(model.eval()).values():
        parameter.data = parameter.data.to(dtype)


def _targets(model: Any, targets: list[str], train_vision: bool) -> tuple[list[str], list[str]]:
    """The linear layers and the fused experts' weights that get adapters."""
    frozen = set() if train_vision else vision.tower_parameters(model)
    adaptable = {name: layer for name, layer in model.named_modules() if _is_adaptable(model, name, layer)}
    linear = [name for name, layer in adaptable.items() if frozen.isdisjoint(layer.parameters())]
    fused = [name for name, weight in fused_experts(model).items() if weight not in frozen]
    if not targets:
        return linear, []
    layers, expert_weights = [], []
    for target in targets:
        if found := _matching(target, linear):
            layers += found
        elif found := [name for name in fused if _matching(target, [name, name.rpartition(".")[0]])]:
            expert_weights += found
        elif _matching(target, adaptable) and any(_matching(other, linear) for other in targets):
            log(f'lora.targets has "{target}", which is only in the vision tower. Set train.vision to adapt it.')
        else:
            choices = sorted({name.rpartition(".")[2] for name in linear})
            choices += sorted({".".join(name.split(".")[-2:]) for name in fused})
            hint = " The vision tower's need train.vision." if frozen else ""
            raise UserError(
                f'lora.targets has "{target}", which is no inner linear layer that can take an adapter. '
                f"Choose from: {', '.join(choices)}.{hint}"
            )
    return layers, expert_weights


def _matching(target: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _is_adaptable(model: Any, name: str, layer: nn.Module) -> bool:
    import peft

    # lm_head.py multiplies by the output layer's weight itself, and would miss an adapter there.
    if type(layer) not in (nn.Linear, Conv1D, QuantizedLinear) or layer is model.get_output_embeddings():
        return False
    parent, _, leaf = name.rpartition(".")
    if not hasattr(model.get_submodule(parent), "A_log"):
        return True
    # A state-space layer uses the weight of dt_proj without calling it, and peft refuses some other projections.
    try:
        peft.tuners.tuners_utils._check_lora_target_modules_mamba(peft.LoraConfig(), model, leaf)
    except ValueError:
        return False
    return leaf != "dt_proj"


def note_on_experts(model: Any) -> str | None:
    """What to tell the user, if the adapters leave out the fused experts."""
    settings, fused = model.peft_config["default"], fused_experts(model)
    if not fused or settings.target_parameters:
        return None
    names = {name.rpartition(".")[2] for name in settings.target_modules} | {name.split(".")[-2] for name in fused}
    return f"LoRA does not reach the fused experts. To adapt them too, set lora.targets = {json.dumps(sorted(names))}."


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    model.disable_adapters()
    try:
        yield
    finally:  # they are frozen meanwhile, so the checkpoint that follows an error would lack them
        model.enable_adapters()


class StoredAdapter:
    """A folder of peft adapters, made by any method that peft can merge."""

    def __init__(self, source: ModelSource) -> None:
        path = source.find(ADAPTER_WEIGHTS)
        if path is None:  # peft would unpickle a .bin file
            raise UserError(f"{source.name} has no {ADAPTER_WEIGHTS}. Save the adapters as safetensors.")
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {path} ({brief(error)}). Save or download the adapters again.") from None
        self.source, self.folder = source, path.parent
        self.shapes = {key.removeprefix(PEFT_PREFIX): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        self.quantized_as = (file.metadata() or {}).get(QUANTIZED_AS, "")
        if self.quantized_as not in ("", "nf4", "int8"):
            raise UserError(
                f"{path} was trained on a base quantised as {self.quantized_as!r}. "
                "Open it with the version that wrote it."
            )

    def vocab_size(self, model: Any, of_base: int) -> int:
        """The size of the vocabulary that it was trained with, which peft does not record."""
        axes = {f"{layer}.{name}": axis for layer in embedding_names(model) for name, axis in VOCABULARY_AXIS.items()}
        sizes = [self.shapes[key][axes[name]] for key, name in remap_keys(model, self.shapes).items() if name in axes]
        if sizes:
            return max(sizes)
        settings = read_json(self.folder / ADAPTER_CONFIG)
        tokens = settings.get("trainable_token_indices") or settings.get("token_indices") or [0]
        if isinstance(tokens, dict):  # by layer
            tokens = [token for of_layer in tokens.values() for token in of_layer]
        if max(tokens, default=0) < of_base:
            return of_base
        return max(max(tokens) + 1, len(self.source.tokenizer_source().load(AutoTokenizer)))

    @torch.no_grad()
    def merge_into(self, model: Any) -> dict[str, Factors]:
        """Change `model` so that it computes what peft's model does.

        Returns, by layer, the factors of the plain LoRAs: those that only add B A to a weight.
        """
        old_size = model.config.get_text_config().vocab_size
        new_size = self.vocab_size(model, old_size)
        if new_size != old_size:
            # New rows start as the mean. transformers adds noise to that, which would differ between processes.
            model.resize_token_embeddings(new_size, mean_resizing=False)
            for tensor in [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]:
                tensor[old_size:] = _mean_row(tensor[:old_size])

        was_tied, output_name = is_tied(model), embedding_names(model)[1]
        target = self._with_our_names(model)
        wrapped = self._open(target)
        factors = self._plain_loras(model, wrapped.peft_config["default"])
        # A merge into a tied matrix would change both layers. So each gets its own, and they are tied again if equal.
        for layer in target.get_output_embeddings().modules():
            if was_tied and type(layer) is nn.Linear:
                layer.weight = nn.Parameter(layer.weight.clone())
        says_tied = getattr(target.config, "tie_word_embeddings", False)
        target.config.tie_word_embeddings = False  # or peft would warn of what is settled here
        try:
            wrapped.merge_and_unload()
        except Exception as error:
            raise UserError(
                f"peft cannot merge {self.folder} into its base ({brief(error)}). "
                "Start from the base or from other adapters."
            ) from None
        target.config.tie_word_embeddings = says_tied
        model.set_submodule(output_name, target.get_output_embeddings())
        model.requires_grad_()
        vars(model).pop("peft_config", None)

        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        if was_tied and embedding.weight.equal(output.weight):
            output.weight = embedding.weight
        else:
            untie(model)
        if new_size > old_size and any(x[old_size].equal(_mean_row(x[:old_size])) for x in embedding_weights(model)):
            log(
                f"{self.source.name} lacks rows for its added tokens, so they start as the mean of the others. "
                "To keep the trained ones, save the adapters with save_embedding_layers=True."
            )
        return factors

    def _with_our_names(self, model: Any) -> Any:
        """`model`, or for adapters of its language model alone, the causal class around the same layers."""
        if all(key == name for key, name in remap_keys(model, self.shapes).items()):
            return model
        with torch.device("meta"):
            causal = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), trust_remote_code=False)
        causal.model = model.get_submodule(embedding_names(model)[0].rpartition(".")[0])
        causal.lm_head = model.get_output_embeddings()
        causal.name_or_path = model.name_or_path
        return causal

    def _open(self, model: Any) -> Any:
        """peft's model around `model`. Tensors that are missing or left over are refused."""
        import peft

        way_out = f"Check base_model_name_or_path and task_type in its {ADAPTER_CONFIG}."
        try:
            with warnings.catch_warnings(action="ignore"):  # of tied layers and of keys, which we settle ourselves
                wrapped: Any = peft.PeftModel.from_pretrained(model, self.folder, torch_device="cpu")
                report = wrapped.load_adapter(self.folder, "default", torch_device="cpu")  # only this reports the keys
        except Exception as error:  # peft raises all kinds
            reason = " ".join([brief(error), *map(str.strip, str(error).splitlines()[1:2])])  # line 2 has the shapes
            raise UserError(f"Cannot load {self.folder} ({reason}). {way_out}") from None

        # With the embeddings, peft saves a second copy of what it has wrapped there, and then has no place for that.
        wrapper_class = peft.utils.other.AuxiliaryTrainingWrapper
        copies = tuple(f"{name}." for name, module in wrapped.named_modules() if isinstance(module, wrapper_class))
        wrong = [key for key in report.unexpected_keys if not key.startswith(copies)]
        adapts_experts = any(".experts." in key for key in self.shapes)
        for key in report.missing_keys:
            # peft takes a shared expert's down_proj for the fused experts' too, and adds adapters that do nothing.
            layer, is_lora, _ = key.partition(".lora_")
            mistaken = is_lora and ".experts." in key and not adapts_experts
            if not mistaken or wrapped.get_submodule(layer).lora_B["default"].weight.any():
                wrong.append(key)
        if wrong:
            raise UserError(
                f"{self.folder / ADAPTER_WEIGHTS} does not fit {model.name_or_path}, at {wrong[0]}. {way_out}"
            )
        return wrapped

    def _plain_loras(self, model: Any, settings: Any) -> dict[str, Factors]:
        """Their factors. Those on quantised layers cannot be merged, so they move from peft's wrapper to the layer."""
        import peft

        factors, stored = {}, remap_keys(model, self.shapes).values()
        for name, wrapper in list(model.named_modules()):
            layer = getattr(wrapper, "base_layer", None)
            if (
                type(wrapper) is peft.tuners.lora.Linear
                and not (wrapper.lora_variant or settings.lora_bias or f"{name}.base_layer.weight" in stored)
                and settings.init_lora_weights in KEEPS_THE_BASE
            ):
                a, b = (wrapper.get_parameter(f"lora_{half}.default.weight").detach().float() for half in "AB")
                factors[name] = a, b * wrapper.scaling["default"]
            if type(layer) is QuantizedLinear:
                if name not in factors:
                    raise UserError(
                        f"{self.folder} is no plain LoRA: it changes the weights under it, which quantised ones cannot "
                        "follow. Merge it into its base with peft, and set model.name to the result."
                    )
                layer.add_lora(*factors[name])
                model.set_submodule(name, layer)
        return factors


def _mean_row(tensor: Tensor) -> Tensor:
    return tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
