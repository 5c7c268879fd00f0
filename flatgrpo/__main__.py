"""GRPO for Hugging Face language models.

    flatgrpo run [CONFIG] [--section.key VALUE ...]    sample and train; with no CONFIG, the quickstart
    flatgrpo train | infer | eval [CONFIG] [...]       one trainer rank, one sampler, or an evaluation
    flatgrpo eval [CONFIG] --step N [--export DIR]     evaluate or export a step that the run has kept
    flatgrpo report OUTPUT_DIR [OUTPUT_DIR ...]        one HTML page of a run's curves and rollouts, or of several runs
    flatgrpo report --compare A B                      two evaluations, prompt by prompt
    flatgrpo repetition INPUT --output REPORT.json     find responses that loop
    flatgrpo init DIR                                  copy the code, configs and examples out for editing

Several ranks without `run`: torchrun --nproc-per-node N -m flatgrpo train CONFIG

These configs are built in. A file of the same name under the working directory comes first.
"""

import json
import runpy
import shutil
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent  # the wheel holds this file as flatgrpo/__main__.py
TAKE_A_CONFIG = ("run", "train", "infer", "eval")
BUILT_IN = sorted(f"configs/{path.name}" for path in PACKAGE.glob("configs/*.toml"))


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help") or (command == "init" and words in (["-h"], ["--help"])):
        print(__doc__, *BUILT_IN, sep="\n    ")
    elif command == "init":
        init(words)
    elif command in (*TAKE_A_CONFIG, "report", "repetition"):
        if Path(f"{command}.py").exists() and Path("loss.py").exists():
            print(f"This is the installed {command}.py. To run this folder's: python {command}.py", file=sys.stderr)
        sys.argv[1:] = with_built_in_config(words) if command in TAKE_A_CONFIG else words
        runpy.run_module(f"flatgrpo.{command}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f'There is no command "{command}". Use {", ".join(TAKE_A_CONFIG)}, report, repetition or init.')


def with_built_in_config(words: list[str]) -> list[str]:
    """If `words` name a built-in config or none, point at it and at its examples. The user's flags come last."""
    name, *flags = words if words and not words[0].startswith("-") else ["configs/quickstart.toml", *words]
    if Path(name).exists():
        return [name, *flags]
    if Path(name).as_posix() not in BUILT_IN:
        sys.exit(f"There is no config {name}. Name a TOML file, or one that is built in: {', '.join(BUILT_IN)}.")
    settings = tomllib.loads((PACKAGE / name).read_text(encoding="utf-8"))
    return [str(PACKAGE / name), *example_flags(settings), *flags]


def example_flags(settings: dict[str, Any], prefix: str = "--") -> Iterator[str]:
    """An override for each setting that names a file in examples/."""
    installed = json.dumps(f"{PACKAGE}/examples/").removesuffix('"')
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from example_flags(value, f"{prefix}{key}.")
        elif '"examples/' in (text := json.dumps(value)):
            text = text.replace('"examples/', installed)
            yield f"{prefix}{key}={json.loads(text) if isinstance(value, str) else text}"


def init(words: list[str]) -> None:
    if len(words) != 1 or words[0].startswith("-"):
        sys.exit("Name one folder to copy into: flatgrpo init DIR")
    source, target = PACKAGE / "flat", Path(words[0]).expanduser()
    files = [path.relative_to(source) for path in sorted(source.rglob("*")) if path.is_file() and path.suffix != ".pyc"]
    if taken := [str(name) for name in files if (target / name).exists() or (target / name).is_symlink()]:
        listed = ", ".join(taken[:3]) + (f" and {len(taken) - 3} more" if len(taken) > 3 else "")
        sys.exit(f"{target} already has {listed}. Nothing was copied. Name another folder.")
    try:
        for name in files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
    except OSError as error:
        sys.exit(f"Cannot copy into {target} ({error}). Name a folder that you can write to.")
    print(f"Copied {len(files)} files into {target}. Edit any of them, and there run: python run.py")


if __name__ == "__main__":
    main()
