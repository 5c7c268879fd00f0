"""Import each name of released.json, and print those that are gone or no longer take their arguments.

python walk.py [PREFIX]
"""

import importlib
import inspect
import json
import sys
from functools import cached_property
from pathlib import Path


def described(name, value):
    """The arguments of a function, or of a class and each of its methods. Anything else has none."""
    if not (inspect.isfunction(value) or (type(value).__name__ != "GenericAlias" and inspect.isclass(value))):
        return {name: ""}
    if inspect.isclass(value) and issubclass(value, BaseException):
        return {name: ""}
    found = {name: " ".join(map(spelled, inspect.signature(value).parameters.values()))}
    for member, inner in vars(value).items() if inspect.isclass(value) else ():
        if not member.startswith("_") and (inspect.isfunction(inner) or isinstance(inner, property | cached_property)):
            found |= described(f"{name}.{member}", inner)
    return found


def spelled(parameter):
    """`a`, `a=1`, `*a` and `**a` as in Python. `:a` is keyword-only, and `a=...` has a default that is no literal."""
    mark = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**", parameter.KEYWORD_ONLY: ":"}.get(parameter.kind)
    literal = isinstance(parameter.default, int | float | str | None)
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if literal else "=..."
    return (mark or "") + parameter.name + default.replace(" ", "_")


def still_takes(old, new):
    old, new = old.split(), new.split()
    positional = [word for word in old if word[0] not in ":*"]
    added = set(new) - set(old)
    return new[: len(positional)] == positional and set(old) <= set(new) and all("=" in word for word in added)


if __name__ == "__main__":
    released, prefix = json.loads(Path(__file__).with_name("released.json").read_text()), "".join(sys.argv[1:])
    for name, arguments in released.items():
        module, attribute, *_ = name.split(".")
        value = getattr(importlib.import_module(prefix + module), attribute)
        if not still_takes(arguments, now := described(f"{module}.{attribute}", value)[name]):
            print(f"{name} took ({arguments}) and takes ({now})")
    print(f"{len(released)} names")
