"""Which weights are the newest, and whether a rollout came from weights that led to them.

A resume goes back to a checkpoint, so version numbers come round again. A version's id is therefore its number and
the attempt that made it: one attempt is one start of the trainer.
"""

import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from flatgrpo import nfs
from flatgrpo.files import atomic, remove, step_name, writing

FILE = "version.json"
ATTEMPT = uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Version:
    number: int = 0  # steps so far; 0 is the base model
    id: str = "base"
    history: dict[str, int] = field(default_factory=dict)  # each attempt that led here, and its last number that did

    def next(self) -> "Version":
        return Version(self.number + 1, f"{ATTEMPT}-{self.number + 1}", self.history | {ATTEMPT: self.number + 1})

    def descends_from(self, weights_id: object) -> bool:
        """Whether that is this version or an ancestor. None, from a writer that names no id, passes too."""
        attempt, _, number = str(weights_id).rpartition("-")
        return weights_id in (None, "base") or (number.isdecimal() and int(number) <= self.history.get(attempt, -1))


def folder(output_dir: Path, number: int) -> Path:
    return output_dir / "weights" / step_name(number)


def shares_folder(output_dir: Path, version: Version) -> Path:
    """Where the samplers collect their parts of this version's evaluation."""
    return output_dir / "evals" / f".shares-{version.id}"


def being_evaluated(output_dir: Path) -> set[int]:
    numbers = (path.name.rpartition("-")[2] for path in output_dir.glob("evals/.shares-*"))
    return {int(number) for number in numbers if number.isdecimal()}


@nfs.retried
def read(path: Path) -> Version | None:
    """The version of a weights folder, or None if it is not there."""
    try:
        return Version(**json.loads((path / FILE).read_text()))
    except FileNotFoundError:
        return None


@nfs.retried
def newest(output_dir: Path) -> Version | None:
    """None while weights/latest leads nowhere, as it does from a resume until the trainer has published again."""
    link = output_dir / "weights" / "latest"
    try:
        link.lstat()  # `is_symlink` would hide ESTALE in some versions of Python
    except (FileNotFoundError, NotADirectoryError):
        return Version()
    return read(link)


def point_latest(output_dir: Path, number: int) -> None:
    link = output_dir / "weights" / "latest"
    if number == 0 or not link.is_symlink():  # `cp -L` and many other ways to copy a run make it a folder
        with writing(link):
            remove(link)
    if number:
        with atomic(link, durable=False) as temporary:
            temporary.symlink_to(step_name(number), target_is_directory=True)
