"""GRPO for Hugging Face language models. Each script is a module: `from flatgrpo import loss`."""

import importlib
import os
import sys

# run.py starts scripts by path, which puts this folder first. A user's `import config` must not find ours.
sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(os.path.dirname(__file__))]
importlib.import_module(f"{__name__}.compat")  # in a checkout, `make` has Python do this at its start
