"""Released names that have moved. Importing this package makes them importable again: names.py is the table.

Nothing else in the project imports it. In a checkout, `make` has Python import it at start-up. In the
wheel, `import flatgrpo` does. It may import everything, and does so only when an old name is used.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from compat import names

PREFIX = __name__.removesuffix("compat")  # "flatgrpo." in the wheel
_replaced: dict[tuple[ModuleType, str], list[Any]] = {}


class Released(ModuleType):
    """A module that reads and writes each name that has left it at that name's new place."""

    def _place(self, name: str) -> tuple[ModuleType, str] | None:
        old = self.__name__.removeprefix(PREFIX)
        home, moved = names.RELEASED[old]
        if name in moved:
            home, _, name = moved[name].rpartition(".")
        elif home == old or name.startswith("__"):
            return None
        return importlib.import_module(PREFIX + home), name

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [found for found in dir(self) if not found.startswith("_")]
        if (place := self._place(name)) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(*place)

    def __setattr__(self, name: str, value: Any) -> None:
        if (place := self._place(name)) is None:
            return super().__setattr__(name, value)
        _replaced.setdefault(place, []).append(vars(place[0]).get(place[1]))
        setattr(*place, value)

    def __delattr__(self, name: str) -> None:
        """`mock.patch` undoes a patch by deleting it, if it did not find the name in this module's `__dict__`."""
        if (place := self._place(name)) is None:
            super().__delattr__(name)
        elif _replaced.get(place):
            setattr(*place, _replaced[place].pop())
        else:
            delattr(*place)

    def __dir__(self) -> list[str]:
        home, moved = names.RELEASED[self.__name__.removeprefix(PREFIX)]
        return [*vars(importlib.import_module(PREFIX + home)), *moved]


class Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Released(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if os.path.basename(self.path) != "names.py":  # else its file is gone, and the table stands in
            super().exec_module(module)


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As if the old file still lay in the checkout: a module earlier on the path comes first, a later one not."""
        if not name.startswith(PREFIX) or name.removeprefix(PREFIX) not in names.RELEASED:
            return None
        for folder in path or sys.path:
            found, table = PathFinder.find_spec(name, [folder]), os.path.join(folder, "compat", "names.py")
            file = found.origin if found else None  # a folder of data has none
            if os.path.isfile(table):
                stayed = names.RELEASED[old := name.removeprefix(PREFIX)][0] == old
                if not stayed and (file or (not PREFIX and _is_neighbour(name))):
                    return None  # the user's
                spec = ModuleSpec(name, Loader(name, file or table), origin=file or table)
                spec.has_location = True
                return spec
            if file:
                return None
        return None


def _is_neighbour(name: str) -> bool:
    """Whether there is code of that name beside a file that support/userfiles.py has loaded, other than such a file."""
    modules = [module for key, module in list(sys.modules.items()) if key.startswith("user_") and "." not in key]
    loaded = {Path(module.__file__) for module in modules if getattr(module, "__file__", None)}  # type: ignore[arg-type]
    folders = {file.parent for file in loaded}
    return any({*folder.glob(f"{name}.py"), *folder.glob(f"{name}/*.py")} - loaded for folder in folders)


sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder())
