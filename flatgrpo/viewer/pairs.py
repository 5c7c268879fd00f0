"""Two evaluations, prompt by prompt: the mean difference, its paired standard error, and the prompts that changed."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from flatgrpo.errors import UserError
from flatgrpo.runs import evaluated
from flatgrpo.viewer.groups import pieces

Place = tuple[str, int]  # a prompt's set and row
TEXTS = ("prompt", "answer", "completion")
LINE_CHARACTERS = 120  # of a prompt in the terminal


@dataclass
class Scored:
    place: Place
    mean: float | None  # over its valid samples
    typical: int  # the sample that is nearest to that


def compare(first: Path, second: Path, score: str | None = None, room: float = 0) -> dict[str, Any]:
    """`second` against `first`. The texts of the prompts that changed share about `room` characters."""
    abouts = [evaluated.about(file) for file in (first, second)]
    score, column, notes = _choose(abouts, score, f"{first} and {second}")
    before, after = _read(first, column), _read(second, column)
    shared = [(before[key], after[key]) for key in before if key in after]
    if not shared:
        raise UserError(
            f"{first} and {second} have no prompt in common, so they cannot be paired. "
            "Evaluate both on the same prompts and answers, with the same system prompt and data.prompt_template."
        )
    if len(shared) < max(len(before), len(after)):
        notes.append(
            f"They are of other prompts: A has {len(before)} and B {len(after)}. Only the {len(shared)} in both count."
        )
    by_set: dict[str, list[tuple[float, float]]] = defaultdict(list)
    changed = []
    for a, b in shared:
        if a.mean is not None and b.mean is not None:
            by_set[a.place[0] or b.place[0]].append((a.mean, b.mean))
            changed += [(b.mean - a.mean, a, b)] * bool(_sign(a.mean, b.mean))
    if not by_set:
        raise UserError(f"No prompt has a {score} in both {first} and {second}. Choose another --score.")
    if unscored := len(shared) - sum(map(len, by_set.values())):
        notes.append(f"Left out for having no valid sample on one side: {unscored} of the prompts.")

    sets = {name: _statistics(pairs) for name, pairs in by_set.items()}
    limit = max(LINE_CHARACTERS, int(room / (6 * len(changed) or 1)))
    one, other = _texts(first, [a for _, a, _ in changed], limit), _texts(second, [b for _, _, b in changed], limit)
    return {
        "models": [_name(about["result"]) for about in abouts],
        "score": score,
        "notes": notes + _other_settings(abouts),
        "rows": [["all", _over_sets([*sets.values()])]] + [[*row] for row in sets.items() if len(sets) > 1],
        "changed": [
            {"won": gain > 0, "set": a.place[0], "prompt_id": a.place[1], "means": [a.mean, b.mean]}
            | {"prompt": one[a.place]["prompt"], "answer": one[a.place]["answer"]}
            | {"completions": [one[a.place]["completion"], other[b.place]["completion"]]}
            for gain, a, b in sorted(changed, key=lambda x: (-abs(x[0]), x[1].place))
        ],
    }


def _choose(abouts: list[dict[str, Any]], wanted: str | None, files: str) -> tuple[str, str, list[str]]:
    """A score that means the same in both, its column, and a note if the rewards differ."""
    one, other = (about["scores"] for about in abouts)
    columns = {name: name for name in ("reward", *one) if one[name] == other.get(name)}
    if all(about["result"]["accuracy"] is not None for about in abouts):  # which is the first function's score
        first = next(iter(one))
        columns = {"accuracy": first} | columns if first in columns and first == next(iter(other)) else columns
    summed = " and ".join(json.dumps({name: weight for name, weight, _ in x["reward"]}) for x in (one, other))
    if not columns:
        raise UserError(
            f"{files} were scored by other rewards, or with other kwargs: {summed}. Evaluate both with the same."
        )
    if (score := wanted or next(iter(columns))) not in columns:
        raise UserError(f"--score is {score}. These mean the same in {files}: {', '.join(columns)}.")
    differ = "reward" not in columns
    return score, columns[score], [f"Their rewards differ ({summed}), but {score} is the same in both."] * differ


def _other_settings(abouts: list[dict[str, Any]]) -> list[str]:
    one, other = (about["settings"] for about in abouts)
    notes = [f"{key} is {one[key]} in A and {other[key]} in B." for key in one if one[key] != other.get(key, one[key])]
    edited = abouts[0]["code"] != abouts[1]["code"]
    return notes + ["The files of their rewards, tools or environments differ."] * edited


def _read(file: Path, column: str) -> dict[tuple[str, int], Scored]:
    """By each prompt's key, and by how many with that key come before it."""
    samples: dict[tuple[Place, str], list[tuple[int, float | None]]] = defaultdict(list)
    for row in evaluated.stream(file, ["set", "prompt_id", "prompt_key", "sample", column]):
        samples[(row["set"], row["prompt_id"]), row["prompt_key"]].append((row["sample"], row[column]))
    found, seen = {}, Counter[str]()
    for (place, key), own in sorted(samples.items()):
        valid = [(sample, value) for sample, value in own if value is not None]
        mean = fmean(value for _, value in valid) if valid else None
        typical = min(((abs(value - (mean or 0)), sample) for sample, value in valid), default=(0, 0))[1]
        found[key, seen[key]] = Scored(place, mean, typical)
        seen[key] += 1
    return found


def _texts(file: Path, wanted: list[Scored], limit: int) -> dict[Place, dict[str, Any]]:
    samples = {prompt.place: prompt.typical for prompt in wanted}
    return {
        (row["set"], row["prompt_id"]): {name: pieces(row[name] or "", [], limit) for name in TEXTS}
        for row in evaluated.stream(file, ["set", "prompt_id", "sample", *TEXTS])
        if samples.get((row["set"], row["prompt_id"])) == row["sample"]
    }


def _sign(a: float, b: float) -> int:
    return 0 if math.isclose(a, b, rel_tol=1e-12) else 1 if b > a else -1


def _statistics(pairs: list[tuple[float, float]]) -> dict[str, Any]:
    differences, signs = [b - a for a, b in pairs], Counter(_sign(*pair) for pair in pairs)
    means = {"a": fmean(a for a, _ in pairs), "b": fmean(b for _, b in pairs), "difference": fmean(differences)}
    stderr = stdev(differences) / math.sqrt(len(pairs)) if len(pairs) > 1 else None
    return means | {"stderr": stderr, "won": signs[1], "lost": signs[-1], "tied": signs[0]}


def _over_sets(sets: list[dict[str, Any]]) -> dict[str, Any]:
    """Each set counts the same, as it does in an evaluation's result."""
    errors = [own["stderr"] for own in sets]
    found: dict[str, Any] = {name: fmean(own[name] for own in sets) for name in ("a", "b", "difference")}
    found["stderr"] = None if None in errors else math.hypot(*errors) / len(sets)
    return found | {name: sum(own[name] for own in sets) for name in ("won", "lost", "tied")}


def _name(result: dict[str, Any]) -> str:
    name = result["model"] + (f" at {result['model_revision']}" if result["model_revision"] else "")
    return name if result["step"] is None else f"{name}, step {result['step']}, weights {result['weights_id']}"


def as_text(found: dict[str, Any]) -> str:
    """For a terminal, once it has passed through `printable`."""
    lines = [f"{side}: {name}" for side, name in zip("AB", found["models"], strict=True)]
    lines += [f"Note: {note}" for note in found["notes"]]
    for name, x in found["rows"]:
        stderr = "no standard error" if x["stderr"] is None else f"paired standard error {x['stderr']:.4g}"
        lines.append(
            f"{found['score']} on {name}: A {x['a']:.4g}, B {x['b']:.4g}, B - A {x['difference']:+.4g} ({stderr}). "
            f"B won {x['won']}, lost {x['lost']} and tied {x['tied']}."
        )
    for x in sorted(found["changed"], key=lambda x: not x["won"]):
        prompt = " ".join("".join(" … " if marks else text for text, marks in x["prompt"]).split())
        place = f"{x['set']} prompt {x['prompt_id']}".strip()
        lines.append(f"{'won ' if x['won'] else 'lost'}  {place}  {x['means'][0]:.4g} -> {x['means'][1]:.4g}  {prompt}")
    return "\n".join(lines)
