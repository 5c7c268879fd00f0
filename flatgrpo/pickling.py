"""Functions and rows that a notebook hands to the run's processes. A setting names one as "notebook:NAME".

They lie in a private temporary folder, which one call of `run` makes and deletes. Only the environment says where,
and no setting can, so nothing in a run folder is ever unpickled.
"""

import contextlib
import functools
import json
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from flatgrpo.errors import UserError, brief

PREFIX = "notebook:"
VARIABLE = "FLATGRPO_NOTEBOOK"  # in the environment: the folder
RECORD = ".record"  # NAME.record is the text that the run folder keeps
CACHED = type(functools.cache(len))


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CACHED) and not is_importable(value):  # cloudpickle would send only its name
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, and a traceback its lines
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            reduced[2][1]["__globals__"] |= hinted(value)  # cloudpickle sends only those that the code reads
        return reduced


def hinted(function: FunctionType) -> dict[str, Any]:
    """The globals in hints that are text, as under `from __future__ import annotations`. A tool's schema needs them."""
    names: list[str] = []
    for hint in function.__annotations__.values():
        with contextlib.suppress(SyntaxError):
            names += compile(hint, "", "eval").co_names if isinstance(hint, str) else ()
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def is_importable(value: Any) -> bool:
    """Whether another process gets this function or class by its name, and not from us."""
    found = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def write(folder: Path, groups: list[dict[str, Any]], modules: dict[str, list[tuple[str, str]]]) -> None:
    """Functions of one group go on sharing what they share. `modules` has the user's files that each one needs."""
    for number, group in enumerate(groups):
        with open(folder / f"{number}.pickle", "wb") as file:
            Pickler(file).dump(group)
    places = {name: number for number, group in enumerate(groups) for name in group}
    cells = {name: x[2] for name, x in [*linecache.cache.items()] if len(x) == 4 and not os.path.exists(name)}
    index = {"places": places, "modules": modules, "path": [*map(os.path.abspath, sys.path)], "cells": cells}
    (folder / "index.json").write_text(json.dumps(index))


def folder() -> Path | None:
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def notebook_path() -> list[str]:
    """The notebook's `sys.path`."""
    found = folder()
    return _index(found)["path"] if found else []


def modules(folder: Path, name: str) -> list[tuple[str, str]]:
    """Each file, and the folder that it is imported from."""
    return _index(folder)["modules"].get(name, [])


def load(spec: str, key: str) -> Callable[..., Any]:
    """Rows come as a function that returns them."""
    name, found = spec.removeprefix(PREFIX), folder()
    if found is None or name not in _index(found)["places"]:
        raise UserError(
            f'{key} is "{spec}", which stands for something that a notebook gave to run(). '
            'Give it to run() again, or save it in a file and write "file.py:function".'
        )
    try:
        value = _group(found, _index(found)["places"][name])[name]
    except Exception as error:
        raise UserError(
            f"Cannot rebuild the notebook's {name} in another process ({brief(error)}). "
            "Create what it needs inside the function."
        ) from error
    return value if callable(value) else lambda: value


def _index(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "index.json").read_text())


@functools.cache
def _group(folder: Path, number: int) -> dict[str, Any]:
    index = _index(folder)
    for name, lines in index["cells"].items():  # so that a traceback shows them
        linecache.cache[name] = 0, None, lines, name
    with open(folder / f"{number}.pickle", "rb") as file:
        return pickle.load(file)
