"""What the report reads of a run, live or finished, and how it sets several runs side by side."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import numbered, step_name
from flatgrpo.redact import redact
from flatgrpo.rollouts import Sample
from flatgrpo.runs import evaluation, history
from flatgrpo.runs.diagnosis import Diagnosis, Finding, sample_metrics
from flatgrpo.runs.run_dir import read_metrics, read_results
from flatgrpo.viewer.compare import compare

INCIDENTAL = (*history.INCIDENTAL, "seed", "eval.every")  # runs that differ only in these are seeds of one experiment
ONLY_LOOKS = (
    "report.py",
    "diagnose.py",
    "eval.py",
    "repetition.py",
    "viewer/",
    "flatgrpo/viewer/",
    "compat/",
)  # never trains

Curves = dict[str, list[tuple[int, float]]]  # by name: each step's value


class Run:
    """Reading a run takes no lock, so any file may be half written or vanish meanwhile."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, folder.resolve().name
        self.steps = list(numbered(folder / "rollouts"))
        self.notes: list[str] = []  # for the reader of the page
        self.changed_at: list[int] = []  # the steps at which settings, code or rows changed
        self.record = history.read_record(folder, way_out="Fix it, or move it aside to use the defaults.")
        if self.record:
            self.config = self.record.config
        else:
            self.notes.append("There is no config.json, so advantages and repetition use the default settings.")
            self.config = Config.model_validate({"model": {"name": "unknown"}})
        for change in history.notes(folder):
            settings = change.get("settings", {}).items()
            what = [f"{key} from {_shown(old, key)} to {_shown(new, key)}" for key, (old, new) in settings]
            what += change.get("files", []) + [words for key, words in history.ROWS.items() if key in change]
            if what:
                self.notes.append(f"Changed after {change['step']} steps: {'; '.join(what)}.")
                self.changed_at.append(change["step"])
        self.metrics, broken = read_metrics(folder)
        if broken:
            self.notes.append(
                f"Lines of metrics.jsonl that are no step's record: {len(broken)}, from line {broken[0]}."
            )
        self.evals = read_results(folder)
        for step in [step for step, result in self.evals.items() if not result]:
            self.notes.append(f"evals/{step_name(step)}.json holds no results and is left out.")

    def samples(self, step: int, all_columns: bool = False) -> list[Sample]:
        folder = self.folder / "rollouts" / step_name(step)
        parts = rollouts.complete_parts(folder)
        if parts is None:
            if not folder.exists():
                raise UserError("This step's rollouts were pruned while being read.")
            raise UserError("Not all of this step's parts were written yet. Write the report again once they are.")
        return [sample for part in parts for sample in rollouts.read(part, rollouts.Limits(step, step), all_columns)]

    def curves(self, steps: Iterable[int]) -> dict[str, Curves]:
        """Under "evals", "evals on <set>" and "metrics". It reads rollouts of only these `steps`."""
        varieties = {step: {"variety": self._measured(step).get("variety")} for step in steps}
        metrics = varieties | {step: varieties.get(step, {}) | logged for step, logged in self.metrics.items()}
        found = {"evals": self.evals}
        for step, result in self.evals.items():
            sets = result["sets"] if isinstance(result.get("sets"), dict) else {}
            for name, own in sets.items():
                if isinstance(own, dict):
                    found.setdefault(f"evals on {name}", {})[step] = own
        return {kind: _curves(records) for kind, records in (found | {"metrics": metrics}).items()}

    def findings(self) -> list[Finding]:
        config = self.config.model_copy(update={"output_dir": self.folder})
        diagnosis = Diagnosis(config, self.record and self.record.stored.get("compute_dtype"))
        return diagnosis.replay({step: self._measured(step) for step in self.metrics}, self.evals)

    def _measured(self, step: int) -> dict[str, Any]:
        """A step's metrics with `sample_metrics`, also if the trainer has yet to log them or its release did not."""
        logged = self.metrics.get(step, {})
        with suppress(UserError, OSError):
            return logged if "variety" in logged else sample_metrics(self.samples(step)) | logged
        return logged

    def settings(self) -> dict[str, str]:
        """The config, and what else would make it another experiment: the base's weights, the data, the code."""
        if not self.record:
            return {}
        found = history.flattened(redact(self.config.model_dump(mode="json", exclude={"output_dir"})))
        if self.config.train.schedule != "constant":  # `steps` then shapes the learning rate
            found["train.schedule"] += f" over {self.config.steps} steps"
        sampler = history.read_record(self.folder, "sampler.json")
        for record, key in ((self.record, "model_revision"), (sampler, "data_digest")):
            if record and record.stored.get(key):
                found[key] = str(record.stored[key])[:16]
        for name, digest in history.last_digests(self.folder).items():
            if not name.removeprefix("scripts/").startswith(ONLY_LOOKS):
                found[f"code: {name}"] = digest[:8]
        changes = [
            f"{key} was {_shown(old, key)} for {note['step']} steps"
            for note in history.notes(self.folder)
            for key, (old, _) in note.get("settings", {}).items()
            if note["step"] and not key.startswith(INCIDENTAL)
        ]
        return found | {"changed along the run": "; ".join(dict.fromkeys(changes)) or "nothing"}


def _shown(value: Any, key: str) -> str:
    return json.dumps(redact(value, key, public=True), sort_keys=True)


def headline_of(runs: list[Run]) -> dict[str, Any]:
    """What a page leads with: the runs' headline figure, or the reward if they have not the same."""
    results = [list(filter(None, run.evals.values())) for run in runs]
    names = {evaluation.headline(own) for own in results if own}
    return {
        "headline": names.pop() if len(names) == 1 else "reward",
        "on_training_prompts": any(result.get("on_training_prompts") for own in results for result in own),
        "changed_at": [step for run in runs for step in run.changed_at],
    }


def _curves(records: dict[int, dict[str, Any]]) -> Curves:
    """For each name, its (step, value) wherever that is a finite number."""
    found = defaultdict(list)
    for step, record in sorted(records.items()):
        for name, value in record.items():
            if name != "step" and evaluation.is_number(value) and math.isfinite(value):
                found[name].append((step, float(f"{value:.6g}")))
    return found


def side_by_side(runs: list[Run], steps: list[int], score: str | None, room: float) -> dict[str, Any]:
    """The data of runs.html. Seeds of one experiment share a line, and each run is compared with the first."""
    _name_apart(runs)
    settings = {run: run.settings() for run in runs}

    def are_seeds(one: Run, other: Run) -> bool:
        shared = [key for key in settings[one] if key in settings[other] and not key.startswith(INCIDENTAL)]
        return bool(shared) and all(settings[one][key] == settings[other][key] for key in shared)

    lines: list[list[Run]] = []
    for run in runs:
        line = next((line for line in lines if all(are_seeds(run, other) for other in line)), None)
        if line:
            line.append(run)
        else:
            lines.append([run])
    differences = []
    for key in dict.fromkeys(key for own in settings.values() for key in own):
        values = [settings[run].get(key) for line in lines for run in line]
        if len(set(values) - {None}) > 1:
            if key.endswith(("kwargs", "path", "rewards", "mix", "sets", "primary", "overlays")):
                values = [value and _shown(json.loads(value), key) for value in values]
            differences.append([key, key.startswith(INCIDENTAL), values])
    page = headline_of(runs)
    score = score or page["headline"]
    return page | {
        "headline": score,
        "results": [_first_and_last(run, score) for run in runs],
        "lines": [{"runs": [run.name for run in line], "curves": _bands(line, steps)} for line in lines],
        "settings": sorted(differences, key=lambda row: row[1] is True),
        "pairs": [_paired(runs[0], run, score, room / (len(runs) - 1)) for run in runs[1:]],
        "notes": [f"{run.name}: {note}" for run in runs for note in run.notes],
    }


def _first_and_last(run: Run, score: str) -> list[Any]:
    """A row of the table of results: the name, the first and the last score, its standard error, and its step."""
    points, errors = (_curves(run.evals).get(name, []) for name in (score, f"stderr_{score}"))
    if not points:
        return [run.name, None, None, None, None]
    step, last = points[-1]
    return [run.name, dict(points).get(0), last, dict(errors).get(step), step]


def _name_apart(runs: list[Run]) -> None:
    """Name the runs by as much of the end of their paths as tells them apart."""
    paths = [run.folder.resolve().parts for run in runs]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    for run, parts in zip(runs, paths, strict=True):
        if paths.count(parts) > 1:
            raise UserError(f"{run.folder} is named twice. Name each run once.")
        run.name = str(Path(*parts[-depth:]))


def _bands(line: list[Run], steps: list[int]) -> dict[str, dict[str, list[list[float]]]]:
    """At each step the mean, lowest and highest value of the runs that have one, and their number."""
    values: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in line:
        for kind, curves in run.curves(steps).items():
            for name, points in curves.items():
                for step, value in points:
                    values[kind, name][step].append(value)
    found: dict[str, dict[str, list[list[float]]]] = defaultdict(dict)
    for (kind, name), by_step in values.items():
        rows = ([step, float(f"{fmean(x):.6g}"), min(x), max(x), len(x)] for step, x in sorted(by_step.items()))
        found[kind][name] = [row if len(line) > 1 else row[:2] for row in rows]
    return found


def _paired(first: Run, other: Run, score: str | None, room: float) -> dict[str, Any]:
    """At the last step after the start at which both were evaluated, and otherwise at each one's last."""
    title, folders = {"title": f"{other.name} against {first.name}"}, (first.folder, other.folder)
    step = max(set(evaluation.recorded_steps(first.folder)) & set(evaluation.recorded_steps(other.folder)), default=0)
    try:
        one, two = (evaluation.records_path(x, step) if step else evaluation.find_records(x) for x in folders)
        return title | compare(one, two, score, room, (first.name, other.name))
    except UserError as error:
        return title | {"problem": str(error)}
