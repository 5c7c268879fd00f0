"""Errors that are the user's to fix, and printing that keeps text from data or a model harmless."""

import os
import re
import sys


class UserError(Exception):
    """A fault in settings or input. The scripts print its message without a traceback."""


def brief(error: BaseException) -> str:
    """The first line of the deepest cause, which is where libraries say what went wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


def log(message: str) -> None:
    try:
        sys.stdout.write(printable(message) + "\n")  # one write, so lines of several processes do not interleave
        sys.stdout.flush()
    except OSError:  # Ctrl-C also ends a `tee`, and the checkpoint is still to be saved
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
