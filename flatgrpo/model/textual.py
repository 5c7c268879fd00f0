"""Files that were saved from the language model of a multimodal checkpoint alone.

AutoModelForCausalLM opens Qwen3.5, Llama 4 and others without their vision tower, and names the layers otherwise.
Adapters that were made so, and all that release 34b1397 stored of such models, have those names.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from flatgrpo.model import embeddings, vision


def prefixes(model: PreTrainedModel) -> dict[str, str]:
    """How names start in the causal class, and how in `model`, where the two differ."""
    causal: Any = vision.takes_images(model.config) and MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), False)
    if not causal or isinstance(model, causal):
        return {}
    embedding, output = embeddings.names(model)
    decoder = embedding.rpartition(".")[0]
    parts = {name.partition(".")[0] for name in model.get_submodule(decoder).state_dict()}
    pairs = {f"model.{part}": f"{decoder}.{part}" for part in parts} | {"lm_head": output}
    return {f"{old}.": f"{new}." for old, new in pairs.items() if old != new}


def whole_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """What each of the names, of either kind, is in `model`."""
    starts = prefixes(model).items()
    return {
        name: next((new + f"{name}."[len(old) :] for old, new in starts if f"{name}.".startswith(old)), f"{name}.")[:-1]
        for name in names
    }


@contextmanager
def fitting(model: PreTrainedModel, names: Iterable[str]) -> Iterator[PreTrainedModel]:
    """The model that has these names: `model`, or the causal class around its layers. Changes reach `model`."""
    if all(old == new for old, new in whole_names(model, names).items()):
        yield model
        return
    with torch.device("meta"):
        causal = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), trust_remote_code=False)
    embedding, output = embeddings.names(model)
    causal.model, causal.lm_head = model.get_submodule(embedding.rpartition(".")[0]), model.get_output_embeddings()
    causal.name_or_path = model.name_or_path
    yield causal
    model.set_submodule(output, causal.lm_head)
    if not embeddings.tied(model):
        embeddings.untie(model)
