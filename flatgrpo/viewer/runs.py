"""Several runs on one page: which settings differ, which runs are seeds of one experiment, and their mean curves."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.runs import evaluated, history, resume
from flatgrpo.viewer import pairs

INCIDENTAL = (*resume.INCIDENTAL, "seed", "eval.every")
ONLY_LOOKS = ("scripts/report.py", "scripts/eval.py", "scripts/repetition.py", "scripts/viewer/", "scripts/compat/")
Curves = dict[str, list[tuple[int, float]]]  # by name: each step's value


@dataclass
class Run:
    folder: Path
    name: str
    settings: dict[str, str]  # without what its folder does not tell
    curves: dict[str, Curves]  # "metrics", "evals", and "evals on <set>"


def names(folders: list[Path]) -> list[str]:
    """As much of the end of each path as tells them apart."""
    paths = [folder.resolve().parts for folder in folders]
    if twice := [folder for folder, parts in zip(folders, paths, strict=True) if paths.count(parts) > 1]:
        raise UserError(f"{twice[0]} is named twice. Name each run once.")
    depth = next(n for n in range(1, max(map(len, paths)) + 1) if len({x[-n:] for x in paths}) == len(paths))
    return [str(Path(*parts[-depth:])) for parts in paths]


def settings(folder: Path, config: Config) -> dict[str, str]:
    """Beside the config, what else makes it another experiment: the base's weights, the data, the code, changes."""
    if not (folder / "config.json").exists():
        return {}
    found = resume.flattened(config.model_dump(mode="json", exclude={"output_dir"}))
    if config.train.schedule != "constant":  # `steps` then shapes the learning rate
        found["train.schedule"] += f" over {config.steps} steps"
    for file, key in (("config.json", "model_revision"), ("sampler.json", "data_digest")):
        if (folder / file).exists() and (value := resume.read_json(folder / file).get(key)):
            found[key] = str(value)[:16]
    digests = history.last_digests(folder).items()
    found |= {f"code: {name}": digest[:8] for name, digest in digests if not name.startswith(ONLY_LOOKS)}
    changes = [
        f"{key} was {json.dumps(old)} for {note['step']} steps"
        for note in history.notes(folder)
        for key, (old, _) in note.get("settings", {}).items()
        if note["step"] and not key.startswith(INCIDENTAL)
    ]
    return found | {"changed along the run": "; ".join(dict.fromkeys(changes)) or "nothing"}


def arrange(runs: list[Run], score: str | None, room: float) -> dict[str, Any]:
    lines: list[list[Run]] = []
    for run in runs:
        if line := next((line for line in lines if all(_are_seeds(run, other) for other in line)), None):
            line.append(run)
        else:
            lines.append([run])
    ordered = [run for line in lines for run in line]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if len({run.settings[key] for run in runs if key in run.settings}) > 1]
    return {
        "lines": [{"runs": [run.name for run in line], "curves": _bands(line)} for line in lines],
        "settings": [
            [key, key.startswith(INCIDENTAL), [run.settings.get(key) for run in ordered]]
            for key in sorted(differing, key=lambda key: key.startswith(INCIDENTAL))
        ],
        "pairs": [_paired(runs[0], run, score, room / (len(runs) - 1)) for run in runs[1:]],
    }


def _are_seeds(one: Run, other: Run) -> bool:
    shared = [key for key in one.settings if key in other.settings and not key.startswith(INCIDENTAL)]
    return bool(shared) and all(one.settings[key] == other.settings[key] for key in shared)


def _bands(line: list[Run]) -> dict[str, dict[str, list[list[float]]]]:
    """At each step the mean, lowest and highest value of the runs that have one, and their number."""
    values: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in line:
        for kind, curves in run.curves.items():
            for name, points in curves.items():
                for step, value in points:
                    values[kind, name][step].append(value)
    found: dict[str, dict[str, list[list[float]]]] = defaultdict(dict)
    for (kind, name), by_step in values.items():
        rows = ([step, float(f"{fmean(x):.6g}"), min(x), max(x), len(x)] for step, x in sorted(by_step.items()))
        found[kind][name] = [row if len(line) > 1 else row[:2] for row in rows]
    return found


def _paired(first: Run, other: Run, score: str | None, room: float) -> dict[str, Any]:
    """At the last step after the start at which both were evaluated, and else at each one's last."""
    title, folders = {"title": f"{other.name} against {first.name}"}, (first.folder, other.folder)
    step = max({*evaluated.steps(first.folder)} & {*evaluated.steps(other.folder)}, default=0)
    try:
        one, two = (evaluated.path(folder, step) if step else evaluated.find(folder) for folder in folders)
        return title | pairs.compare(one, two, score, room)
    except UserError as error:
        return title | {"problem": str(error)}
