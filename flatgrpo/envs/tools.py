"""Tools: describe a function to the model, check the arguments that the model wrote, and spell out the result."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from transformers.utils.chat_template_utils import get_json_schema

from flatgrpo.errors import UserError, brief


class Tool:
    """A function with its JSON schema, which comes from its type hints and its docstring."""

    def __init__(self, function: Callable[..., Any], label: str, way_out: str = ""):
        self.function = function
        try:
            self.schema = get_json_schema(function)
        except Exception as error:  # transformers has no one type for these
            raise UserError(
                f"Cannot describe {label} to the model ({brief(error)}). Give the function type hints, "
                f'and a docstring with each argument under "Args:".{way_out}'
            ) from None
        self.validators: dict[str, TypeAdapter[Any]] = {}
        hints = get_type_hints(function, include_extras=True)
        for name, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(name, Any)
            with suppress(PydanticUserError):  # a class of the user's, which JSON cannot spell
                self.validators[name] = TypeAdapter(hint | None if parameter.default is None else hint)

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        """Raise TypeError for an argument that does not fit its hint. Arguments are never cast: "3" is no int.

        Calling the function tells which arguments are missing or unknown.
        """
        for name, value in arguments.items():
            written = json.dumps(value)
            try:
                if name in self.validators:
                    self.validators[name].validate_json(written, strict=True)
            except ValidationError as error:
                reasons = ", or ".join(dict.fromkeys(problem["msg"] for problem in error.errors()))
                raise TypeError(f'the argument "{name}" is {written:.80}. {reasons}.') from None


def join_parts(result: Any, who: str) -> Any:
    """TRL lets a tool or `reset` return a message's parts. They become their text, and all else stays as it is."""
    if not isinstance(result, list):
        return result
    texts = []
    for part in result:
        match part:
            case {"type": "image", "image": _}:
                raise UserError(f"{who} returned an image, and the model gets only those of the dataset. Return text.")
            case {"type": "text", "text": text} if len(part) == 2:
                texts.append(str(text))
    return "".join(texts) if 0 < len(texts) == len(result) else result


def as_text(result: Any) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # such as a board whose keys are pairs
        return str(result)
