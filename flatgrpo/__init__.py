"""GRPO for Hugging Face language models: the machinery beneath train.py and infer.py."""

import sys
from pathlib import Path

if sys.platform == "win32":  # it has no fork, and few signals
    sys.exit(
        "flatgrpo needs Linux or macOS. On Windows, run it in WSL: https://learn.microsoft.com/windows/wsl/install"
    )

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "scripts").is_dir()
SCRIPTS = PACKAGE / "scripts" if INSTALLED else PACKAGE.parent  # holds train.py, loss.py and the others
ROOT = PACKAGE if INSTALLED else PACKAGE.parent  # holds configs/ and examples/

__path__.append(str(SCRIPTS))  # for `from flatgrpo import loss` and `from flatgrpo.run import run`
