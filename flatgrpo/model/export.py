"""Write a model as a folder that transformers opens, or its adapters as one that peft opens.

weights/step_N, final/, a merged best/ and `eval.py --export` are all written here. `export` does it in one call. The
trainer uses `Exporter` itself, so that ranks can share out the files and a thread can write them during a pass.
"""

import copy
import hashlib
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from flatgrpo.errors import log
from flatgrpo.model import loading
from flatgrpo.model.lora import QUANTIZED_AS, Factors, StoredAdapter
from flatgrpo.model.quantize import set_dtype
from flatgrpo.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource, portable
from flatgrpo.model.state_dict import (
    INDEX,
    OWN_ADAPTERS,
    PEFT_PREFIX,
    WEIGHTS,
    WeightFiles,
    embedding_names,
    has_adapters,
    is_tied,
    trained_parameters,
)

LARGE = 5 * 10**9  # bytes, above which a model is written by layers even if it is not sharded
Tensors = dict[str, Tensor]


def export(model: Any, folder: Path, original: ModelSource | None = None) -> None:
    """Write a model that this process holds whole on its CPU, as it is. See `Exporter` for `original`."""
    folder.mkdir(parents=True, exist_ok=True)
    exporter = Exporter(model, model.dtype, AdapterStack.under(model), original)
    exporter.finish(folder, {file: exporter.write(folder, file, tensors) for file, tensors in exporter.files.items()})


def merge_adapters(folder: Path) -> None:
    """Turn a folder of adapters into the whole model in float32. Its other files, such as the tokenizer's, stay."""
    source = ModelSource(str(folder))
    base, model = source.base(), loading.load_weights(source.name, torch.float32)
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
        # Which tensors go into which file. They are the model's own, so they always have the present values.
        self.files = {ADAPTER_WEIGHTS: trained_parameters(model)} if has_adapters(model) else self._plan_files()
        # A model that was dequantized at load has no conversions, and its old tensors mean nothing any more.
        has_original = original and not has_adapters(model) and getattr(model, "_weight_conversions", None) is not None
        self.original = WeightFiles(original, model) if original and has_original else None
        if original and self.original and not self.original.paths:
            log(f"{original.name} is gone, so the saved model has only the tensors that transformers loaded from it.")

    def _plan_files(self) -> dict[str, Any]:
        model = self.model
        # transformers finds ties by address, and shards have none. So each tensor gets a stand-in.
        stand_ins = {tensor: torch.zeros(1) for tensor in self.state.values()}
        ignored = model._keys_to_ignore_on_save or ()
        named = {name: stand_ins[tensor] for name, tensor in self.state.items() if name not in ignored}
        tensors = {name: self.state[name] for name in remove_tied_weights_from_state_dict(named, model)}
        is_sharded = any(isinstance(tensor, DTensor) for tensor in stand_ins)
        if not is_sharded and sum(map(torch.numel, stand_ins)) * self.dtype.itemsize <= LARGE:
            return {WEIGHTS: tensors}

        # A file for each numbered layer, the embedding, the output layer, and the rest. Layers go by the stored name,
        # so that the parts of one stored tensor stay together.
        rules = getattr(model, "_weight_conversions", None) or []
        joins: list[Any] = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightConverter)]
        large = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        parts: dict[str, Tensors] = defaultdict(dict)
        for name, tensor in tensors.items():
            layer = re.match(r".*?\.\d+\.", rename_source_key(name, [], joins)[0])
            if layer:
                parts[layer[0]][name] = tensor
            else:
                parts[name if tensor in large else "the rest"][name] = tensor
        return {f"model-{n:05d}-of-{len(parts):05d}.safetensors": part for n, part in enumerate(parts.values(), 1)}

    @torch.no_grad()
    def write(self, folder: Path, file: str, values: Tensors) -> dict[str, int]:
        """Write one of `files`, given the whole values of its tensors. Returns the bytes of each stored tensor."""
        if has_adapters(self.model):
            self._write_adapters(folder, {name.replace(".default.", "."): value for name, value in values.items()})
            return {}
        unused = {}
        if self.original:
            by_tensor = {self.state[name]: value for name, value in values.items()}
            second_names = [
                name for name in self.original.names.keys() - values.keys() if self.state[name] in by_tensor
            ]
            values = values | {name: by_tensor[self.state[name]].clone() for name in second_names}
            if file == max(self.files):
                unused = {key: self.original.read_key(key) for key in self.original.unused}
        stored = unused | revert_weight_conversion(self.model, values)
        _save(stored, folder / file)
        return {key: tensor.nbytes for key, tensor in stored.items()}

    def _write_adapters(self, folder: Path, adapters: Tensors) -> None:
        settings = self.model.peft_config["default"]
        files = {ADAPTER_WEIGHTS: adapters}
        if self.stack:
            stacked, settings = self.stack.add(adapters, settings)
            files = {ADAPTER_WEIGHTS: stacked, OWN_ADAPTERS: adapters}  # the run's samplers read only its own
        # Loading the adapters then gives the base that they were trained on.
        metadata = {QUANTIZED_AS: self.model.quantized_as} if hasattr(self.model, "quantized_as") else {}
        for file, tensors in files.items():
            _save({PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}, folder / file, **metadata)
        settings.save_pretrained(folder)

    def finish(self, folder: Path, written: dict[str, dict[str, int]]) -> None:
        """Add the config and the index, from what `write` returned for each file. It opens none of those."""
        if has_adapters(self.model):
            return
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        config.get_text_config().update(getattr(self.model, "suspended_settings", {}))
        set_dtype(config, self.dtype)
        config.save_pretrained(folder)
        # Its `save_pretrained` refuses some generation defaults that `from_pretrained` takes.
        self.model.generation_config.to_json_file(folder / "generation_config.json")
        if WEIGHTS not in written:
            index = {
                "metadata": {"total_size": sum(sum(sizes.values()) for sizes in written.values())},
                "weight_map": {key: file for file in written for key in written[file]},
            }
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def _save(tensors: Tensors, path: Path, **metadata: str) -> None:
    save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"} | metadata)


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
        factors: list[tuple[str, Factors]] = []
        changed, before = set(), _digests(model)
        for adapter in adapters:
            plain = StoredAdapter(adapter).merge_into(model)
            plain.pop(output, None)  # it may be tied, so it is saved whole
            factors += plain.items()
            after = _digests(model)
            changed |= {name for name, _ in after - before} - {f"{layer}.weight" for layer in plain}
            before = after

        self.base = base
        self.modules_to_save = None
        if was_tied and is_tied(model):  # loading the embedding fills both
            changed.discard(f"{output}.weight")
        elif was_tied:  # peft then gives the output layer a copy of its own
            self.modules_to_save = [output]
            changed.update(model.get_output_embeddings().state_dict(prefix=f"{output}."))
        self.factors = [(layer, pair) for layer, pair in factors if f"{layer}.weight" not in changed]
        self.tensors = {name: tensor.clone() for name, tensor in model.state_dict().items() if name in changed}

    def add(self, own: Tensors, settings: Any) -> tuple[Tensors, Any]:
        """The tensors and peft's settings of one adapter that does what the earlier ones and the run's `own` do."""
        import peft

        by_layer: dict[str, list[Factors]] = defaultdict(list)
        for layer, pair in self.factors:
            by_layer[layer].append(pair)
        for layer in dict.fromkeys(name.partition(".lora_")[0] for name in own):
            a, b = own[f"{layer}.lora_A.weight"].float(), own[f"{layer}.lora_B.weight"].float()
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
        return stacked, peft.LoraConfig(
            base_model_name_or_path=portable(self.base.name),
            revision=self.base.revision,
            r=rank,
            lora_alpha=rank,
            target_modules=sorted(by_layer),
            modules_to_save=self.modules_to_save,
            fan_in_fan_out=settings.fan_in_fan_out,
            task_type=settings.task_type,
            auto_mapping=settings.auto_mapping,
        )


def _digests(model: Any) -> set[tuple[str, bytes]]:
    return {
        (name, hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).digest())
        for name, tensor in model.state_dict().items()
    }
