"""A digest of a function with all that it reads, or of rows, which a restarted kernel finds again.

A pickle would not do. It has the cell's file name, line numbers, a random id for each class, and sets in an order
that differs from process to process. This walks what the pickle holds, and leaves those out.
"""

import contextlib
import dis
import hashlib
import importlib.util
import inspect
import json
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from flatgrpo import pickling as handed
from flatgrpo.errors import UserError, brief

PLAIN = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
CODE = ("code", "consts", "names", "varnames", "freevars", "argcount", "posonlyargcount", "kwonlyargcount", "flags")
# Of a class: where it stands in its cell, and what Python and pydantic derive from the rest.
DERIVED = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__signature__", "_abc_", "__pydantic_")


@dataclass
class Found:
    """What a walk has come by."""

    sources: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # those that the functions read, and a word on each
    modules: dict[str, str] = field(default_factory=dict)  # the user's own files, and where each is imported from
    seen: dict[int, tuple[Any, str]] = field(default_factory=dict)  # the value stays, so that no other gets its id


def record(value: Any) -> tuple[str, list[tuple[str, str]]]:
    """The text for the run folder, with the digest as its first line, and the user's files that `value` needs."""
    digest = _walk(value, found := Found())
    variables = "".join(f"# {name}: {shown}\n" for name, shown in found.variables.items())
    return "\n".join([f"# {digest}\n{variables}", *dict.fromkeys(found.sources)]), [*found.modules.items()]


def _walk(value: Any, found: Found) -> str:
    if type(value) in PLAIN:
        return repr(value)
    if id(value) not in found.seen:
        found.seen[id(value)] = value, "itself"
        hashed = hashlib.sha256(type(value).__qualname__.encode())
        for part in _parts(value, found):
            hashed.update(hashlib.sha256(part).digest() if type(part) is bytes else f"{_walk(part, found)},".encode())
        found.seen[id(value)] = value, hashed.hexdigest()
    return found.seen[id(value)][1]


def _parts(value: Any, found: Found) -> Any:
    torch, datasets = sys.modules.get("torch"), sys.modules.get("datasets")
    if type(value) in (bytes, bytearray):
        return [bytes(value)]
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return [part for pair in value.items() for part in pair]
    if isinstance(value, set | frozenset):
        return sorted(_walk(item, found) for item in value)
    if isinstance(value, CodeType):
        return [getattr(value, f"co_{name}") for name in (*CODE, "exceptiontable")]
    if isinstance(value, ModuleType):
        _note_module(value.__name__, found)
        return [value.__name__]
    if isinstance(value, TypeVar):
        return [value.__name__]
    if isinstance(value, FunctionType | type | handed.CACHED):
        if handed.is_importable(value) or (isinstance(value, type) and value.__module__ == "builtins"):
            _note_module(value.__module__, found)
            return [value.__module__, value.__qualname__]
        if isinstance(value, type):
            members = {name: x for name, x in vars(value).items() if not name.startswith(DERIVED)}
            return [value.__name__, value.__bases__, members, vars(value).get("__pydantic_fields__")]
        return _function(value, found) if isinstance(value, FunctionType) else [value.__wrapped__]
    if torch and isinstance(value, torch.Tensor):  # its pickle has its address
        flat = value.detach().cpu().flatten().contiguous()
        return [str(value.dtype), [*value.shape], flat.view(torch.uint8).numpy().tobytes()]
    if datasets and isinstance(value, datasets.Dataset):  # its pickle may only name files
        return _rows(value)
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    return [reduced] if isinstance(reduced, str) else [[*x] if isinstance(x, Iterator) else x for x in reduced]


def _rows(dataset: Any) -> Iterator[Any]:
    yield dataset.format
    for table in dataset.with_format("arrow").iter(256):
        yield json.dumps(table.to_pydict(), default=repr).encode()


def _function(function: FunctionType, found: Found) -> Iterator[Any]:
    with contextlib.suppress(OSError, SyntaxError):  # it was made by `exec`, or typed at a prompt
        found.sources.append(textwrap.dedent(inspect.getsource(function.__code__)))
    yield from (function.__name__, function.__doc__, function.__code__, function.__defaults__)
    yield from (function.__kwdefaults__, function.__annotations__, vars(function))
    variables = handed.hinted(function)
    for step in _instructions(function.__code__):
        if step.opname == "IMPORT_NAME":
            _note_module(step.argval, found)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
            variables[step.argval] = function.__globals__[step.argval]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # nothing has been put there
            variables[name] = cell.cell_contents
    for name, value in variables.items():
        try:
            yield name, _walk(value, found)
        except UserError:
            raise
        except Exception as error:  # each type refuses in its own way
            raise UserError(
                f"{function.__name__} uses {name}, which cannot be sent to another process ({brief(error)}). "
                "Create it inside the function, or in a helper with functools.cache."
            ) from None
        if not callable(value) and not isinstance(value, ModuleType):  # text may be a password
            found.variables[name] = repr(value) if isinstance(value, int | float) else type(value).__name__


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _note_module(name: str, found: Found) -> None:
    """If it is no library. The run's processes import it from its file, so the run folder watches that."""
    if (top := name.partition(".")[0]) in sys.stdlib_module_names or top in ("", "__main__"):
        return
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(top)
    if spec and spec.origin and (path := Path(spec.origin).resolve()).suffix == ".py":
        depth = spec.name.count(".") + (path.name == "__init__.py")
        if not {"site-packages", "dist-packages"} & {*path.parts}:
            found.modules[str(path)] = str(path.parents[depth])
