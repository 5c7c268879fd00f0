"""GRPO for Hugging Face language models.

    flatgrpo run [CONFIG] [--section.key VALUE ...]    sample and train; with no CONFIG, the quickstart
    flatgrpo train | infer | eval [CONFIG] [...]       one trainer rank, one sampler, or an evaluation
    flatgrpo eval [CONFIG] --step N [--export DIR]     evaluate or export a step that the run has kept
    flatgrpo serve OUTPUT_DIR [--step N] [--port P]    a run's weights behind OpenAI's and Anthropic's APIs
    flatgrpo diagnose OUTPUT_DIR [--json FILE]         why a run does not learn, and the setting to try
    flatgrpo report OUTPUT_DIR [OUTPUT_DIR ...]        one HTML page of a run's curves and rollouts, or of several runs
    flatgrpo report --compare A B                      two evaluations, prompt by prompt
    flatgrpo repetition INPUT --output REPORT.json     find responses that loop
    flatgrpo init DIR                                  copy the code, configs and examples out for editing

Several ranks without `run`: torchrun --nproc-per-node N -m flatgrpo train CONFIG

These configs are built in. A file of the same name under the working directory comes first.
"""

import runpy
import shutil
import sys
from pathlib import Path

from flatgrpo import INSTALLED, PACKAGE, ROOT, SCRIPTS

COMMANDS = ("run", "train", "infer", "eval", "serve", "diagnose", "report", "repetition")


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help") or (command == "init" and words in (["-h"], ["--help"])):
        print(__doc__, *sorted(path.relative_to(ROOT) for path in ROOT.glob("configs/*.toml")), sep="\n    ")
    elif command == "init":
        if len(words) != 1 or words[0].startswith("-"):
            sys.exit("Name one folder to copy into: flatgrpo init DIR")
        init(Path(words[0]).expanduser())
    elif command in COMMANDS:
        if Path(f"{command}.py").exists() and Path("loss.py").exists() and Path.cwd() != SCRIPTS:
            print(f"This is the installed {command}.py. To run this folder's: python {command}.py", file=sys.stderr)
        sys.argv[1:] = words
        sys.path.insert(0, str(SCRIPTS))  # as `python SCRIPT` does
        runpy.run_path(str(SCRIPTS / f"{command}.py"), run_name="__main__")
    else:
        sys.exit(f'There is no command "{command}". Use {", ".join(COMMANDS)} or init.')


def init(target: Path) -> None:
    """Lay the installed files out as a clone has them."""
    if not INSTALLED:
        sys.exit(f"{SCRIPTS} is a clone, so its files are there to edit. Copy that folder to have another.")
    copies = {}
    for source in sorted(PACKAGE.rglob("*")):
        if source.is_file() and source.suffix != ".pyc":
            name = source.relative_to(PACKAGE)
            if name.parts[0] == "scripts":
                copies[source.name] = source
            else:
                copies[str(name) if name.parts[0] in ("configs", "examples") else f"flatgrpo/{name}"] = source
    taken = [name for name in copies if (target / name).exists() or (target / name).is_symlink()]
    if taken:
        more = f" and {len(taken) - 3} more" if len(taken) > 3 else ""
        sys.exit(f"{target} already has {', '.join(taken[:3])}{more}. Nothing was copied. Name another folder.")
    try:
        for relative, source in copies.items():
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target / relative)
    except OSError as error:
        sys.exit(f"Cannot copy into {target} ({error}). Name a folder that you can write to.")
    print(f"Copied {len(copies)} files into {target}. Edit any of them, and there run: python run.py")


if __name__ == "__main__":
    main()
