"""LoRA (Hu et al. 2021, arXiv:2106.09685) through peft. The adapters sit inside the HF model and are never merged
into the weights that a trainer or a sampler holds, so the base stays the same, bit for bit.
"""

import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import embeddings, experts, quantize as quantized, textual, vision
from flatgrpo.model.lineage import CONFIG_FILE, WEIGHTS_FILE

OWN_FILE = "own_adapters.safetensors"  # the run's own, where stacking.py has added earlier ones to WEIGHTS_FILE
PREFIX = "base_model.model."  # of the names in peft's files


def add(model: PreTrainedModel, config: Config, dtype: torch.dtype) -> None:
    """Freeze the model, and give it adapters of type `dtype` that start out changing nothing."""
    import peft  # takes a second, so only where it is used

    layers, weights = _targets(model, config)
    settings = peft.LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,  # type: ignore[arg-type]
        target_modules=layers,
        target_parameters=weights or None,
        fan_in_fan_out=bool(layers) and isinstance(model.get_submodule(layers[0]), Conv1D),
        **base_class(model),
    )
    has_experts = bool(experts.fused(model))
    torch.manual_seed(config.seed)  # the same start on every rank
    model.add_adapter(settings)
    settings.base_model_name_or_path = portable(config.model.name)  # which may be adapters, merged at load
    # peft took a quantised Conv1D for a linear layer. Whoever opens the adapters finds a Conv1D.
    settings.fan_in_fan_out |= any(getattr(layer, "was", None) is Conv1D for layer in model.modules())
    if has_experts:  # peft shortens a long list to names such as down_proj, and on load takes those for the experts'
        settings.target_modules = layers
    for parameter in trained(model.eval()):
        parameter.data = parameter.data.to(dtype)


def _targets(model: PreTrainedModel, config: Config) -> tuple[list[str], list[str]]:
    """The linear layers and the fused experts' weights that get adapters."""
    frozen = set() if config.train.vision else vision.tower_parameters(model)
    every = {name: layer for name, layer in _linear(model).items() if _adaptable(model, name)}
    linear = [name for name, layer in every.items() if frozen.isdisjoint(layer.parameters())]
    fused = [name for name, weight in experts.fused(model).items() if weight not in frozen]
    layers, weights = [], []
    for target in config.lora.targets:
        if found := _named(target, linear):
            layers += found
        elif found := [name for name in fused if _named(target, [name, name.rpartition(".")[0]])]:
            weights += found
        elif _named(target, every) and any(_named(other, linear) for other in config.lora.targets):
            log(f'lora.targets has "{target}", which is only in the vision tower. Set train.vision to adapt it.')
        else:
            choices = sorted({name.rpartition(".")[2] for name in linear})
            choices += sorted({".".join(name.split(".")[-2:]) for name in fused})
            raise UserError(
                f'lora.targets has "{target}", which is no inner linear layer that can take an adapter. '
                f"Choose from: {', '.join(choices)}." + " The vision tower's need train.vision." * bool(frozen)
            )
    return (layers, weights) if config.lora.targets else (linear, [])


def _named(target: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _linear(model: PreTrainedModel) -> dict[str, Any]:
    # head.py multiplies by the output layer's weight itself, and would miss an adapter there.
    output, kinds = model.get_output_embeddings(), (nn.Linear, Conv1D, quantized.Linear)
    return {name: m for name, m in model.named_modules() if type(m) in kinds and m is not output}


def _adaptable(model: PreTrainedModel, name: str) -> bool:
    """Not the projections of a state-space layer that peft refuses, or whose weight is used without a call."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    parent, _, leaf = name.rpartition(".")
    if not hasattr(model.get_submodule(parent), "A_log"):
        return True
    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, leaf)
    except ValueError:
        return False
    return leaf != "dt_proj"


def base_class(model: PreTrainedModel) -> dict[str, Any]:
    """The settings from which peft's auto classes learn how to load the base."""
    if not vision.takes_images(model.config):
        return {"task_type": "CAUSAL_LM"}
    return {"auto_mapping": {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}}


def note_on_experts(model: Any) -> str | None:
    """What to tell the user, if the adapters leave out the fused experts."""
    settings, fused = model.peft_config["default"], experts.fused(model)
    if not fused or settings.target_parameters:
        return None
    names = {name.rpartition(".")[2] for name in settings.target_modules} | {name.split(".")[-2] for name in fused}
    return f"LoRA does not reach the fused experts. To adapt them too, set lora.targets = {json.dumps(sorted(names))}."


def portable(name: str) -> str:
    """A model's name that means the same in any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def has_adapters(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def trained(model: PreTrainedModel) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def switched_off(model: PreTrainedModel) -> Iterator[None]:
    model.disable_adapters()
    try:
        yield
    finally:  # they are frozen meanwhile, so the checkpoint that follows an error would lack them
        model.enable_adapters()


def save(model: Any, values: dict[nn.Parameter, Tensor], folder: Path) -> None:
    save_named(model, {name: values[x] for name, x in model.named_parameters() if x.requires_grad}, folder)


def save_named(model: Any, named: dict[str, Tensor], folder: Path) -> None:
    """From values by their names in the model. It looks at no parameter, so a pass may be running."""
    import peft

    state = peft.get_peft_model_state_dict(model, named, save_embedding_layers=False)
    model.peft_config["default"].save_pretrained(folder)
    write(model, state, folder)


def write(model: PreTrainedModel, state: dict[str, Tensor], folder: Path) -> None:
    named = {PREFIX + name: value.contiguous() for name, value in state.items()}
    save_file(named, folder / WEIGHTS_FILE, quantized.metadata(model))


def trained_on(folder: Path) -> str:
    """The kind of quantised base that `write` recorded, if any."""
    try:
        with safe_open(path := folder / WEIGHTS_FILE, "pt") as file:
            kind = (file.metadata() or {}).get(quantized.TRAINED_ON, "")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} ({brief(error)}). Save or download the adapters again.") from None
    if kind not in ("", "nf4", "int8"):
        raise UserError(f"{path} was trained on a base quantised as {kind!r}. Open it with the version that wrote it.")
    return kind


def load(model: PreTrainedModel, folder: Path) -> None:
    import peft

    path = folder / (OWN_FILE if (folder / OWN_FILE).exists() else WEIGHTS_FILE)
    stored = {name.removeprefix(PREFIX): value for name, value in load_file(path).items()}
    stored = {new: stored[old] for old, new in textual.whole_names(model, stored).items()}
    tower = vision.tower_parameters(model)
    for name, layer in _linear(model).items():  # release 34b1397 had adapters here too, which no gradient reached
        half = stored.get(f"{name}.lora_B.weight")
        if half is not None and not half.any() and (layer.weight in tower or not _adaptable(model, name)):
            del stored[f"{name}.lora_A.weight"], stored[f"{name}.lora_B.weight"]
    found: Any = peft.set_peft_model_state_dict(model, stored)
    if found.unexpected_keys or len(stored) != len(trained(model)):
        raise UserError(f"{folder} holds other adapters than this sampler has. Give it the trainer's lora settings.")


def merged(base: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """`base`, changed in place, with the adapters of a folder added to its weights, or beside quantised ones."""
    with textual.fitting(base, stored_names(folder)) as model:
        wrapped = opened(model, folder)
        quantized.absorb(model, wrapped.peft_config["default"], folder)
        merge(wrapped, folder)
    return base


def stored_names(folder: Path) -> list[str]:
    if not (folder / WEIGHTS_FILE).exists():  # peft would unpickle a .bin file
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Save the adapters as safetensors.")
    with safe_open(folder / WEIGHTS_FILE, "pt") as file:
        return [name.removeprefix(PREFIX) for name in file.keys()]  # noqa: SIM118 (it is no dict)


def opened(base: PreTrainedModel, folder: Path) -> Any:
    """peft's model of a folder, around `base`."""
    import peft
    from peft.utils.other import AuxiliaryTrainingWrapper

    way_out = f"Check base_model_name_or_path and task_type in its {CONFIG_FILE}."
    try:
        with warnings.catch_warnings(action="ignore"):  # of tied layers and of keys, which we settle ourselves
            wrapped = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
            found = wrapped.load_adapter(folder, "default", torch_device="cpu")  # only this tells what did not fit
    except Exception as error:  # peft raises all kinds
        reason = " ".join([brief(error), *map(str.strip, str(error).splitlines()[1:2])])  # the second line has shapes
        raise UserError(f"Cannot load {folder} ({reason}). {way_out}") from None
    # With the embeddings, peft saves a second copy of what it has wrapped there, and then has no place for that.
    copied = tuple(f"{name}." for name, m in wrapped.named_modules() if isinstance(m, AuxiliaryTrainingWrapper))
    missing = found.missing_keys
    if not any(".experts." in name for name in stored_names(folder)):
        # peft takes a shared expert's down_proj for the fused experts' too, and gives those adapters that add nothing.
        missing = [
            key for key in missing if not (".experts." in key and ".lora_" in key and _adds_nothing(wrapped, key))
        ]
    if wrong := [*missing, *(key for key in found.unexpected_keys if not key.startswith(copied))]:
        raise UserError(f"{folder / WEIGHTS_FILE} does not fit {base.name_or_path}, at {wrong[0]}. {way_out}")
    return wrapped


def _adds_nothing(wrapped: Any, key: str) -> bool:
    layer = wrapped.get_submodule(key.partition(".lora_")[0])
    return not layer.lora_B["default"].weight.any()


def merge(wrapped: Any, folder: Path) -> PreTrainedModel:
    """A plain model that computes what peft's does."""
    base = wrapped.get_base_model()
    # A merge into a tied matrix would change both layers. So each gets its own, and they are tied again if still equal.
    was_tied = not {*base.get_input_embeddings().parameters()}.isdisjoint(base.get_output_embeddings().parameters())
    for layer in base.get_output_embeddings().modules() if was_tied else ():
        if type(layer) is nn.Linear:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    setting = getattr(base.config, "tie_word_embeddings", False)
    base.config.tie_word_embeddings = False  # or peft warns of what is settled here
    try:
        model = wrapped.merge_and_unload().requires_grad_()
    except Exception as error:
        raise UserError(
            f"peft cannot merge {folder} into its base ({brief(error)}). Start from the base or from other adapters."
        ) from None
    model.config.tie_word_embeddings = setting
    vars(model).pop("peft_config", None)
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    if was_tied and torch.equal(embedding.weight, output.weight):
        output.weight = embedding.weight
    else:
        embeddings.untie(model)
    return model
