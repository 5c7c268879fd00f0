"""Print docs/configuration.md from the fields of flatgrpo/config.py and their docstrings. `make docs` saves it."""

import ast
import inspect
import json
import re
from itertools import pairwise
from typing import get_args

from flatgrpo import config

INTRODUCTION = """\
# Configuration

```sh
python run.py my.toml --train.lr 3e-6 --infer.stop '["\\n"]' --data.chat_template_kwargs.enable_thinking false
```

One TOML file sets both the sampler and the trainer, and flags after the file override it. Write lists and tables as
JSON. With no file named, the scripts read `configs/quickstart.toml`. An unknown key is an error. Paths are relative
to the working directory.

A number names one entry of a list, counted from 0, as in `--rewards.0.weight 2` or `--data.mix.1.weight 0`. The entry
must already be there. To add one, set the whole list.

This page is generated from `flatgrpo/config.py`.
"""


def descriptions(section):
    found = {}
    for owner in reversed(section.__mro__[: section.__mro__.index(config.Section)]):
        for field, below in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = " ".join(below.value.value.split())
    return found


def table(section, prefix):
    about = re.sub(r"[\w-]+\.md", r"[\g<0>](\g<0>)", section.__doc__ + "\n\n") if section.__doc__ else ""
    text = f"\n## {prefix.rstrip('.') or 'The run'}\n\n{about}| key | default | meaning |\n|---|---|---|\n"
    inner_tables = ""
    for name, field in section.model_fields.items():
        inner = (*get_args(field.annotation), field.annotation)[0]
        is_section = isinstance(inner, type) and issubclass(inner, config.Section)
        if is_section and inner not in (config.NamedSource, config.OverlayConfig):
            inner_tables += table(inner, f"{prefix}{name}.")
        if not is_section or (prefix and field.default == []):
            default = "" if field.default is None else f"`{json.dumps(field.default, default=str)}`"
            default = "required" if field.is_required() else default
            text += f"| `{prefix}{name}` | {default} | {descriptions(section)[name]} |\n"
    return text + inner_tables


def page():
    return INTRODUCTION + table(config.Config, "")


if __name__ == "__main__":
    print(page(), end="")
