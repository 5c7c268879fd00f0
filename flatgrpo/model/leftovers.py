"""The tensors of a checkpoint that a round trip through transformers would lose.

It drops on load what its class has no place for, such as layers that predict several tokens. Of two names for one
tied matrix, it saves one.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from flatgrpo.errors import log
from flatgrpo.model import lineage
from flatgrpo.model.lineage import Source

SINGLE, INDEX, OWN = "model.safetensors", "model.safetensors.index.json", "model-leftovers.safetensors"


def restore(model: Any, values: dict[nn.Parameter, Tensor], original: Source, folder: Path) -> None:
    """Add them to the folder that `model` was saved to. `values` stand in for its tied weights.

    Of several files it opens only the index, since other machines may have written the rest.
    """
    if (rules := getattr(model, "_weight_conversions", None)) is None:  # dequantized, so the old tensors mean nothing
        return
    if not (stored := files(original)):
        log(f"{original.name} is gone, so the saved model has only the tensors that transformers loaded from it.")
    index = json.loads((folder / INDEX).read_text()) if (folder / INDEX).exists() else None
    saved = index["weight_map"] if index else files(Source(str(folder)))
    state = model.state_dict(keep_vars=True)
    uses = Counter(map(id, state.values()))
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def loaded_as(key: str) -> str:
        return key if key in state else rename_source_key(key, renamings, converters, model.base_model_prefix, state)[0]

    written, extra = set(map(loaded_as, saved)), {}
    for key in stored.keys() - saved.keys():
        if (name := loaded_as(key)) not in state:
            with safe_open(stored[key], "pt") as file:
                extra[key] = file.get_tensor(key)
        elif name not in written and uses[id(state[name])] > 1:
            extra[key] = values.get(state[name], state[name]).clone()
    if extra and index:
        save_file(extra, folder / OWN, {"format": "pt"})
        index["weight_map"] |= dict.fromkeys(extra, OWN)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in extra.values())
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
    elif extra:
        save_file(load_file(folder / SINGLE) | extra, folder / OWN, {"format": "pt"})
        (folder / OWN).replace(folder / SINGLE)


def files(source: Source) -> dict[str, Path]:
    """The file of each tensor."""
    names = {SINGLE}
    if not lineage.find(source, SINGLE) and (index := lineage.find(source, INDEX)):
        names = set(json.loads(index.read_text())["weight_map"].values())
    found: dict[str, Path] = {}
    for path in filter(None, (lineage.find(source, name) for name in names)):
        with safe_open(path, "pt") as file:
            found |= dict.fromkeys(file.keys(), path)
    return found
