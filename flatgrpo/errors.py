"""Errors that are the user's to fix, and printing that keeps text from data or a model harmless."""

import errno
import os
import re
import sys

from flatgrpo.redact import hide_known, hide_likely

OUT_OF_MEMORY = {  # what an error's type or text has in it, by the kind of memory
    "GPU memory": ("OutOfMemoryError", "CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED"),
    "memory": ("MemoryError", "DefaultCPUAllocator", "std::bad_alloc", os.strerror(errno.ENOMEM)),
}
# Control characters, those that turn the direction of text, and half a surrogate pair
UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_logged: set[str] = set()


class UserError(Exception):
    """A fault in settings or input. The scripts print its message without a traceback."""


def brief(error: BaseException) -> str:
    """The first line of the deepest cause, which is where libraries say what went wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def lacking_memory(error: BaseException | None) -> str:
    """The kind of memory that the error came of having too little of, or "". No fallback may swallow such an error."""
    while error is not None:
        text = type(error).__name__ + (str(error) if isinstance(error, RuntimeError | OSError) else "")
        for kind, signs in OUT_OF_MEMORY.items():
            if any(sign in text for sign in signs):
                return kind
        error = error.__cause__ or error.__context__
    return ""


def printable(text: str) -> str:
    """Hide keys, and spell out control characters, so that text from data or a model cannot drive the terminal."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], hide_likely(hide_known(text)))


def log(message: str) -> None:
    try:
        sys.stdout.write(printable(message) + "\n")  # one write, so lines of several processes do not interleave
        sys.stdout.flush()
    except OSError:  # Ctrl-C also ends a `tee`, and the checkpoint is still to be saved
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def log_once(message: str, kind: str = "") -> None:
    """Only the first time that this process has this message, or one of this `kind`."""
    if (kind or message) not in _logged:
        _logged.add(kind or message)
        log(message)
