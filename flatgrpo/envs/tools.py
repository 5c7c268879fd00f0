"""Tools: describe a function to the model, check the arguments that the model wrote, and spell out the result."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, get_type_hints

from PIL.Image import Image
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

    def checked_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A copy, with the Enum members and other classes that the hints name. Nothing else is cast: "3" is no int.

        It raises TypeError for one that does not fit its hint. Calling the function tells which are missing or unknown.
        """
        checked = deepcopy(arguments)
        for name, value in arguments.items():
            written = json.dumps(value)
            try:
                if name in self.validators:
                    made = self.validators[name].validate_json(written, strict=True)
                    if not _is_json(made):  # or 3 would become 3.0 for a float
                        checked[name] = made
            except ValidationError as error:
                reasons = ", or ".join(dict.fromkeys(problem["msg"] for problem in error.errors()))
                raise TypeError(f'the argument "{name}" is {written:.80}. {reasons}.') from None
        return checked


def _is_json(value: Any) -> bool:
    if type(value) in (list, dict):
        return all(map(_is_json, [*value, *value.values()] if isinstance(value, dict) else value))
    return value is None or type(value) in (str, int, float, bool)


def image_parts(result: Any) -> list[dict[str, Any]]:
    """A tool's result as a message's parts if it has images, and otherwise nothing."""
    parts = []
    for item in result if isinstance(result, list | tuple) else [result]:
        match item:
            case {"type": "image", "image": image} | (Image() as image):
                parts.append({"type": "image", "image": image})
            case {"type": "text", "text": text} | text:
                parts.append({"type": "text", "text": as_text(text)})
    return parts if any(part["type"] == "image" for part in parts) else []


def join_parts(result: Any, who: str) -> Any:
    """TRL lets `reset` or a tool return a message's parts. They become their text, and all else stays as it is."""
    if not isinstance(result, list):
        return result
    texts = []
    for part in result:
        match part:
            case {"type": "image", "image": _}:
                raise UserError(f"{who} returned an image, which only a tool or the dataset may give. Return text.")
            case {"type": "text", "text": text} if len(part) == 2:
                texts.append(str(text))
    return "".join(texts) if 0 < len(texts) == len(result) else result


def as_text(result: Any) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # such as a board whose keys are pairs
        return str(result)
