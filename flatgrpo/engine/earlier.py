"""Load a step that a run has kept, just as the run's sampler held it."""

import tempfile
from pathlib import Path

from flatgrpo.config import Config
from flatgrpo.engine import engines
from flatgrpo.engine.sampling import Model
from flatgrpo.engine.vllm import Vllm
from flatgrpo.runs import checkpoints, kept, versions
from flatgrpo.runs.versions import Version


def load(config: Config, step: int) -> tuple[Model, Version]:
    model = engines.load(config, in_run=bool(config.lora.rank))
    found = kept.find(config, step)  # only now: a run in progress may have pruned while the base was loading
    if found.folder and found.is_checkpoint and not isinstance(model, Vllm):
        checkpoints.read(found.folder, model, config, kept.published_dtype(config))
    elif found.folder:
        with tempfile.TemporaryDirectory(prefix="flatgrpo-step-") as run:  # an engine takes weights from a run folder
            (folder := versions.folder(Path(run), step)).parent.mkdir()
            if found.is_checkpoint:
                kept.as_published(config, found, folder)
            else:
                folder.symlink_to(found.folder.absolute())
            if not engines.load_weights(model, found.version, config.model_copy(update={"output_dir": Path(run)})):
                raise kept.pruned(found)
    return model, found.version
