"""Load a function from a user's file, which imports the modules beside it as a script would."""

import ast
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from flatgrpo import SCRIPTS, pickling
from flatgrpo.errors import UserError

SCRIPT_NAMES = (
    "train",
    "infer",
    "loss",
    "data",
    "utils",
    "run",
    "eval",
    "serve",
    "diagnose",
    "report",
    "repetition",
    "processes",
)


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """Load "file.py:function", which the setting `key` names. The file may be called anything."""
    if spec.startswith(pickling.PREFIX):
        return pickling.load(spec, key, _add_to_path)
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    module_name = f"user_{path.stem}_{zlib.crc32(bytes(path)):08x}"
    if module_name not in sys.modules:
        if not file.endswith(".py") or not path.is_file():
            raise UserError(f'{key} is "{spec}", but there is no Python file {path}. Write it as "file.py:function".')
        _add_to_path(path.parent)
        _check_neighbours(path)
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec and module_spec.loader
        sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]
            raise
    members = vars(sys.modules[module_name])
    if not callable(members.get(name)):
        defined = [other for other, value in members.items() if getattr(value, "__module__", None) == module_name]
        raise UserError(f'{file} has no function "{name}". It defines: {", ".join(defined) or "none"}. Fix {key}.')
    return members[name]


def forget_imports(spec: str) -> None:
    """The next `load_function` runs the file again, and the files beside it that it imports."""
    path = Path(spec.rpartition(":")[0]).expanduser().resolve()
    own = {str(file) for file in with_imports(path, path.parent)}
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") in own and name.partition(".")[0] != __package__:
            del sys.modules[name]


def wanted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that a user's function names, or all of them if it takes **kwargs."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def required(function: Callable[..., Any]) -> list[str]:
    """The arguments that a user's function cannot do without."""
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.default is x.empty and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]


def with_imports(path: Path, folder: Path) -> set[Path]:
    """A file, and the files in `folder` that it imports, directly or through them."""
    found, waiting = set(), [path]
    while waiting:
        file = waiting.pop()
        if file.is_file() and file not in found:
            found.add(file)
            for module in _imports(file, folder):
                waiting += [module.with_name(f"{module.name}.py"), module / "__init__.py"]
    return found


def _imports(path: Path, folder: Path) -> Iterator[Path]:
    """Where each module that a file imports would lie, if it were in `folder`."""
    try:
        nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.Import | ast.ImportFrom)]
    except (SyntaxError, ValueError):  # loading the file reports it
        return
    for node in nodes:
        level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            module = path.parents[min(level, len(path.parents)) - 1] if level else folder
            for part in filter(None, f"{package}.{alias.name}".split(".")):
                module /= part
                yield module


def _add_to_path(folder: Path) -> None:
    """Imports then find installed libraries first, then the user's folders, and our scripts last."""
    others = [entry for entry in [*sys.path, str(folder)] if Path(entry).resolve() != SCRIPTS]
    sys.path[:] = [*dict.fromkeys(others), str(SCRIPTS)]
    for name in SCRIPT_NAMES:
        # The running script has already imported what it needs of ours, so the user's module can have the name.
        theirs = PathFinder.find_spec(name, [str(folder)])
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if theirs and loaded and Path(loaded).resolve().parent == SCRIPTS:
            del sys.modules[name]
        if theirs and not theirs.origin and any((folder / name).rglob("*.py")):
            # Python prefers any data.py, wherever it is on the path, to a folder data/ that has no __init__.py.
            sys.modules.setdefault(name, importlib.util.module_from_spec(theirs))


def _check_neighbours(path: Path) -> None:
    """Python has one module for each name, so two of the user's folders cannot each have their own."""
    for file in with_imports(path, path.parent) - {path}:
        if not file.is_relative_to(path.parent):
            continue
        name = file.relative_to(path.parent).parts[0].removesuffix(".py")
        found = importlib.util.find_spec(name)
        other = Path(found.origin).resolve() if found and found.origin else file.resolve()
        is_library = name in sys.stdlib_module_names or {"site-packages", "dist-packages"} & set(other.parts)
        own = (path.parent / f"{name}.py").resolve(), (path.parent / name / "__init__.py").resolve(), file.resolve()
        if other not in own and not is_library:
            raise UserError(f'{path} imports {file}, but "{name}" already stands for {other}. Rename one of the two.')
