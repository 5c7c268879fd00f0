"""TRANSITION: see run_dir.py."""

import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from flatgrpo.files import retried
from flatgrpo.runs.storage import _run

VERSION_FILE = "version.json"
ATTEMPT = uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Version:
    """Which weights these are.

    A resume goes back to a checkpoint, so the numbers come round again. The id is therefore the number together with
    the attempt that made it. One attempt is one start of the trainer.
    """

    number: int = 0  # steps so far; 0 is the base model
    id: str = "base"
    history: dict[str, int] = field(default_factory=dict)  # each attempt that led here, and its last number that did

    @staticmethod
    @retried
    def read(folder: Path) -> "Version | None":
        """The version of a weights folder, or None if it is not there."""
        try:
            return Version(**json.loads((folder / VERSION_FILE).read_text()))
        except FileNotFoundError:
            return None

    def next(self) -> "Version":
        number = self.number + 1
        return Version(number, f"{ATTEMPT}-{number}", self.history | {ATTEMPT: number})

    def descends_from(self, weights_id: object) -> bool:
        """Whether that is this version or an ancestor. None, from a writer that names no id, passes too."""
        attempt, _, number = str(weights_id).rpartition("-")
        return weights_id in (None, "base") or (number.isdecimal() and int(number) <= self.history.get(attempt, -1))


FILE, read = VERSION_FILE, Version.read


def folder(output_dir: Path, number: int) -> Path:
    return _run(output_dir).weights(number)


def shares_folder(output_dir: Path, version: Version) -> Path:
    return output_dir / "evals" / f".shares-{version.id}"


def being_evaluated(output_dir: Path) -> set[int]:
    paths = [*output_dir.glob("evals/.shares-*"), *output_dir.glob("eval_parts/step_*")]
    numbers = (path.name.replace("_", "-").rpartition("-")[2] for path in paths)
    return {int(number) for number in numbers if number.isdecimal()}


def newest(output_dir: Path) -> Version | None:
    return _run(output_dir).latest()


def point_latest(output_dir: Path, number: int) -> None:
    _run(output_dir).point_latest(number)
