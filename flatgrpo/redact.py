"""Hide keys and passwords in whatever is printed, shared, compared or shown to the model.

A key is known by its name, such as `api_key`, or by how its value begins. Those in the settings and in the process's
environment are then also found wherever else they turn up.
"""

import os
import re
from functools import lru_cache
from typing import Any

HIDDEN = "(hidden)"
KEY_NAME = re.compile(r"(?:api|access|secret|private|subscription)_?key|(?:api|access|auth|hf)_?token|authorization")
# These also name ordinary settings, such as sort_key = "level" and stop_token = "</s>". So the value has a say.
MAYBE_KEY_NAME = re.compile(r"(?:^|_)(?:key|token|secret|pass(?:word|wd|phrase)?|pw|credential|auth|cookie|sig\w*)s?$")
OPAQUE = re.compile(r"(?![/~<])(?:(?=.*[\d-])(?=.*[A-Za-z])\S{8,}|[A-Za-z]{20,})")
KEY_VALUE = re.compile(r"\b(?:sk-|hf_|gh[pos]_|gsk_|xox.-|AIza|eyJ|Bearer )(?=[\w.-]*[\dA-Z])[\w.-]{16,}")
NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{2,40})["']? ?[=:] ?["']?(?:Bearer |Basic )?([^\s"'&,;(){}\[\]]{1,999})""")
URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")

_known: set[str] = set()  # the keys in this process's settings


@lru_cache(1024)
def is_key(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    if KEY_NAME.search(name) and not name.endswith(("_path", "_file", "_env", "_id", "_url", "_name")):
        return bool(value)
    return bool(KEY_VALUE.fullmatch(value) or (MAYBE_KEY_NAME.search(name) and OPAQUE.fullmatch(value)))


def redact(value: Any, name: str = "", public: bool = False, in_kwargs: bool = False) -> Any:
    """Settings without their keys. For a `public` page, any text in a table of keyword arguments may be one."""
    if isinstance(value, dict):
        in_kwargs = in_kwargs or name.endswith("kwargs")
        return {key: redact(item, str(key), public, in_kwargs) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, name, public, in_kwargs) for item in value]
    if not isinstance(value, str):
        return value
    if in_kwargs and is_key(name, value):
        _known.add(value.removeprefix("Bearer "))
        return HIDDEN
    if in_kwargs and public:
        return HIDDEN
    if "://" in value and public:
        value = re.sub(r"(?<=\?)\S*=\S*", HIDDEN, value)
    return hide_likely(value) if re.fullmatch(r"\w[\w+]*://\S+", value) else value


def remember(settings: Any) -> None:
    """From now on, `hide_known` finds the keys of these settings."""
    redact(settings)


def hide_known(text: str) -> str:
    """Without the keys of the settings and the environment. A short one could be part of any text, and stays."""
    keys = _known | {value for name, value in os.environ.items() if is_key(name, value)}
    for key in sorted(keys, key=len, reverse=True):
        if len(key) >= 8:
            text = text.replace(key, HIDDEN)
    return text


def hide_likely(text: str) -> str:
    """Without what looks like a key: a password in a URL, or the value in `?api_key=...` or `"token": "..."`."""
    text = URL_PASSWORD.sub(HIDDEN, KEY_VALUE.sub(HIDDEN, text))
    pieces, position = [], 0
    while match := NAMED_VALUE.search(text, position):
        hides = is_key(*match.groups())  # if not, the value may itself hold a name, as a URL does
        pieces += [text[position : match.start(2)], HIDDEN if hides else ""]
        position = match.end() if hides else match.start(2)
    return "".join(pieces) + text[position:]
