"""What runs in an episode's own process: the user's function, or their command. It imports no torch.

A process, unlike a thread, can be killed with all that it has started, and an agent's global state ends with it.
"""

import asyncio
import base64
import inspect
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import IO, Any, NamedTuple

from flatgrpo.errors import UserError
from flatgrpo.user_code import forget_imports, load_function

LAST_BYTES = 2**24  # of a command's output, in which its last line must begin
Result = float | str | dict[str, float | None] | None


class Job(NamedTuple):
    arguments: dict[str, Any]  # for a command, the row
    environment: dict[str, str]
    seed: int


def import_agent(name: str) -> Callable[..., Any]:
    """A file may make a client as it is imported, and OpenAI's refuses to be made without a key."""
    lacks_key = "OPENAI_API_KEY" not in os.environ
    os.environ.setdefault("OPENAI_API_KEY", "none")
    try:
        return load_function(name, "agent.name")
    finally:
        if lacks_key:
            del os.environ["OPENAI_API_KEY"]


def load(name: str, command: list[str], gets_variables: bool) -> Callable[[Job], Result]:
    """In the fork server, so that all episodes share what the user's file imports.

    A client reads its variables when it is made. So where an episode's key comes that way, it runs the user's own files
    again, in case they make one at their top level.
    """
    if command:
        return partial(_run, lambda: partial(_run_command, command))
    function = import_agent(name)
    if not gets_variables:
        return partial(_run, lambda: function)
    forget_imports(name)
    return partial(_run, partial(import_agent, name))


def _run(get_function: Callable[[], Callable[..., Any]], job: Job) -> Result:
    os.environ.update(job.environment)
    function = get_function()
    random.seed(job.seed)
    if "numpy" in sys.modules:  # or every fork would draw the same numbers
        sys.modules["numpy"].random.seed(job.seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(job.seed)

    async def awaited(result: Any) -> Any:
        return await result

    result = function(**job.arguments)
    return _checked(asyncio.run(awaited(result)) if inspect.isawaitable(result) else result)


def _run_command(command: list[str], /, **row: Any) -> Any:
    # Files, since a pipe would keep us waiting for whatever the program leaves running.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        line = json.dumps(row, default=_as_json) + "\n"
        status = subprocess.run(command, input=line.encode(), stdout=output, stderr=errors).returncode
        if status:
            raise UserError(f"exited with status {status}. It said:\n{(_end(errors) or _end(output))[-1500:]}")
        last_line = _end(output).rpartition("\n")[2]
    try:
        return json.loads(last_line)
    except ValueError:
        raise UserError(
            f"printed {last_line!r:.200} as its last line. Print the result there as JSON, such as 1.0 or null."
        ) from None


def _end(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - LAST_BYTES))
    return file.read().decode(errors="replace").strip()


def _as_json(cell: Any) -> str:
    from flatgrpo.images import Image, encoded

    if isinstance(cell, Image.Image):
        return "data:image/png;base64," + base64.b64encode(encoded(cell.convert("RGB"))).decode()
    return base64.b64encode(cell).decode() if isinstance(cell, bytes) else str(cell)


def _checked(result: Any) -> Result:
    """In Python's own types."""

    def plain(value: Any) -> Any:
        value = value.item() if getattr(value, "shape", None) == () else value  # numpy's and torch's
        return float(value) if isinstance(value, Real) else value

    if isinstance(result, str):
        return str.__str__(result)
    if isinstance(result, dict):
        rewards = {role: plain(reward) for role, reward in result.items()}
        if rewards and all(type(role) is str and isinstance(x, float | None) for role, x in rewards.items()):
            return rewards
    elif isinstance(plain(result), float | None):
        return plain(result)
    raise UserError(f"returned {result!r:.200}. Return a reward, text, None, or a dict of each role's reward.")
