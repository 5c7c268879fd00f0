"""Check the arguments that a model wrote against a tool's type hints. They are passed on as written, never cast."""

import inspect
import json
from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError


def check(function: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Raise TypeError for one that does not fit. Calling the function tells which are missing or unknown."""
    for name, (adapter, default) in _checks(function).items():
        if name in arguments and not (arguments[name] is None and default is None):
            try:
                adapter.validate_json(json.dumps(arguments[name]), strict=True)
            except ValidationError as error:
                reasons = ", or ".join(dict.fromkeys(problem["msg"] for problem in error.errors()))
                raise TypeError(f'the argument "{name}" is {json.dumps(arguments[name]):.80}. {reasons}.') from None


@cache
def _checks(function: Callable[..., Any]) -> dict[str, tuple[TypeAdapter[Any], Any]]:
    hints, checks = get_type_hints(function, include_extras=True), {}
    for name, parameter in inspect.signature(function).parameters.items():
        try:
            checks[name] = TypeAdapter(hints.get(name, Any)), parameter.default
        except PydanticUserError:  # a class of the user's, which JSON cannot spell
            continue
    return checks
