"""Write a model as a folder that transformers opens, or its adapters as one that peft opens.

weights/step_N, final/, a merged best/ and `eval.py --export` are all written here. `export` does it in one call. The
trainer uses `Exporter` itself, so that ranks can share out the files and a thread can write them during a pass.
"""

import copy
import hashlib
import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion

from flatgrpo.errors import log
from flatgrpo.model import loading, lora, quantize
from flatgrpo.model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    OWN_ADAPTERS,
    PEFT_PREFIX,
    WEIGHTS,
    ModelSource,
    WeightFiles,
    embedding_names,
    embedding_weights,
    has_adapters,
    is_tied,
    portable,
    trained_parameters,
)

LARGE = 5 * 10**9  # bytes, above which a model is written by layers even if it is not sharded
Tensors = dict[str, Tensor]
Written = dict[str, tuple[str, int]]  # for each key, its file and its bytes


def export(model: Any, folder: Path, original: ModelSource | None = None) -> None:
    """Write a model that this process holds whole on its CPU, as it is. See `Exporter` for `original`."""
    folder.mkdir(parents=True, exist_ok=True)
    exporter, written = Exporter(model, model.dtype, AdapterStack.under(model), original), Written()
    for file, tensors in exporter.files.items():
        written |= exporter.write(folder / file, tensors)
    exporter.finish(folder, written)


def merge_adapters(folder: Path) -> None:
    """Turn a folder of adapters into the whole model in float32. Its other files, such as the tokenizer's, stay."""
    base, model = ModelSource(str(folder)).base(), loading.load_weights(str(folder), torch.float32)
    for path in [*model_files(folder), *folder.glob("README.md")]:  # they may be hard links, so none is written to
        path.unlink()
    export(model, folder, base)


def model_files(folder: Path) -> list[Path]:
    """The weights in a folder, and the settings that go with them."""
    patterns = ("config.json", "generation_config.json", ADAPTER_CONFIG, INDEX, "*.safetensors")
    return [path for pattern in patterns for path in folder.glob(pattern)]


class Exporter:
    """The files that `save_pretrained` writes, made one at a time.

    Make it between passes. From then on it looks at no parameter through the model, because a pass in bfloat16 or a
    sharded one swaps them for a while, and LoRA's reference freezes the adapters.

    With the `original` that the model was loaded from, the folder also gets what a round trip through transformers
    would lose: tensors that the class has no place for, such as layers that predict several tokens, and the second
    name of a tied matrix.
    """

    def __init__(
        self, model: Any, dtype: torch.dtype, stack: "AdapterStack | None" = None, original: ModelSource | None = None
    ) -> None:
        self.model, self.dtype, self.stack = copy.copy(model), dtype, stack
        self.state = model.state_dict(keep_vars=True)
        self.model.get_parameter = self.state.__getitem__  # some conversions ask for a shape
        self.original = None
        # `files` says which tensors go into which file. They are the model's own, so they always have its values.
        if has_adapters(model):
            self.files: dict[str, Any] = {ADAPTER_WEIGHTS: trained_parameters(model)}
            return
        rules = getattr(model, "_weight_conversions", None)  # None if it was dequantized at load
        self.files = self._plan_files(rules or [])
        if original and rules is not None:
            self.original = WeightFiles(original, model)
            if not self.original.paths:
                log(f"{original.name} is gone, so the saved model has only the tensors that transformers loaded.")

    def _plan_files(self, rules: list[Any]) -> dict[str, Tensors]:
        state, tied_to = self.state, self.model.all_tied_weights_keys
        tensors = {name: tensor for name, tensor in state.items() if state.get(tied_to.get(name)) is not tensor}
        is_sharded = any(isinstance(tensor, DTensor) for tensor in state.values())
        if not is_sharded and self.model.num_parameters() * self.dtype.itemsize <= LARGE:
            return {WEIGHTS: tensors}

        # A file for each numbered layer, the embedding, the output layer, and the rest. Layers go by the stored name,
        # so that the parts of one stored tensor stay together.
        joins: list[Any] = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightConverter)]
        parts: dict[str, Tensors] = defaultdict(dict)
        for name, tensor in tensors.items():
            if layer := re.match(r".*?\.\d+\.", rename_source_key(name, [], joins)[0]):
                parts[layer[0]][name] = tensor
            else:
                parts[name if tensor in embedding_weights(self.model) else "the rest"][name] = tensor
        return {f"model-{n:05d}-of-{len(parts):05d}.safetensors": part for n, part in enumerate(parts.values(), 1)}

    @torch.no_grad()
    def write(self, path: Path, values: Tensors) -> Written:
        """Write one of `files`, given the whole values of its tensors."""
        if has_adapters(self.model):
            self._write_adapters(path.parent, {name.replace(".default.", "."): x for name, x in values.items()})
            return {}
        unused = {}
        if original := self.original:
            by_tensor = {self.state[name]: value for name, value in values.items()}
            second_names = [name for name in original.names.keys() - values if self.state[name] in by_tensor]
            values = values | {name: by_tensor[self.state[name]].clone() for name in second_names}
            if path.name == max(self.files):
                unused = {key: original.read_key(key) for key in original.unused}
        stored = unused | revert_weight_conversion(self.model, values)
        _save(stored, path)
        return {key: (path.name, tensor.nbytes) for key, tensor in stored.items()}

    def _write_adapters(self, folder: Path, adapters: Tensors) -> None:
        settings = self.model.peft_config["default"]
        # Loading the adapters then gives the base that they were trained on.
        metadata = {lora.QUANTIZED_AS: self.model.quantized_as} if hasattr(self.model, "quantized_as") else {}
        if self.stack:
            _save(adapters, folder / OWN_ADAPTERS, PEFT_PREFIX, **metadata)  # the run's samplers read only these
            adapters, settings = self.stack.add(adapters, settings)
        _save(adapters, folder / ADAPTER_WEIGHTS, PEFT_PREFIX, **metadata)
        settings.save_pretrained(folder)

    def finish(self, folder: Path, written: Written) -> None:
        """Add the config and the index, from all that `write` returned. It opens none of those files."""
        if has_adapters(self.model):
            return
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        config.get_text_config().update(getattr(self.model, "suspended_settings", {}))
        quantize.set_dtype(config, self.dtype)
        config.save_pretrained(folder)
        # Its `save_pretrained` refuses some generation defaults that `from_pretrained` takes.
        self.model.generation_config.to_json_file(folder / "generation_config.json")
        if WEIGHTS not in self.files:
            index = {
                "metadata": {"total_size": sum(size for _, size in written.values())},
                "weight_map": {key: file for key, (file, _) in written.items()},
            }
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def _save(tensors: Tensors, path: Path, prefix: str = "", **metadata: str) -> None:
    save_file({prefix + key: tensor.contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"} | metadata)


class AdapterStack:
    """The adapters that a run started from, so that its own can be saved as one adapter on the whole model underneath.

    peft loads one adapter on one base. Plain LoRAs add up to one of the summed rank: B1 A1 + B2 A2 = [B1 B2] [A1; A2].
    Whatever else the earlier adapters changed (embeddings, saved modules, biases, DoRA's layers) goes into the file as
    whole tensors under the base's names, which is how peft itself saves embeddings.
    """

    @staticmethod
    def under(model: Any) -> "AdapterStack | None":
        """None unless `model` has adapters, on a start that held adapters too."""
        if not has_adapters(model):
            return None
        base, *adapters = ModelSource(model.peft_config["default"].base_model_name_or_path).chain()
        return AdapterStack(base, adapters, model.get_input_embeddings().weight.dtype) if adapters else None

    def __init__(self, base: ModelSource, adapters: list[ModelSource], dtype: torch.dtype) -> None:
        """Merge the adapters once more, on the CPU, and watch what changes."""
        model = loading.load_base(base, dtype)
        was_tied, output = is_tied(model), embedding_names(model)[1]
        self.base, self.modules_to_save = base, None
        self.factors: list[tuple[str, lora.Factors]] = []  # of the plain LoRAs, with the names of their layers
        changed, before = set(), _digests(model)
        for adapter in adapters:
            plain = lora.StoredAdapter(adapter).merge_into(model)
            plain.pop(output, None)  # it may be tied, so it is saved whole
            self.factors += plain.items()
            after = _digests(model)
            changed |= {name for name, _ in after - before} - {f"{layer}.weight" for layer in plain}
            before = after

        if is_tied(model):  # loading the embedding fills both
            changed.discard(f"{output}.weight")
        elif was_tied:  # peft then gives the output layer a copy of its own
            self.modules_to_save = [output]
            changed.update(model.get_output_embeddings().state_dict(prefix=f"{output}."))
        self.tensors = {name: tensor.clone() for name, tensor in model.state_dict().items() if name in changed}

    def add(self, own: Tensors, settings: Any) -> tuple[Tensors, Any]:
        """The tensors and peft's settings of one adapter that does what the earlier ones and the run's `own` do."""
        by_layer = defaultdict(list)
        for layer, pair in self.factors:
            if f"{layer}.weight" not in self.tensors:  # a whole weight has it merged in
                by_layer[layer].append(pair)
        for layer in {name.partition(".lora_")[0] for name in own}:
            a, b = (own[f"{layer}.lora_{half}.weight"].float() for half in "AB")
            by_layer[layer].append((a, b * settings.lora_alpha / settings.r))

        stacked = {}
        rank = max(sum(len(a) for a, _ in pairs) for pairs in by_layer.values())
        for layer, pairs in by_layer.items():  # padded to one rank, since not every reader knows peft's rank_pattern
            a, b = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
            stacked[f"{layer}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
            stacked[f"{layer}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
        for name, tensor in self.tensors.items():
            layer, _, leaf = name.rpartition(".")
            stacked[f"{layer}.base_layer.{leaf}" if layer in by_layer else name] = tensor
        return stacked, replace(
            settings,
            base_model_name_or_path=portable(self.base.name),
            revision=self.base.revision,
            r=rank,
            lora_alpha=rank,
            target_modules=sorted(by_layer),
            modules_to_save=self.modules_to_save,
        )


def _digests(model: Any) -> set[tuple[str, bytes]]:
    return {
        (name, hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).digest())
        for name, tensor in model.state_dict().items()
    }
