"""LoRA (Hu et al. 2021, arXiv:2106.09685) through peft. The adapters sit inside the HF model and are never merged
into the weights that a trainer or a sampler holds, so the base stays the same, bit for bit.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from config import Config
from modeling import embeddings
from support.utils import UserError, brief

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
OWN_FILE = "own_adapters.safetensors"  # the run's own, where stacking.py has added earlier ones to WEIGHTS_FILE
PREFIX = "base_model.model."  # of the names in peft's files


def add(model: PreTrainedModel, config: Config, dtype: torch.dtype) -> None:
    """Freeze the model, and give it adapters of type `dtype` that start out changing nothing."""
    import peft  # takes a second, so only where it is used

    # head.py multiplies by the output layer's weight itself, and would miss an adapter there.
    linear = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, Conv1D)}
    linear = {name: module for name, module in linear.items() if module is not model.get_output_embeddings()}
    found = {target: [name for name in linear if f".{name}".endswith(f".{target}")] for target in config.lora.targets}
    if missing := [target for target, names in found.items() if not names]:
        choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        raise UserError(f'lora.targets has "{missing[0]}", which is no inner linear layer. Choose from: {choices}.')
    targets = [name for names in found.values() for name in names] or list(linear)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,  # type: ignore[arg-type]
        target_modules=targets,
        fan_in_fan_out=isinstance(linear[targets[0]], Conv1D),
    )
    torch.manual_seed(config.seed)  # the same start on every rank
    model.add_adapter(settings)
    settings.base_model_name_or_path = portable(config.model.name)  # which may be adapters, merged at load
    for parameter in trained(model.eval()):
        parameter.data = parameter.data.to(dtype)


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
    yield
    model.enable_adapters()


def save(model: Any, values: dict[nn.Parameter, Tensor], folder: Path) -> None:
    import peft

    named = {name: values[parameter] for name, parameter in model.named_parameters() if parameter.requires_grad}
    state = peft.get_peft_model_state_dict(model, named, save_embedding_layers=False)
    model.peft_config["default"].save_pretrained(folder)
    save_file({PREFIX + name: value.contiguous() for name, value in state.items()}, folder / WEIGHTS_FILE)


def load(model: PreTrainedModel, folder: Path) -> None:
    import peft

    path = folder / (OWN_FILE if (folder / OWN_FILE).exists() else WEIGHTS_FILE)
    stored = {name.removeprefix(PREFIX): value for name, value in load_file(path).items()}
    found: Any = peft.set_peft_model_state_dict(model, stored)
    if found.unexpected_keys or len(stored) != len(trained(model)):
        raise UserError(f"{folder} holds other adapters than this sampler has. Give it the trainer's lora settings.")


def merged(base: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """`base`, changed in place, with the adapters of a folder added to its weights."""
    return merge(opened(base, folder), folder)


def opened(base: PreTrainedModel, folder: Path) -> Any:
    """peft's model of a folder, around `base`."""
    import peft
    from peft.utils.other import AuxiliaryTrainingWrapper

    if not (folder / WEIGHTS_FILE).exists():  # peft would unpickle a .bin file
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Save the adapters as safetensors.")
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
    if wrong := [*found.missing_keys, *(key for key in found.unexpected_keys if not key.startswith(copied))]:
        raise UserError(f"{folder / WEIGHTS_FILE} does not fit {base.name_or_path}, at {wrong[0]}. {way_out}")
    return wrapped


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
