"""Say why a run does not learn: what happened, from which step, the figures that show it, and the setting to try.

    python diagnose.py RUN [--json FILE]

RUN is an output_dir, live or finished. docs/learning.md lists the findings, and flatgrpo/runs/diagnosis.py makes them.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from flatgrpo import launch
from flatgrpo.errors import UserError, log
from flatgrpo.files import write_json
from flatgrpo.viewer.runs import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN", type=lambda text: Path(text).expanduser())
    parser.add_argument(
        "--json", metavar="FILE", type=lambda text: Path(text).expanduser(), help="write them as a list"
    )
    flags = parser.parse_args()
    if not (flags.run / "metrics.jsonl").is_file():
        raise UserError(f"{flags.run} has no metrics.jsonl. Name the output_dir of a run that has taken a step.")
    if flags.json and flags.json.exists() and not (flags.json.is_file() and flags.json.read_bytes()[:1] in b"["):
        raise UserError(f"{flags.json} is already there, and is no list of findings. Set --json to another name.")
    run = Run(flags.run)
    findings = run.findings()
    log("\n\n".join([*run.notes, *(map(str, findings) if findings else [f"No findings in {len(run.metrics)} steps."])]))
    if flags.json:
        write_json(flags.json, list(map(asdict, findings)))


if __name__ == "__main__":
    launch.run_script(main, "diagnosis")
