"""For a curriculum: each group that a step sampled, with its rewards, whether or not dynamic sampling kept it.

A sampler stores these in the metadata of its part, so they are written, abandoned and sampled again with the part.
Before a step's rollouts are pruned, the trainer copies them to curriculum/step_N.json.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from flatgrpo import nfs, rollouts
from flatgrpo.errors import UserError
from flatgrpo.files import atomic, step_name
from flatgrpo.runs import versions

KEY = "curriculum"


class Outcome(TypedDict):
    slot: int  # see prompting/mixing.py
    source: str
    digest: str  # of the source's rows, without which `prompt_id` means nothing
    prompt_id: int
    rewards: list[float]  # those that are not None


@nfs.retried
def read(output_dir: Path, step: int) -> list[Outcome]:
    """Those of a step that has been trained on, by slot. One that was sampled without a curriculum has none."""
    folder, copy = rollouts.step_folder(output_dir, step), _copy(output_dir, step)

    def settled() -> bool:
        """The trainer has had all the parts. Without one that shows late here, the samplers' plans would differ."""
        if rollouts.complete_parts(folder) or not folder.exists():
            return True
        newest = versions.newest(output_dir)
        return newest is not None and newest.number <= step  # a resume has abandoned the step, and so this plan

    nfs.refresh(output_dir, folder.parent, folder)
    if not nfs.shows(settled, output_dir / "weights", folder.parent, folder):
        raise UserError(f"{folder} lacks a part that was trained on. Restore it, or move the folder away.")
    try:
        if found := _in_parts(folder):
            return found
    except (UserError, FileNotFoundError):
        if folder.exists():  # or else it was pruned while we read it
            raise
    nfs.refresh(output_dir, copy.parent)
    try:
        return json.loads(copy.read_text())
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {copy} ({error}). Restore it, or move it away to go on without it.") from None


def keep(output_dir: Path, step: int) -> None:
    """Call it before the step's rollouts are deleted."""
    found = []
    with suppress(UserError):  # a file that was damaged after its step must not stop the trainer
        found = _in_parts(rollouts.step_folder(output_dir, step))
    if found:
        with atomic(_copy(output_dir, step)) as temporary:
            temporary.write_text(json.dumps(found))


def _in_parts(folder: Path) -> list[Outcome]:
    found = [
        outcome for part in rollouts.complete_parts(folder) or () for outcome in rollouts.metadata(part, KEY) or ()
    ]
    return sorted(found, key=lambda outcome: outcome["slot"])


def _copy(output_dir: Path, step: int) -> Path:
    return output_dir / KEY / f"{step_name(step)}.json"
