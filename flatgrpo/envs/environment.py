"""What `environment.name` names: a class in the shape of TRL's `environment_factory`, and the tools that it offers.

Its instances are in sampler/environments.py.
"""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import MethodType
from typing import Any

from flatgrpo.chat import parsing as toolcalls
from flatgrpo.chat.parsing import Tool
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.user_code import load_function
from flatgrpo.workers import awaited

NOT_TOOLS = ("reset", "get_reward", "reply", "close")


@dataclass
class Kind:
    name: str  # of the class, and so of its reward
    make: Callable[[], Any]
    methods: dict[str, Callable[..., Any]]  # those of NOT_TOOLS that it has, unbound
    tools: dict[str, Tool]  # bound to no instance


def load(config: Config) -> Kind | None:
    if not (name := config.environment.name):
        return None
    return _load(load_function(name, "environment.name"), json.dumps(config.environment.kwargs, default=str))


def all_tools(config: Config) -> dict[str, Tool]:
    """Those of chat.tools, then the class's."""
    functions, methods = toolcalls.load(config.chat.tools), kind.tools if (kind := load(config)) else {}
    if both := functions.keys() & methods.keys():
        raise UserError(f'"{min(both)}" is both in chat.tools and a method of {config.environment.name}. Rename one.')
    return functions | methods


@cache
def _load(factory: Callable[..., Any], kwargs: str) -> Kind:
    try:
        inspect.signature(factory).bind(**json.loads(kwargs))
    except TypeError as error:
        raise UserError(f"environment.name cannot be called with {kwargs} ({error}). Fix environment.kwargs.") from None

    def make() -> Any:
        return factory(**json.loads(kwargs))  # no two instances share a list

    made = factory if isinstance(factory, type) else _class_made_by(make)
    functions = dict(inspect.getmembers(made, inspect.isfunction))  # on an instance, this would run its properties
    if "reset" not in functions:
        raise UserError(f"The environment {made.__name__} has no method reset. Add `def reset(self, **row): ...`.")
    describe = partial(toolcalls.described, way_out=' If it is no tool, start its name with "_".')
    tools = {
        name: describe(_as_called(made, name), f"the method {name} of the environment {made.__name__}")
        for name in functions
        if not name.startswith("_") and name not in NOT_TOOLS
    }
    for name, tool in tools.items():  # a decorator may have lost the name
        tool.schema = tool.schema | {"function": tool.schema["function"] | {"name": name}}
    return Kind(made.__name__, make, {name: functions[name] for name in NOT_TOOLS if name in functions}, tools)


def _as_called(made: type, name: str) -> Callable[..., Any]:
    """A method without its first argument, whatever that is called or hinted as."""
    function = getattr(made, name)
    return function if isinstance(inspect.getattr_static(made, name), staticmethod) else MethodType(function, made)


def _class_made_by(make: Callable[[], Any]) -> type:
    instance = awaited(make())
    if hasattr(instance, "close"):
        with suppress(Exception):  # it may count on `reset`
            awaited(instance.close())
    return type(instance)
