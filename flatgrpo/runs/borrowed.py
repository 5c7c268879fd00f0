"""Another run may prune its weights/ and best/ at any time. So a run that starts from one keeps its own, in base/."""

import os
import shutil
import zlib
from pathlib import Path

from flatgrpo import nfs
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, wait_for
from flatgrpo.runs import resume, storage, versions


@nfs.retried
def keep(config: Config) -> None:
    """Copy the policy's start and the teacher, if they are such models and that is still to do."""
    for name in (config.model.name, config.loss.teacher):
        source, copy = Path(os.path.realpath(name)), _place(config, name)  # weights/latest may move on meanwhile
        if (
            not name
            or source.parent.name not in ("weights", "best_steps")
            or (version := versions.read(source)) is None
        ):
            continue
        with wait_for(lambda: storage.try_lock(config.output_dir, "base"), f"waiting for {copy}", 60):
            if not copy.exists():
                with atomic(copy) as temporary:
                    files = sorted(os.listdir(source))
                    shutil.copytree(source, temporary, copy_function=storage.link_or_copy)
                    if sorted(os.listdir(temporary)) != files or versions.read(source) != version:
                        raise UserError(f"{name} was pruned while it was copied. Name a version that is still there.")
            elif versions.read(copy) != version:
                log(f"{name} holds other weights now. This run goes on with those that it began with, in {copy}.")


def resolved(config: Config) -> Config:
    """The settings to load models by: with the run's copies in place of the names that were given."""
    config = resume.as_begun(config)
    model, teacher = (
        str(copy) if name and (copy := _place(config, name)).is_dir() else name
        for name in (config.model.name, config.loss.teacher)
    )
    sections = {"model": config.model.model_copy(update={"name": model})}
    return config.model_copy(update=sections | {"loss": config.loss.model_copy(update={"teacher": teacher})})


def _place(config: Config, name: str) -> Path:
    return config.output_dir / "base" / f"{Path(name).name}-{zlib.crc32(os.fsencode(name)):08x}"
