"""Save and load the trained weights and the optimizer with torch distributed checkpoint.

Tensors are stored by parameter name, so any number of ranks can load them, sharded or not. The index of a checkpoint,
.metadata, is a pickle of torch's: resume only from folders that you trust.
"""

import warnings
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from flatgrpo import nfs
from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief
from flatgrpo.files import flush, step_name, write_json, writing
from flatgrpo.model import rwkv, textual
from flatgrpo.runs import resume, storage
from flatgrpo.runs.resume import Progress
from flatgrpo.trainer import distributed as ranks, together
from flatgrpo.trainer.distributed import World

Named = dict[str, nn.Parameter]
warnings.filterwarnings("ignore", message="torch.distributed is disabled")  # one process is no mistake


def save(model: nn.Module, optimizer: Optimizer, progress: Progress, config: Config, world: World) -> None:
    """Write checkpoints/step_N, unless it is there."""
    if ranks.from_zero(world, lambda: resume.checkpointed_step(config.output_dir)) != progress.step:
        write(trained(model), optimizer, progress, config, world)


def write(parameters: Named, optimizer: Optimizer, progress: Progress, config: Config, world: World) -> None:
    """Write checkpoints/step_N. Only then delete what it replaces."""
    root = config.output_dir / "checkpoints"
    folder = root / step_name(progress.step)

    def describe() -> None:
        flush(config.output_dir / "metrics.jsonl")
        rwkv.mark(temporary, parameters)
        write_json(temporary / resume.PROGRESS_FILE, {"format_version": resume.FORMAT_VERSION} | asdict(progress))

    def prune() -> None:
        oldest = list(storage.numbered(root))[-config.checkpoint.keep_last :][0]
        storage.prune(root, oldest, config.checkpoint.keep_every)
        storage.discard([*config.output_dir.glob(".abandoned.old"), *config.output_dir.glob("abandoned")])

    with together.atomic(world, folder) as temporary:
        with writing(folder):
            # Copying ahead from a GPU would pin every copy, at its size rounded up, and torch never gives that back.
            writer = dcp.FileSystemWriter(temporary, per_thread_copy_ahead=0)
            _move(dcp.save, parameters, optimizer, world, storage_writer=writer)
        together.zero(world, folder, describe)
    together.zero(world, root, prune)


def load(model: Any, optimizer: Optimizer, progress: Progress, config: Config, world: World) -> None:
    folder = config.output_dir / "checkpoints" / step_name(progress.step)
    nfs.refresh(config.output_dir, folder.parent, folder)
    if world.rank:  # rank zero has seen it
        nfs.shows((folder / resume.PROGRESS_FILE).exists, folder.parent, folder)
    try:
        # Make the optimizer's state from the stored shapes. Stepping it to create the state would count a step.
        index = nfs.retried(dcp.FileSystemReader(folder).read_metadata)().state_dict_metadata
        names = _stored_names(model, index)
        parameters = {name: parameter for parameter, name in names.items()}
        for key, stored in index.items():
            name, _, entry = key.removeprefix("optimizer.").rpartition(".")
            if key.startswith("optimizer.") and isinstance(stored, TensorStorageMetadata) and name in parameters:
                parameter = parameters[name]
                alone = torch.zeros((), dtype=stored.properties.dtype, device=parameter.device)  # a counter
                optimizer.state[parameter][entry] = torch.zeros_like(parameter) if stored.size else alone
        # Release 34b1397 kept the output layer tied under adapters that change it, and so did not store it.
        output = model.get_output_embeddings().weight
        was_tied = output if output in names and f"model.{names[output]}" not in index else None
        wanted = {name: parameter for name, parameter in parameters.items() if parameter is not was_tied}
        nfs.retried(_move)(dcp.load, wanted, optimizer, world, storage_reader=dcp.FileSystemReader(folder))
        if was_tied is not None:
            embedding = model.get_input_embeddings().weight
            was_tied.detach().copy_(embedding.detach())
            optimizer.state[was_tied] = {entry: value.clone() for entry, value in optimizer.state[embedding].items()}
        for parameter, divisor in rwkv.divisors(model, folder).items():
            parameter.detach().mul_(divisor)
            for entry, power in {"exp_avg": 1, "exp_avg_sq": 2}.items() if optimizer.state.get(parameter) else ():
                optimizer.state[parameter][entry].div_(divisor**power)
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except Exception as error:
        way_out = "If its files are damaged, move it away to use the one before."
        raise UserError(f"Cannot load {folder} ({brief(error)}). {way_out}") from None


def _stored_names(model: Any, index: dict[str, Any]) -> dict[nn.Parameter, str]:
    """Each trained parameter's name in a checkpoint.

    One of release 34b1397 may have the names of the language model alone, or hold a vision tower that is now frozen.
    """
    stored = [key.removeprefix("model.") for key in index if key.startswith("model.")]
    old = {new: name for name, new in textual.whole_names(model, stored).items()}
    return {parameter: old.get(name, name) for name, parameter in trained(model).items()}


def trained(model: nn.Module) -> Named:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def _move(save_or_load: Any, parameters: Named, optimizer: Optimizer, world: World, **files: Any) -> None:
    tensors = {
        "model": dict(parameters),
        "optimizer": {name: state for name, p in parameters.items() if (state := optimizer.state.get(p))},
    }
    try:
        save_or_load(tensors, **files, process_group=world.control)
    except dcp.CheckpointException as error:  # it wraps each rank's error, and `except Exception` does not catch it
        raise next(iter(error.failures.values()))[0] from None
