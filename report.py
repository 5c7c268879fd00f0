"""Write one self-contained HTML page of runs, live or finished, or compare two evaluations prompt by prompt.

    python report.py RUN [--output PAGE.html] [--steps 120,300-310] [--megabytes 20]    its curves and its groups
    python report.py RUN_A RUN_B ... [--output PAGE.html]                   their curves together, and what differs
    python report.py --compare A B [--score NAME] [--output PAGE.html]      the prompts that B won and lost

A RUN is an output_dir. A and B are each a RUN, one of its evals/step_N.json, or the records that eval.py wrote.
This file gathers what is shown as JSON, the Python in viewer/ arranges it, and the HTML there draws it.
"""

import argparse
import json
import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tokenizers import Tokenizer

from flatgrpo import PACKAGE, launch as processes, rollouts, summaries, trained
from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief, log
from flatgrpo.files import atomic
from flatgrpo.runs import evaluated, history, storage
from flatgrpo.viewer import groups, pairs, runs, variety

TEMPLATE = PACKAGE / "viewer" / "report.html"
DEFAULT_STEPS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, help="default: RUN/report.html, or for several runs comparison.html")
    parser.add_argument("--steps", help=f'whose groups to show, or "all"; default: {DEFAULT_STEPS}, evenly spaced')
    parser.add_argument("--megabytes", type=float, default=20.0, help="room for groups, shared by those steps")
    parser.add_argument("--compare", action="store_true", help="print how evaluation B did against A")
    parser.add_argument("--score", help="what to compare: accuracy, reward or reward_<name>; default: the first")
    flags = parser.parse_intermixed_args()
    named = [path.expanduser() for path in flags.runs]
    output = (flags.output or (named[0] / "report.html" if len(named) == 1 else Path("comparison.html"))).expanduser()
    for run in () if flags.compare else named:
        if not any((run / name).exists() for name in ("config.json", "metrics.jsonl", "rollouts")):
            raise UserError(f"{run} has no config.json, metrics.jsonl or rollouts. Name a run's output_dir.")
    if (output := output.resolve()).suffix not in (".html", ".htm") or output.parent == TEMPLATE.resolve().parent:
        raise UserError(f"Will not write the page to {output}. Set --output to another name that ends in .html.")
    if not 0 < flags.megabytes < math.inf:
        raise UserError(f"--megabytes is {flags.megabytes}. Set it to a number above 0.")
    if flags.compare and len(named) != 2:
        raise UserError(f"--compare takes two evaluations, and got {len(named)}. Write --compare A B.")
    if flags.steps and len(named) > 1:
        raise UserError("--steps chooses groups, which only the page of one run has. Remove it, or name one run.")
    if flags.score and len(named) == 1:
        raise UserError("--score says what to compare. Remove it, or name a second run.")

    if flags.compare:
        first, second = map(evaluated.find, named)
        log(pairs.as_text(pairs.compare(first, second, flags.score)))
        if flags.output:
            found = {"title": f"{named[1]} against {named[0]}"}
            found |= pairs.compare(first, second, flags.score, flags.megabytes * 1e6)
            write(output, "runs.html", {"lines": [], "settings": [], "pairs": [found], "notes": []})
    elif len(named) > 1:
        several_runs(named, output, flags.score, flags.megabytes)
    else:
        one_run(named[0], output, flags.steps, flags.megabytes)


def one_run(run: Path, output: Path, steps: str | None, megabytes: float) -> None:
    notes: list[str] = []
    config = read_config(run, notes)
    notes += read_changes(run)
    on_disk = list(storage.numbered(run / "rollouts"))
    chosen = choose_steps(on_disk, steps, run)
    page = {
        "name": run.resolve().name,
        "folder": str(run),
        "finished": (run / "final").is_dir(),
        "config": config.model_dump(mode="json") if (run / "config.json").exists() else None,
        "curves": read_curves(run, notes, {*chosen, *choose_steps(on_disk, None, run)}),
        "on_disk": on_disk,
        "megabytes": megabytes,
        "notes": notes,
    }
    tokenizer, room = groups.find_tokenizer(run, config.model.name), int(megabytes * 1e6 / max(1, len(chosen)))
    # An element each, so that the browser parses only the step on view.
    shown = ((f"step-{step}", step_groups(run, step, config, tokenizer, room)) for step in chosen)
    write(output, "run.html", page, shown, f", with groups of {len(chosen)} of {len(on_disk)} steps")


def several_runs(folders: list[Path], output: Path, score: str | None, megabytes: float) -> None:
    found, notes = [], []
    on_disk = sorted({step for run in folders for step in storage.numbered(run / "rollouts")})
    steps = choose_steps(on_disk, None, folders[0])  # the same for all, or seeds of unequal length would have no mean
    for run, name in zip(folders, runs.names(folders), strict=True):
        own = read_changes(run)
        found.append(runs.Run(run, name, runs.settings(run, read_config(run, own)), read_curves(run, own, steps)))
        notes += [f"{name}: {note}" for note in own]
    write(output, "runs.html", runs.arrange(found, score, megabytes * 1e6) | {"notes": notes})


def write(output: Path, kind: str, page: dict[str, Any], more: Iterable[tuple[str, Any]] = (), what: str = "") -> None:
    """The frame that all pages have, the data, and the file of viewer/ that draws this kind of page."""
    before, _, after = TEMPLATE.read_text(encoding="utf-8").partition("<!-- data -->")
    with atomic(output) as temporary, open(temporary, "w", encoding="utf-8") as out:
        out.write(before)
        for name, value in chain(more, [("run", page | {"written": time.strftime("%Y-%m-%d %H:%M %Z")})]):
            out.write(f'<script type="application/json" id="{name}">{groups.embed(value)}</script>\n')
        out.write(after + TEMPLATE.with_name(kind).read_text(encoding="utf-8"))
    log(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB){what}.")


def read_curves(run: Path, notes: list[str], steps: Iterable[int]) -> dict[str, runs.Curves]:
    """Those of training and of the held-out prompts. `variety` is measured here, on the rollouts of `steps`."""
    measured = curves({step: {"variety": variety.of_step(run, step)} for step in steps})
    metrics, evals = read_metrics(run, notes), read_evals(run, notes)
    sets = {f"evals on {name}": curves(records) for name, records in _by_set(evals).items()}
    return {"evals": curves(evals)} | sets | {"metrics": curves(metrics) | measured}


def step_groups(run: Path, step: int, config: Config, tokenizer: Tokenizer | None, room: int) -> dict[str, Any]:
    """A step's groups, with the advantages that it was trained on. What goes wrong is its `problem`."""
    folder = rollouts.step_folder(run, step)
    limits = rollouts.Limits(step, step, vocab_size=2**32, context=None, temperature=config.infer.temperature)
    try:
        if (files := rollouts.complete_parts(folder)) is None:
            raise UserError("Not all of this step's parts were written yet. Write the report again once they are.")
        records = summaries.all_records(files, all_columns=True)
        rows = [summaries.summarise(record, limits, config, where, rank=1, whole=True) for record, where in records]
        if not (recorded := trained.restore(run, step, rows)):
            import data  # only now, since it brings torch

            data.add_advantages(rows, config)
    except (UserError, OSError) as error:
        return {"problem": str(error) if folder.exists() else "This step's rollouts were pruned while being read."}
    return groups.arrange(rows, config, tokenizer, room) | {"recorded": recorded}


def read_config(run: Path, notes: list[str]) -> Config:
    path = run / "config.json"
    if not path.exists():
        notes.append("There is no config.json, so advantages and repetition use the default settings.")
        return Config.model_validate({"model": {"name": "unknown"}})
    try:
        stored = json.loads(path.read_bytes())
        return Config.model_validate({key: stored[key] for key in Config.model_fields if key in stored})
    except (OSError, ValueError, TypeError) as error:
        first = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first else brief(error)
        raise UserError(f"Cannot read {path} ({cause}). Fix it, or move it aside to use the defaults.") from None


def choose_steps(on_disk: list[int], wanted: str | None, run: Path) -> list[int]:
    if wanted is None and len(on_disk) > DEFAULT_STEPS:
        return [on_disk[index * (len(on_disk) - 1) // (DEFAULT_STEPS - 1)] for index in range(DEFAULT_STEPS)]
    if wanted in (None, "all"):
        return on_disk
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", wanted):
        raise UserError(f'--steps is "{wanted}". Write steps and ranges, as in 120,300-310, or "all".')
    ranges = [[int(end) for end in part.split("-")] for part in wanted.split(",")]
    if chosen := [step for step in on_disk if any(ends[0] <= step <= ends[-1] for ends in ranges)]:
        return chosen
    held = f"{len(on_disk)} steps from {on_disk[0]} to {on_disk[-1]}" if on_disk else "no step"
    raise UserError(f"--steps is {wanted}, but {run / 'rollouts'} holds {held}. Name one that it holds.")


def read_metrics(run: Path, notes: list[str]) -> dict[int, dict[str, Any]]:
    path = run / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    records, broken = {}, []
    for number, line in enumerate(lines, 1):
        if isinstance((record := _json_object(line)).get("step"), int):
            records[record["step"]] = record
        elif line.strip() and line.endswith(b"\n"):  # without its newline, the trainer is still writing it
            broken.append(number)
    if broken:
        notes.append(f"Lines of metrics.jsonl that are no step's record: {len(broken)}, from line {broken[0]}.")
    return records


def read_evals(run: Path, notes: list[str]) -> dict[int, dict[str, Any]]:
    records = {}
    for step, path in storage.numbered(run / "evals").items():
        if path.suffix != ".json":
            continue
        with suppress(FileNotFoundError):  # a resume has just moved it aside
            records[step] = _json_object(path.read_bytes())
            if not records[step]:
                notes.append(f"evals/{path.name} holds no results and is left out.")
    return records


def _by_set(evals: dict[int, dict[str, Any]]) -> dict[str, dict[int, dict[str, Any]]]:
    """The results of each of eval.sets, by step."""
    found: dict[str, dict[int, dict[str, Any]]] = {}
    for step, record in evals.items():
        for name, results in sets.items() if isinstance(sets := record.get("sets"), dict) else ():
            if isinstance(results, dict):
                found.setdefault(name, {})[step] = results
    return found


def read_changes(run: Path) -> list[str]:
    notes = []
    for change in history.notes(run):
        settings = change.get("settings", {}).items()
        what = [f"{key} from {json.dumps(old)} to {json.dumps(new)}" for key, (old, new) in settings]
        what += change.get("files", []) + ["the data's rows"] * ("data_digest" in change)
        notes += [f"Changed after {change['step']} steps: {'; '.join(what)}."] if what else []
    return notes


def _json_object(raw: bytes) -> dict[str, Any]:
    try:
        return value if isinstance(value := json.loads(raw), dict) else {}
    except ValueError:
        return {}


def curves(records: dict[int, dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """For each name, its (step, value) wherever that is a finite number."""
    found: dict[str, list[tuple[int, float]]] = {}
    for step, record in sorted(records.items()):
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                found.setdefault(name, []).append((step, float(f"{value:.6g}")))
    return found


if __name__ == "__main__":
    processes.run_script(main, "report")
