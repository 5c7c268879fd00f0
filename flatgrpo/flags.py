"""Read `[CONFIG] [--section.key VALUE ...]` into a pydantic model, and name the key of any mistake.

argparse would refuse a value such as -1e-3, and keys inside a free table.
"""

import argparse
import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from flatgrpo import ROOT, redact
from flatgrpo.errors import UserError

Keys = dict[str, Any]  # every dotted key, with its type
# Lists of tables, which a flag names by their index
LISTS = ("rewards.", "eval.rewards.", "loss.overlays.", "data.mix.", "eval.sets.")
Model = TypeVar("Model", bound=BaseModel)


def read(model: type[Model], keys: Keys, path: Path, words: list[str], description: str | None) -> Model:
    """The TOML file at `path`, with the overrides in `words`."""
    if "-h" in words or "--help" in words:
        usage = "%(prog)s [CONFIG] [--section.key VALUE ...]"
        listed = "Keys: " + ", ".join(key for key in keys if not key.startswith(LISTS))
        argparse.ArgumentParser(usage=usage, description=description, epilog=listed).parse_args(["--help"])
    settings = read_file(path)
    while words:
        flag, equals, value = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise UserError(f'Unexpected "{flag}". Name the config first, then overrides as --section.key VALUE.')
        if not equals and words and not words[0].startswith("--"):
            value = words.pop(0)
        elif not equals and keys.get(flag[2:]) is bool:
            value = "true"
        elif not equals:
            raise UserError(f"{flag} needs a value." if _declared(flag[2:]) in keys else _unknown(flag[2:], keys))
        settings = assigned(settings, key_parts(flag[2:]), _parsed(flag[2:], value, keys), "--")

    redact.remember(settings)
    try:
        return model.model_validate({"model": {}} | settings)  # so that the error asks for model.name
    except ValidationError as error:
        # A mistyped key also makes the right one go missing: the typo is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(f"{path}: {_explain(first, keys)}") from None


def config_text(path: Path) -> str:
    """A built-in config, such as configs/dapo.toml, is found from any folder, and so are the examples that it names."""
    built_in = {f"configs/{config.name}": config for config in ROOT.glob("configs/*.toml")}
    if not path.exists():
        if path.as_posix() not in built_in:
            raise UserError(f"There is no config {path}. Name a TOML file, or one of: {', '.join(sorted(built_in))}.")
        path = built_in[path.as_posix()]
    text = path.read_text(encoding="utf-8-sig")
    if path.resolve() in built_in.values() and Path.cwd() != ROOT:
        examples = json.dumps(f"{ROOT}/examples/").removesuffix('"')
        return text.replace('"examples/', examples)
    return text


def read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(config_text(path))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a UTF-8 TOML config: {error}") from None


def key_parts(key: str) -> list[str]:
    """rewards[0].weight is the same as rewards.0.weight."""
    return re.sub(r"\[(-?\d+)\]", r".\1", key).split(".")


def _declared(key: str) -> str:
    """Without the index into a list of tables."""
    return re.sub(rf"^({'|'.join(map(re.escape, LISTS))})-?\d+\.", r"\1", ".".join(key_parts(key)))


def _parsed(key: str, text: str, keys: Keys) -> Any:
    """Pydantic converts numbers and booleans; lists and tables are written as JSON."""
    kind, (whole, _, last) = keys.get(_declared(key)), ".".join(key_parts(key)).rpartition(".")
    if last.isdecimal() and get_origin(keys.get(whole)) is list:  # one entry, such as infer.stop.0
        (kind,) = get_args(keys[whole])
    in_free_table = kind is None  # such as data.chat_template_kwargs.enable_thinking, where no type is declared
    if in_free_table or (not _is_text(kind) and text.startswith(("[", "{"))):
        try:
            return json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            if not in_free_table:
                raise UserError(f"--{key}: write a list or table as JSON, such as '[\"a\"]'. Got {text}") from None
    return text


def _is_text(kind: Any) -> bool:
    """Also if it is optional, or has constraints."""
    inner = get_args(kind)
    return kind is str or (bool(inner) and get_origin(kind) not in (list, dict) and _is_text(inner[0]))


def assigned(within: Any, parts: list[str], value: Any, dashes: str = "", depth: int = 0) -> Any:
    """A copy of the settings with one key set. `dashes` is how the user's overrides begin."""
    if depth == len(parts):
        return value
    key, whole, part = dashes + ".".join(parts), ".".join(parts[:depth]), parts[depth]
    if isinstance(within, dict):
        missing: Any = [] if ".".join([*parts[: depth + 1], ""]) in LISTS else {}
        return within | {part: assigned(within.get(part, missing), parts, value, dashes, depth + 1)}
    set_whole = f"Set it whole, as {dashes}{whole}{' ' if dashes else '='}VALUE"
    if not isinstance(within, list | tuple):
        raise UserError(f"{key}: {whole} is not a section. {set_whole}.")
    if not re.fullmatch(r"-?\d+", part):
        first = ".".join([whole, "0", *parts[depth:]])
        raise UserError(f"{key}: {whole} is a list. {set_whole}, or name one entry, as in {dashes}{first}.")
    if not 0 <= (index := int(part)) < len(within):
        has = f"its entries go from 0 to {len(within) - 1}" if within else "it is empty"
        raise UserError(f"{key}: {whole} has no entry {index}, since {has}. {set_whole}, to add one.")
    return [*within[:index], assigned(within[index], parts, value, dashes, depth + 1), *within[index + 1 :]]


def _unknown(key: str, keys: Keys) -> str:
    if key.endswith(("activation_checkpointing", "gradient_checkpointing")):
        return (
            f"{key} is not offered: it would run layers again that have already handed on their keys and values. "
            "Segments save activation memory in its place: remove the key and lower train.segment_len."
        )
    same_name = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    close = difflib.get_close_matches(key.lower(), same_name or keys, n=1, cutoff=0 if same_name else 0.7)
    return f"Unknown key {key}. " + (f"Did you mean {close[0]}?" if close else "--help lists the keys.")


def _explain(problem: Mapping[str, Any], keys: Keys) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    listed = next((name[:-1] for name in LISTS if key.startswith(name)), "")
    numbers = [part + 1 for part in problem["loc"] if isinstance(part, int)]
    table = f" This is in table {numbers[0]} of [[{listed}]]." if listed and numbers else ""
    if problem["type"] == "extra_forbidden":
        return _unknown(key, keys) + table
    while key not in keys and "." in key:  # pydantic adds the name of a union's member
        key = key.rpartition(".")[0]
    if problem["type"] == "missing":
        return f"{key} is required.{table}"
    if problem["type"] == "model_type" and (own := [name for name in keys if name.startswith(f"{key}.")]):
        return f"{key} is {problem['input']!r:.80}, but takes a table of keys such as {own[0]}.{table}"
    return f"{key} is {problem['input']!r}. {problem['msg']}.{table}"
