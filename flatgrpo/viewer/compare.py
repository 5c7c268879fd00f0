"""Two evaluations, prompt by prompt: the mean difference, its paired standard error, and the prompts that changed."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from flatgrpo.errors import UserError
from flatgrpo.redact import redact
from flatgrpo.runs.evaluation import headline, read_about, read_records
from flatgrpo.viewer.groups import marked

TEXTS = ("prompt", "answer", "completion")
LINE_CHARACTERS = 120  # of a prompt in the terminal


class Scored(NamedTuple):
    """One prompt in one evaluation."""

    set: str
    prompt_id: int
    typical_sample: int  # the one whose score is nearest to the mean
    mean: float  # over its valid samples; NaN if it has none


def compare(
    first: Path, second: Path, score: str | None = None, room: float = 0, names: Sequence[str] = "AB"
) -> dict[str, Any]:
    """`second` against `first`. The texts of the prompts that changed share about `room` characters."""
    about_a, about_b = read_about(first), read_about(second)
    score, column, notes = _choose_score(about_a, about_b, score, f"{first} and {second}")
    before, after = _read(first, column), _read(second, column)
    shared = [(before[key], after[key]) for key in before if key in after]
    if not shared:
        raise UserError(
            f"{first} and {second} have no prompt in common, so they cannot be paired. "
            "Evaluate both on the same prompts and answers, with the same system prompt and data.prompt_template."
        )
    if len(shared) < max(len(before), len(after)):
        notes.append(
            f"They are of other prompts: {names[0]} has {len(before)} and {names[1]} {len(after)}. "
            f"Only the {len(shared)} in both count."
        )
    pairs = [(a, b) for a, b in shared if not math.isnan(a.mean + b.mean)]
    if not pairs:
        raise UserError(f"No prompt has a {score} in both {first} and {second}. Choose another --score.")
    if len(pairs) < len(shared):
        notes.append(f"Left out for having no valid sample on one side: {len(shared) - len(pairs)} of the prompts.")
    for key, value in about_a["settings"].items():
        old, new = (redact(json.loads(text), key) for text in (value, about_b["settings"].get(key, value)))
        if old != new:
            old, new = (json.dumps(redact(x, key, public=True)) for x in (old, new))
            notes.append(f"{key} is {old} in {names[0]} and {new} in {names[1]}.")
    for name, about in zip(names, (about_a, about_b), strict=True):
        if about["result"].get("on_training_prompts"):
            notes.append(f"{name} was evaluated on prompts that it trains on.")
    if about_a["code"] != about_b["code"]:
        notes.append("The files of their rewards, tools or environments differ.")

    by_set = defaultdict(list)
    for a, b in pairs:
        by_set[a.set or b.set].append((a, b))
    sets = {name: _statistics(own) for name, own in by_set.items()}
    changed = sorted((pair for pair in pairs if _sign(*pair)), key=lambda x: (-abs(x[1].mean - x[0].mean), x[0]))
    limit = max(LINE_CHARACTERS, int(room / (6 * len(changed) or 1)))
    texts_a, texts_b = _texts(first, [a for a, _ in changed], limit), _texts(second, [b for _, b in changed], limit)
    return {
        "models": [_model_name(about_a["result"]), _model_name(about_b["result"])],
        "names": list(names),
        "score": score,
        "notes": notes,
        "rows": [("all", _over_sets(list(sets.values()))), *(sets.items() if len(sets) > 1 else ())],
        "changed": [
            {"won": b.mean > a.mean, "set": a.set, "prompt_id": a.prompt_id, "means": [a.mean, b.mean]}
            | {"prompt": texts_a[a]["prompt"], "answer": texts_a[a]["answer"]}
            | {"completions": [texts_a[a]["completion"], texts_b[b]["completion"]]}
            for a, b in changed
        ],
    }


def _choose_score(a: dict[str, Any], b: dict[str, Any], wanted: str | None, files: str) -> tuple[str, str, list[str]]:
    """A score that means the same in both, its column, and a note if their rewards differ."""
    one, other = a["scores"], b["scores"]
    columns = {name: name for name in ("reward", *one) if name in other and _same_meaning(one[name], other[name])}
    judges = {about.get("summariser", {}).get("accuracy_of") or next(iter(about["scores"])) for about in (a, b)}
    if None not in (a["result"]["accuracy"], b["result"]["accuracy"]) and len(judges) == 1 and judges <= columns.keys():
        columns = {"accuracy": judges.pop()} | columns
    summed = " and ".join(json.dumps({name: weight for name, weight, _ in x["reward"]}) for x in (one, other))
    if not columns:
        raise UserError(
            f"{files} were scored by other rewards, or with other kwargs: {summed}. Evaluate both with the same."
        )
    usual = headline([a["result"], b["result"]])
    score = wanted or (usual if usual in columns else next(iter(columns)))
    if score not in columns:
        raise UserError(f"--score is {score}. These mean the same in {files}: {', '.join(columns)}.")
    notes = [] if "reward" in columns else [f"Their rewards differ ({summed}), but {score} is the same in both."]
    return score, columns[score], notes


def _same_meaning(one: Any, other: Any) -> bool:
    """Of two scores, each given by its kwargs as JSON. An older release stored them with their keys."""
    if isinstance(one, list):  # the sum: each function's name, weight and kwargs
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(x[:2] == y[:2] and _same_meaning(x[2], y[2]) for x, y in pairs)
    return one == other or redact(json.loads(one), "kwargs") == redact(json.loads(other), "kwargs")


def _read(file: Path, column: str) -> dict[tuple[str, int], Scored]:
    """By each prompt's key, and by how many prompts with that key come before it."""
    scores: dict[tuple[str, int, str], dict[int, float]] = {}
    for row in read_records(file, ["set", "prompt_id", "prompt_key", "sample", column]):
        valid = scores.setdefault((row["set"], row["prompt_id"], row["prompt_key"]), {})
        if row[column] is not None:
            valid[row["sample"]] = row[column]
    found, seen = {}, Counter[str]()
    for (name, prompt_id, key), valid in sorted(scores.items()):
        mean = fmean(valid.values() or [math.nan])
        typical = min(valid, key=lambda sample: abs(valid[sample] - mean), default=0)
        found[key, seen[key]] = Scored(name, prompt_id, typical, mean)
        seen[key] += 1
    return found


def _texts(file: Path, prompts: list[Scored], limit: int) -> dict[Scored, dict[str, Any]]:
    wanted = {prompt[:3]: prompt for prompt in prompts}
    found = {}
    for row in read_records(file, ["set", "prompt_id", "sample", *TEXTS]):
        if prompt := wanted.get((row["set"], row["prompt_id"], row["sample"])):
            found[prompt] = {name: marked(row[name] or "", [], limit) for name in TEXTS}
    return found


def _sign(a: Scored, b: Scored) -> float:
    return 0 if math.isclose(a.mean, b.mean, rel_tol=1e-12) else math.copysign(1, b.mean - a.mean)


def _statistics(pairs: list[tuple[Scored, Scored]]) -> dict[str, Any]:
    differences, signs = [b.mean - a.mean for a, b in pairs], Counter(_sign(*pair) for pair in pairs)
    means = {
        "a": fmean(a.mean for a, _ in pairs),
        "b": fmean(b.mean for _, b in pairs),
        "difference": fmean(differences),
    }
    stderr = stdev(differences) / math.sqrt(len(pairs)) if len(pairs) > 1 else None
    return means | {"stderr": stderr, "won": signs[1], "lost": signs[-1], "tied": signs[0]}


def _over_sets(sets: list[dict[str, Any]]) -> dict[str, Any]:
    """Each set counts the same, as it does in an evaluation's result."""
    errors = [own["stderr"] for own in sets]
    found: dict[str, Any] = {name: fmean(own[name] for own in sets) for name in ("a", "b", "difference")}
    found["stderr"] = None if None in errors else math.hypot(*errors) / len(sets)
    return found | {name: sum(own[name] for own in sets) for name in ("won", "lost", "tied")}


def _model_name(result: dict[str, Any]) -> str:
    name = result["model"] + (f" at {result['model_revision']}" if result["model_revision"] else "")
    return name if result["step"] is None else f"{name}, step {result['step']}, weights {result['weights_id']}"


def as_text(found: dict[str, Any]) -> str:
    """The result of `compare`, for a terminal."""
    lines = [f"A: {found['models'][0]}", f"B: {found['models'][1]}", *(f"Note: {note}" for note in found["notes"])]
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
