"""Functions and rows that a notebook sends to the run's processes. A setting names one as "notebook:NAME".

They are pickled into a private temporary folder, which one call of `run` makes and deletes. Only the environment says
where that is, and no setting can, so nothing in a run folder is ever unpickled. The run folder gets a text record of
each: its source, and a digest that tells a resume whether it was edited.
"""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import json
import linecache
import marshal
import os
import pickle
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from flatgrpo.errors import UserError, brief

PREFIX = "notebook:"
VARIABLE = "FLATGRPO_NOTEBOOK"  # in the environment: the folder
RECORD = ".record"  # NAME.record is the text that the run folder keeps
CachedFunction = type(functools.cache(len))

SCALARS = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
CODE_FIELDS = "code consts names varnames freevars argcount posonlyargcount kwonlyargcount flags exceptiontable"
# Members of a class that say where it stands in its cell, or that Python and pydantic derive from the rest.
DERIVED = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__signature__", "_abc_", "__pydantic_")


def write(folder: Path, objects: dict[str, Any]) -> None:
    """All functions go into one pickle, so that they go on sharing their globals. Each set of rows has its own."""
    index: dict[str, Any] = {"files": {}, "modules": {}, "path": [os.path.abspath(entry) for entry in sys.path]}
    index["cells"] = {name: x[2] for name, x in [*linecache.cache.items()] if len(x) == 4 and not os.path.exists(name)}
    try:
        for name, value in objects.items():
            fingerprint = Fingerprint(value)
            (folder / f"{name}{RECORD}").write_text(fingerprint.record(), encoding="utf-8")
            index["modules"][name] = list(fingerprint.modules.items())
            index["files"][name] = "functions.pickle" if callable(value) else f"{name}.rows"
        for file_name in set(index["files"].values()):
            with open(folder / file_name, "wb") as file:
                Pickler(file).dump({name: x for name, x in objects.items() if index["files"][name] == file_name})
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot send the notebook's functions and rows to another process ({brief(error)})."
        ) from error
    (folder / "index.json").write_text(json.dumps(index))


def folder() -> Path | None:
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def modules(folder: Path, name: str) -> list[tuple[str, str]]:
    """Each of the user's files that an object needs, and the folder that it is imported from."""
    return _index(folder)["modules"].get(name, [])


def load(spec: str, key: str, add_to_path: Callable[[Path], None]) -> Callable[..., Any]:
    """The function that the setting `key` names. Rows come as a function that returns them."""
    name, private = spec.removeprefix(PREFIX), folder()
    if private is None or name not in _index(private)["files"]:
        raise UserError(
            f'{key} is "{spec}", which stands for something that a notebook gave to run(). '
            'Give it to run() again, or save it in a file and write "file.py:function".'
        )
    index = _index(private)
    for entry in index["path"]:  # so that imports find what they found in the notebook
        add_to_path(Path(entry))
    for cell, lines in index["cells"].items():  # so that a traceback shows them
        linecache.cache[cell] = 0, None, lines, cell
    try:
        value = _unpickle(private / index["files"][name])[name]
    except Exception as error:
        raise UserError(
            f"Cannot rebuild the notebook's {name} in another process ({brief(error)}). "
            "Create what it needs inside the function."
        ) from error
    return value if callable(value) else lambda: value


def _index(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "index.json").read_text())


@functools.cache
def _unpickle(path: Path) -> dict[str, Any]:
    return pickle.loads(path.read_bytes())


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CachedFunction) and not _is_importable(value):  # cloudpickle would send only its name
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, and a traceback its lines
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            reduced[2][1]["__globals__"] |= _hinted(value)  # cloudpickle sends only the globals that the code reads
        return reduced


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def _hinted(function: FunctionType) -> dict[str, Any]:
    """The globals in hints that are text, as under `from __future__ import annotations`. A tool's schema needs them."""
    names: list[str] = []
    for hint in function.__annotations__.values():
        with contextlib.suppress(SyntaxError, TypeError):
            names += compile(hint, "", "eval").co_names
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _is_importable(value: Any) -> bool:
    """Whether another process gets this function or class by its name, and not from the pickle."""
    found = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


class Fingerprint:
    """A digest of a function with all that it reads, or of rows, which comes out the same in a restarted kernel.

    A hash of the pickle would not: that has the cell's file name, line numbers, a random id for each class, and sets
    in an order that differs from process to process. This walks what the pickle holds, and leaves those out.
    """

    def __init__(self, value: Any) -> None:
        self.sources: list[str] = []
        self.variables: dict[str, str] = {}  # those that the functions read, each with its number or its type
        self.modules: dict[str, str] = {}  # the user's own files, and where each is imported from
        self.seen: dict[int, tuple[Any, str]] = {}  # by id. The value stays here, so that no other gets its id.
        self.digest = self._hash(value)

    def record(self) -> str:
        """The text for the run folder, with the digest as its first line."""
        variables = "".join(f"# {name}: {shown}\n" for name, shown in self.variables.items())
        return "\n".join([f"# {self.digest}\n{variables}", *dict.fromkeys(self.sources)])

    def _hash(self, value: Any) -> str:
        if type(value) in SCALARS:
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, "itself"
            hashed = hashlib.sha256(type(value).__qualname__.encode())
            for part in self._parts(value):
                hashed.update(hashlib.sha256(part).digest() if type(part) is bytes else f"{self._hash(part)},".encode())
            self.seen[id(value)] = value, hashed.hexdigest()
        return self.seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        torch, datasets = sys.modules.get("torch"), sys.modules.get("datasets")
        if type(value) in (bytes, bytearray):
            return [bytes(value)]
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return [part for pair in value.items() for part in pair]
        if isinstance(value, set | frozenset):
            return sorted(map(self._hash, value))
        if isinstance(value, CodeType):
            return [getattr(value, f"co_{name}") for name in CODE_FIELDS.split()]
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
            return [value.__name__]
        if isinstance(value, TypeVar):
            return [value.__name__]
        if isinstance(value, FunctionType | type | CachedFunction):
            if _is_importable(value) or (isinstance(value, type) and value.__module__ == "builtins"):
                self._note_module(value.__module__)
                return [value.__module__, value.__qualname__]
            if isinstance(value, type):
                members = {name: x for name, x in vars(value).items() if not name.startswith(DERIVED)}
                return [value.__name__, value.__bases__, members, vars(value).get("__pydantic_fields__")]
            return self._function_parts(value) if isinstance(value, FunctionType) else [value.__wrapped__]
        if torch and isinstance(value, torch.Tensor):  # its pickle has its address
            flat = value.detach().cpu().flatten().contiguous()
            return [str(value.dtype), [*value.shape], flat.view(torch.uint8).numpy().tobytes()]
        if datasets and isinstance(value, datasets.Dataset):  # its pickle may only name files
            return _dataset_parts(value)
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        return [reduced] if isinstance(reduced, str) else [[*x] if isinstance(x, Iterator) else x for x in reduced]

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        with contextlib.suppress(OSError, SyntaxError):  # it was made by `exec`, or typed at a prompt
            self.sources.append(textwrap.dedent(inspect.getsource(function.__code__)))
        yield from (function.__name__, function.__doc__, function.__code__, function.__defaults__)
        yield from (function.__kwdefaults__, function.__annotations__, vars(function))
        variables = _hinted(function)
        for instruction in _instructions(function.__code__):
            if instruction.opname == "IMPORT_NAME":
                self._note_module(instruction.argval)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval in function.__globals__:
                variables[instruction.argval] = function.__globals__[instruction.argval]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                variables[name] = cell.cell_contents
        for name, value in variables.items():
            try:
                yield name, self._hash(value)
            except UserError:
                raise
            except Exception as error:  # each type refuses in its own way
                raise UserError(
                    f"{function.__name__} uses {name}, which cannot be sent to another process ({brief(error)}). "
                    "Create it inside the function, or in a helper with functools.cache."
                ) from None
            if not callable(value) and not isinstance(value, ModuleType):  # text is left out: it may be a password
                self.variables[name] = repr(value) if isinstance(value, int | float) else type(value).__name__

    def _note_module(self, name: str) -> None:
        """The run's processes import a module of the user's from its file, so the run folder must watch that file."""
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top in ("", "__main__", "flatgrpo"):
            return
        spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(top)
        if spec and spec.origin and spec.origin.endswith(".py"):
            path = Path(spec.origin).resolve()
            if not {"site-packages", "dist-packages"} & set(path.parts):
                self.modules[str(path)] = str(path.parents[spec.name.count(".") + (path.name == "__init__.py")])


def _dataset_parts(dataset: Any) -> Iterator[Any]:
    yield dataset.format
    for table in dataset.with_format("arrow").iter(256):
        yield json.dumps(table.to_pydict(), default=repr).encode()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
