"""TRANSITION: see files.py and run_dir.py."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flatgrpo.files import discard, link_or_copy, listing, numbered, prune  # noqa: F401


def _run(output_dir: Path) -> Any:
    from flatgrpo.runs.run_dir import RunDir

    return RunDir(SimpleNamespace(output_dir=output_dir))  # type: ignore[arg-type]


def refresh(output_dir: Path) -> None:
    _run(output_dir).refresh()


def try_lock(output_dir: Path, role: str) -> Any:
    if lock := _run(output_dir)._try_lock(role):
        refresh(output_dir)
    return lock


def claim(output_dir: Path, role: str) -> Any:
    return _run(output_dir).claim(role)
