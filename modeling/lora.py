"""LoRA (Hu et al. 2021, arXiv:2106.09685) through peft. The adapters sit inside the HF model and are never merged
into the weights that a trainer or a sampler holds, so the base stays the same, bit for bit.
"""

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
from support.utils import UserError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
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
    settings.base_model_name_or_path = config.model.name  # which may be a folder of adapters, merged at load
    for parameter in trained(model.eval()):
        parameter.data = parameter.data.to(dtype)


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

    stored = {name.removeprefix(PREFIX): value for name, value in load_file(folder / WEIGHTS_FILE).items()}
    found: Any = peft.set_peft_model_state_dict(model, stored)
    if found.unexpected_keys or len(stored) != len(trained(model)):
        raise UserError(f"{folder} holds other adapters than this sampler has. Give it the trainer's lora settings.")


def merged(base: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """`base`, changed in place, with the adapters of a folder added to its weights."""
    import peft

    if not (folder / WEIGHTS_FILE).exists():  # peft would unpickle a .bin file
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Save the adapters as safetensors.")
    model = peft.PeftModel.from_pretrained(base, folder).merge_and_unload().requires_grad_()
    vars(model).pop("peft_config", None)
    return model
