"""Read the weights of a checkpoint without the trainer, its optimizer, or any trust in the folder."""

import pickle
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from transformers import PreTrainedModel

from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief
from flatgrpo.model import embeddings, lora, rwkv, textual, vision

INDEX_CLASSES = {
    "torch": ("Size", "float64", "float32", "bfloat16", "float16", "int64", "int32", "uint8", "bool"),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # where it was saved, which nothing uses
            return PurePosixPath
        if name not in INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f".metadata asks for {module}.{name}, which is no part of a checkpoint")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's own would run whatever .metadata tells it to. The tensors it reads with `weights_only`."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with open(Path(self.path) / ".metadata", "rb") as file:
            return _IndexUnpickler(file).load()


@torch.no_grad()
def read(folder: Path, model: PreTrainedModel, config: Config, dtype: torch.dtype) -> None:
    """Copy the trained weights into `model` one by one, rounded to `dtype` as the trainer publishes them."""
    try:
        index = (reader := _Reader(folder)).read_metadata().state_dict_metadata
        names = [key.removeprefix("model.") for key in index if key.startswith("model.")]
        stored = {new: old for old, new in textual.whole_names(model, names).items()}  # see textual.py
        embedding, output = (f"{layer}.weight" for layer in embeddings.names(model))
        if embedding in stored and output in stored:  # the two may have been equal in our type at the start
            embeddings.untie(model)
        trained = _trained(model, config)
        # Release 34b1397 kept the output layer tied under adapters that change it, and so did not store it.
        was_tied = trained.pop(output, None) if output not in stored else None
        if missing := [name for name in trained if name not in stored]:
            raise ValueError(f"it lacks {missing[0]}")
        tensors = {stored[name]: parameter.detach() for name, parameter in trained.items()}
        with warnings.catch_warnings(action="ignore"):  # that this is one process
            dcp.load({"model": tensors}, storage_reader=reader, no_dist=True)
    except torch.OutOfMemoryError:
        raise
    except (Exception, dcp.CheckpointException) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        raise UserError(f"Cannot read {folder} ({brief(cause)}). Choose another step.") from None
    divisors = rwkv.divisors(model, folder)
    for parameter in trained.values():
        parameter.copy_(parameter.mul_(divisors.get(parameter, 1)).to(dtype))
    if was_tied is not None:
        was_tied.copy_(trained[embedding])


def _trained(model: PreTrainedModel, config: Config) -> dict[str, torch.nn.Parameter]:
    frozen = set() if config.train.vision else vision.tower_parameters(model)
    learning = set(lora.trained(model)) if config.lora.rank else set(model.parameters()) - frozen
    return {name: parameter for name, parameter in model.named_parameters() if parameter in learning}
