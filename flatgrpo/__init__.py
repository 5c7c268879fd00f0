"""GRPO for Hugging Face language models: the machinery beneath train.py and infer.py."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "scripts").is_dir()
SCRIPTS = PACKAGE / "scripts" if INSTALLED else PACKAGE.parent  # holds train.py, loss.py and the others
ROOT = PACKAGE if INSTALLED else PACKAGE.parent  # holds configs/ and examples/

__path__.append(str(SCRIPTS))  # for `from flatgrpo import loss` and `from flatgrpo.run import run`
