"""Write one self-contained HTML page of runs, live or finished, or compare two evaluations prompt by prompt.

    python report.py RUN [--output PAGE.html] [--steps 120,300-310] [--megabytes 20]    its curves and its groups
    python report.py RUN_A RUN_B ... [--output PAGE.html]                   their curves together, and what differs
    python report.py --compare A B [--score NAME] [--output PAGE.html]      the prompts that B won and lost

A RUN is an output_dir. A and B are each a RUN, one of its evals/step_N.json, or the records that eval.py wrote.
The Python in flatgrpo/viewer/ gathers what is shown as JSON, and the HTML there draws it.
"""

import argparse
import math
import re
import time
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from flatgrpo import PACKAGE, launch, rollouts
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, step_name
from flatgrpo.redact import redact
from flatgrpo.runs.evaluation import find_records
from flatgrpo.viewer.compare import as_text, compare
from flatgrpo.viewer.groups import GroupView, embed
from flatgrpo.viewer.runs import Run, headline_of, side_by_side

TEMPLATES = PACKAGE / "viewer"
DEFAULT_STEPS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, help="default: RUN/report.html, or for several runs comparison.html")
    parser.add_argument("--steps", help=f'whose groups to show, or "all"; default: {DEFAULT_STEPS}, evenly spaced')
    parser.add_argument("--megabytes", type=float, default=20.0, help="room for groups, shared by those steps")
    parser.add_argument("--compare", action="store_true", help="print how evaluation B did against A")
    parser.add_argument("--score", help="accuracy, reward or reward_<name>; default: the run's headline figure")
    flags = parser.parse_intermixed_args()
    paths, room = [path.expanduser() for path in flags.runs], flags.megabytes * 1e6
    output = flags.output or (paths[0] / "report.html" if len(paths) == 1 else Path("comparison.html"))
    output = output.expanduser().resolve()
    if output.suffix not in (".html", ".htm") or output.parent == TEMPLATES:
        raise UserError(f"Will not write the page to {output}. Set --output to another name that ends in .html.")
    if output.exists() and not (flags.compare and not flags.output) and not is_report(output):
        raise UserError(f"{output} is already there, and is no report. Set --output to another name.")
    if not 0 < room < math.inf:
        raise UserError(f"--megabytes is {flags.megabytes}. Set it to a number above 0.")
    if flags.compare and len(paths) != 2:
        raise UserError(f"--compare takes two evaluations, and got {len(paths)}. Write --compare A B.")
    if flags.steps and len(paths) > 1:
        raise UserError("--steps chooses groups, which only the page of one run has. Remove it, or name one run.")
    if flags.score and len(paths) == 1:
        raise UserError("--score says what to compare. Remove it, or name a second run.")

    if flags.compare:
        first, second = map(find_records, paths)
        log(as_text(compare(first, second, flags.score)))
        if flags.output:
            pair = {"title": f"{paths[1]} against {paths[0]}"} | compare(first, second, flags.score, room)
            write(output, "runs.html", {"lines": [], "results": [], "settings": [], "pairs": [pair], "notes": []})
        return
    for path in paths:
        if not any((path / name).exists() for name in ("config.json", "metrics.jsonl", "rollouts")):
            raise UserError(f"{path} has no config.json, metrics.jsonl or rollouts. Name a run's output_dir.")
    runs = [Run(path) for path in paths]
    # The same steps for all runs, or seeds of unequal length would have no mean.
    spaced = evenly_spaced(sorted({step for run in runs for step in run.steps}))
    if len(runs) > 1:
        write(output, "runs.html", side_by_side(runs, spaced, flags.score, room))
        return
    run = runs[0]
    steps = spaced if flags.steps is None else named_steps(run, flags.steps)
    page = {
        "name": run.name,
        "folder": str(run.folder),
        "finished": (run.folder / "final").is_dir(),
        "config": run.record and redact(run.config.model_dump(mode="json"), public=True),
        **headline_of([run]),
        "findings": list(map(asdict, run.findings())),
        "curves": run.curves({*steps, *spaced}),
        "on_disk": run.steps,
        "megabytes": flags.megabytes,
        "notes": run.notes,
    }
    view = GroupView(run.folder, run.config)
    # An element for each step, so that the browser parses only the step on view.
    groups = ((f"step-{step}", step_groups(run, view, step, int(room / len(steps)))) for step in steps)
    write(output, "run.html", page, groups, f", with groups of {len(steps)} of {len(run.steps)} steps")


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2000)
    return not start or b"<title>flatgrpo report</title>" in start


def evenly_spaced(steps: list[int]) -> list[int]:
    if len(steps) <= DEFAULT_STEPS:
        return steps
    return [steps[index * (len(steps) - 1) // (DEFAULT_STEPS - 1)] for index in range(DEFAULT_STEPS)]


def named_steps(run: Run, wanted: str) -> list[int]:
    if wanted == "all":
        return run.steps
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", wanted):
        raise UserError(f'--steps is "{wanted}". Write steps and ranges, as in 120,300-310, or "all".')
    ranges = [[int(end) for end in part.split("-")] for part in wanted.split(",")]
    steps = [step for step in run.steps if any(ends[0] <= step <= ends[-1] for ends in ranges)]
    if not steps:
        held = f"{len(run.steps)} steps from {run.steps[0]} to {run.steps[-1]}" if run.steps else "no step"
        raise UserError(f"--steps is {wanted}, but {run.folder / 'rollouts'} holds {held}. Name one that it holds.")
    return steps


def step_groups(run: Run, view: GroupView, step: int, room: int) -> dict[str, Any]:
    """A step's groups, with the advantages that it was trained on. What goes wrong is shown as its `problem`."""
    try:
        samples = run.samples(step, all_columns=True)
        recorded = rollouts.restore_trained(run.folder / "trained" / step_name(step) / "rows.parquet", samples)
        if not recorded:
            import data  # only now, since these two bring in torch
            import loss

            data.add_advantages(samples, loss, run.config.loss, run.config.infer.max_new_tokens)
    except (UserError, OSError) as error:
        return {"problem": str(error)}
    return view.groups(samples, room) | {"recorded": recorded}


def write(output: Path, template: str, page: dict[str, Any], more: Iterable[Any] = (), what: str = "") -> None:
    """The frame that all pages have, the data as JSON elements, and the template that draws this kind of page."""
    before, _, after = (TEMPLATES / "report.html").read_text(encoding="utf-8").partition("<!-- data -->")
    with atomic(output) as temporary, open(temporary, "w", encoding="utf-8") as out:
        out.write(before)
        for name, value in chain(more, [("run", page | {"written": time.strftime("%Y-%m-%d %H:%M %Z")})]):
            out.write(f'<script type="application/json" id="{name}">{embed(value)}</script>\n')
        out.write(after + (TEMPLATES / template).read_text(encoding="utf-8"))
    log(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB){what}.")


if __name__ == "__main__":
    launch.run_script(main, "report")
