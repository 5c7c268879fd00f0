"""Hide secrets, such as API keys and passwords, in whatever is printed, shared, compared or shown to the model.

A secret is known by its name, such as `api_key`, or by how its value begins. Those in the settings and in the
process's environment are then also found wherever else they turn up.
"""

import os
import re
from functools import lru_cache
from typing import Any

HIDDEN = "(hidden)"
KEY_NAME = re.compile(
    r"((api|access|secret|private|subscription)_?keys?|(api|access|auth|hf)_?tokens?|^token|authorization|bearer)(_\d+)?$"
)
# A value under one of these names may also be a game's solution.
PASSWORD_NAME = re.compile(r"(^|_)(secret|pass(word|wd|phrase)?|pwd?|credential|auth|cookie)s?$")
# Such a name counts only if it is none of the usual settings, and its value is more than a word.
MAYBE_KEY_NAME = re.compile(r"(^|_)(keys?|token|sig)$|_signature$")
USUAL_NAME = re.compile(
    r"(answer|solution|target|label|metric|score|sort|text|prompt|in|out|start|end|stop|pad)(put)?_"
)
OPAQUE = re.compile(r"(?=.*[\d-])(?=.*[A-Za-z])\S{8,}|[A-Za-z]{20,}")
KEY_VALUE = re.compile(r"\b(?:sk-|hf_|gh[pos]_|gsk_|xox.-|AIza|eyJ|Bearer )(?=[\w.-]*[\dA-Z])[\w.-]{16,}")
NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{2,40})["']? ?[=:] ?["']?(?:Bearer |Basic )?([^\s"'&,;(){}\[\]]{1,999})""")
URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")

_known: dict[str, str] = {}  # the secrets in this process's settings, each with its name


@lru_cache(1024)
def is_secret(name: str, value: str, passwords: bool = True) -> bool:
    if not value or value.startswith(("/", "~/", "<", "[")):  # a path, or a tokenizer's token
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    if KEY_NAME.search(name) or KEY_VALUE.fullmatch(value) or (passwords and PASSWORD_NAME.search(name)):
        return True
    return bool(MAYBE_KEY_NAME.search(name) and not USUAL_NAME.match(name) and OPAQUE.fullmatch(value))


def redact(value: Any, name: str = "", public: bool = False, in_kwargs: bool = False) -> Any:
    """Settings without their secrets. For a `public` page, any text in a table of keyword arguments may be one."""
    if isinstance(value, dict):
        inherited = name if in_kwargs and is_secret(name, "x") else ""  # as in api_keys = { a = "..." }
        in_kwargs = in_kwargs or name.endswith("kwargs")
        return {key: redact(item, inherited or str(key), public, in_kwargs) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, name, public, in_kwargs) for item in value]
    if not isinstance(value, str):
        return value
    if in_kwargs and is_secret(name, value):
        _known[value.removeprefix("Bearer ")] = name
        return HIDDEN
    if in_kwargs and public:
        return HIDDEN
    if "://" in value and public:
        value = re.sub(r"(?<=\?)\S*=\S*", HIDDEN, value)
    return hide_likely(value) if in_kwargs or re.fullmatch(r"\w[\w+]*://\S+", value) else value


def remember(settings: Any) -> None:
    """From now on, `hide_known` finds the secrets of these settings."""
    redact(settings)


def hide_known(text: str, passwords: bool = True) -> str:
    """Without the secrets of the settings and the environment. A short one could be part of any text, and stays.

    Without `passwords`, a setting such as `secret` stays too, since the model's task may be to find it.
    """
    found = [value for value, name in _known.items() if is_secret(name, value, passwords)]
    found += [value for name, value in os.environ.items() if is_secret(name, value)]
    for secret in sorted(found, key=len, reverse=True):
        if len(secret) >= 8:
            text = text.replace(secret, HIDDEN)
    return text


def hide_likely(text: str) -> str:
    """Without what looks like a secret: a password in a URL, or the value in `?api_key=...` or `"token": "..."`."""
    text = URL_PASSWORD.sub(HIDDEN, KEY_VALUE.sub(HIDDEN, text))
    pieces, position = [], 0
    while match := NAMED_VALUE.search(text, position):
        hides = is_secret(*match.groups())  # if not, the value may itself hold a name, as a URL does
        pieces += [text[position : match.start(2)], HIDDEN if hides else ""]
        position = match.end() if hides else match.start(2)
    return "".join(pieces) + text[position:]
