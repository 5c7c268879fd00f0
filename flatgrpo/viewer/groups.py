"""One step's rollouts as report.html shows them: groups of episodes, with the trainer's advantages and marked text.

A text is a list of [characters, marks] pieces. The marks are "evicted", "repeats", and "cut" for what is left out.
"""

import base64
import io
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from flatgrpo import compaction, images, rollouts
from flatgrpo.config import Config
from flatgrpo.repeats import analyze_repetition
from flatgrpo.summaries import Summary

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
FEWEST_CHARACTERS = 80  # of a text, however little room there is
THUMBNAIL_SIDES = (320, 160, 64)  # in pixels; the largest that there is room for
Span = tuple[int, int, str]  # start, end, mark


def embed(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair has no UTF-8, only a JSON escape


def find_tokenizer(run: Path, model_name: str) -> Tokenizer | None:
    """From the run's weights, the model's folder or the local hub cache. Nothing is downloaded."""
    for place in (run / "final", run / "weights" / "latest", Path(model_name).expanduser(), None):
        try:
            path = place / "tokenizer.json" if place else try_to_load_from_cache(model_name, "tokenizer.json")
            return Tokenizer.from_file(str(path))
        except Exception:  # tokenizers raises nothing narrower
            continue
    return None


def arrange(rows: list[Summary], config: Config, tokenizer: Tokenizer | None, room: int) -> dict[str, Any]:
    """As many whole groups as fit in `room` bytes, and at least one."""
    groups: dict[Hashable, dict[Hashable, list[Summary]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:  # rows with no group_id are shown by prompt
        groups[row.sample.columns.get("group_id", row.prompt)][row.sample.episode].append(row)
    shown: list[dict[str, Any]] = []
    used = 0
    for key in sorted(groups, key=lambda key: key if isinstance(key, int) else math.inf):
        episodes = list(groups[key].values())
        limit = room // (len(episodes) + 1)
        while (size := len(embed(group := _group(episodes, config, tokenizer, limit)).encode())) > room:
            if (limit := limit // 2) < FEWEST_CHARACTERS:
                break
        if shown and used + size > room:
            break
        shown.append(group)
        used += size
    return {"groups": shown, "total": len(groups)}


def _group(episodes: list[list[Summary]], config: Config, tokenizer: Tokenizer | None, limit: int) -> dict[str, Any]:
    first = episodes[0][0].sample.columns
    prompt = first.get("prompt")
    prompt = _decode(first["input_ids"][: _completion_start(first)], tokenizer) if prompt is None else prompt
    alike = Counter(json.dumps(_episode(rows, config, tokenizer, limit)) for rows in episodes)
    return {
        "id": str(first["group_id"]) if "group_id" in first else None,
        "prompt_id": None if first.get("prompt_id") is None else str(first["prompt_id"]),
        "source": episodes[0][0].source[:FEWEST_CHARACTERS],
        "prompt": pieces(_as_text(prompt), [], limit),
        "answer": pieces(_as_text(first["answer"]), [], limit) if "answer" in first else None,
        "episodes": [json.loads(episode) | {"count": count} for episode, count in alike.items()],
    } | _images(episodes, config, limit)


def _images(episodes: list[list[Summary]], config: Config, limit: int) -> dict[str, Any]:
    files = list(dict.fromkeys(file for rows in episodes for row in rows for file in row.images))
    for side in THUMBNAIL_SIDES:
        shown = [_thumbnail(file, side, config.data.max_image_pixels) for file in files]
        if sum(len(image.get("jpeg", "")) for image in shown) <= limit:
            break
    return {"images": shown} if files else {}


@lru_cache(maxsize=64)
def _thumbnail(file: bytes, side: int, max_pixels: int) -> dict[str, str]:
    """Encoded anew, so that nothing of the run's file but its pixels reaches the browser."""
    try:
        images.pixels(file, max_pixels, decode=True)
    except images.BadImage as error:
        return {"note": f"This prompt {error}."}
    image = images.decoded(file)
    note = "{} x {} pixels".format(*image.size)
    image.thumbnail((side, side))
    image.info.clear()
    image.save(small := io.BytesIO(), "JPEG", quality=75)
    return {"note": note, "jpeg": base64.b64encode(small.getvalue()).decode()}


def _episode(rows: list[Summary], config: Config, tokenizer: Tokenizer | None, limit: int) -> dict[str, Any]:
    """Its messages if it has any. Otherwise, and wherever tokens were evicted, each row's completion."""
    turns = [(role, text, list[Span]()) for role, text in max((_messages(row.sample.columns) for row in rows), key=len)]
    has_messages, notes = bool(turns), []
    for number, row in enumerate(rows, 1):
        evicted = _evicted_tokens(row.sample.columns)
        label = f"row {number} of {len(rows)}" if len(rows) > 1 or has_messages else ""
        if evicted:
            ranges = ", ".join(f"{start} to {end - 1}" for start, end in evicted[:5]) + ", …" * (len(evicted) > 5)
            notes.append(f"evicted tokens {ranges}" + (f" in {label}" if label else ""))
        if evicted or not has_messages:
            turns.append((label, *_completion(row.sample.columns, evicted, tokenizer)))
    for _, text, spans in turns:
        spans += [(*ends, "repeats") for ends in analyze_repetition(text, **config.repetition.model_dump()).intervals]

    last = rows[-1].sample.columns
    if rows[-1].sample.terms and "advantages" in last:
        notes += _terms(rows)
    elif config.loss.mask_truncated and any(row.metrics["truncated_frac"] for row in rows):
        notes.append("masked out of the loss")
    if "scoring_error" in last:
        notes.append("not scored: " + _as_text(last["scoring_error"])[-300:])
    scores = {name: value for name, value in rows[-1].metrics.items() if name.startswith("reward_") and name in last}
    per_row = [_advantages(row.sample.columns) for row in rows if "advantages" in row.sample.columns]
    advantages = np.concatenate([np.empty(0), *per_row])
    return {
        "reward": _number(rows[0].reward),
        "rewards": {name[7:]: _number(value) for name, value in scores.items()},
        "advantage": _number(advantages.mean()) if len(advantages) else None,
        "per_token": [_number(advantages.min()), _number(advantages.max())] if len(set(advantages)) > 1 else None,
        "finish": last.get("finish_reason", "stop"),
        "tokens": sum(row.metrics["completion_len"] for row in rows),
        "notes": notes + ["repeats"] * any(mark == "repeats" for _, _, spans in turns for *_, mark in spans),
        "turns": [[role, pieces(text, spans, limit // len(turns))] for role, text, spans in turns],
    } | _figures(rows, limit)


def _figures(rows: list[Summary], limit: int) -> dict[str, Any]:
    """An episode's own numbers and texts, and with process rewards each turn's score and mean advantage."""
    columns = [row.sample.columns for row in rows]
    own = {name: x for name, x in rows[-1].metrics.items() if rollouts.is_figure(name) and name[:7] != "metric/"}
    texts = {name[5:]: _as_text(x) for name, x in columns[-1].items() if name.startswith("text/")}
    by_turn = []
    if all(rollouts.scores_by_token(record) is not None and "advantages" in record for record in columns):
        for record in columns:
            advantages = np.broadcast_to(record["advantages"], len(record["loss_mask"]))
            for turn in rollouts.turns(record["loss_mask"]):
                by_turn.append([_number(record["scores_by_token"][turn].sum()), _number(advantages[turn].mean())])
    found = {
        "figures": [[name.removeprefix("extra/"), _number(x)] for name, x in own.items()],
        "texts": [[name, pieces(text, [], limit // len(texts))] for name, text in texts.items()],
        "by_turn": by_turn,
    }
    return {name: values for name, values in found.items() if values}


def _terms(rows: list[Summary]) -> list[str]:
    """What each loss term took of an episode. The usual case, one term weighted by the advantage, needs no word."""
    notes = []
    for name in rows[-1].sample.terms:
        taken = [row.sample.terms[name] for row in rows]
        if tokens := sum(count for count, _ in taken):
            weight = sum(count * (weight or 0) for count, weight in taken) / tokens
            given = [(row.sample.columns, row.metrics["completion_len"]) for row in rows]
            total = sum(_advantages(x).mean() * length for x, length in given if length and "advantages" in x)
            plain = bool(np.isclose(total / tokens, weight, atol=1e-6))
            plain &= len(rows[-1].sample.terms) == 1 and tokens == sum(row.metrics["completion_len"] for row in rows)
            notes.append("" if plain else f"{name}: weight {weight:.3g} on {tokens} tokens")
    return list(filter(None, notes)) if notes else ["masked out of the loss"]


def _number(value: Any) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _completion_start(record: dict[str, Any]) -> int:
    return record.get("prompt_len", max(1, int(record["loss_mask"].argmax())))


def _advantages(record: dict[str, Any]) -> np.ndarray:
    """The row's one advantage, or those of its masked-in tokens."""
    values = np.asarray(record["advantages"], float)
    return values[record["loss_mask"]] if values.ndim else values[None]


def _evicted_tokens(record: dict[str, Any]) -> list[list[int]]:
    """[start, end) of each run of evicted tokens."""
    if not len(record.get("evictions", ())):
        return []
    gone = compaction.expiry(record["evictions"], len(record["input_ids"])) < compaction.NEVER
    return np.flatnonzero(np.diff(gone, prepend=False, append=False)).reshape(-1, 2).tolist()


def _decode(ids: np.ndarray, tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return "".join(f"[{token}]" for token in ids.tolist())
    return tokenizer.decode(ids.tolist())


def _completion(
    record: dict[str, Any], evicted: list[list[int]], tokenizer: Tokenizer | None
) -> tuple[str, list[Span]]:
    """The text after the prompt, and where the evicted tokens lie in it. Placing them needs the tokens' own text."""
    if "completion" in record and not (evicted and tokenizer):
        return _as_text(record["completion"]), []
    ids, first = record["input_ids"], _completion_start(record)
    places = [[len(_decode(ids[first:token], tokenizer)) for token in ends] for ends in evicted]
    return _decode(ids[first:], tokenizer), [(start, end, "evicted") for start, end in places]


def _as_text(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _messages(record: dict[str, Any]) -> list[tuple[str, str]]:
    """(role, text) for each message's reasoning, content and tool calls. What has another shape is shown as it is."""
    messages = record.get("messages", [])
    try:
        turns = []
        for message in json.loads(messages) if isinstance(messages, str) else messages:
            role = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
            turns += [(f"{role} reasoning", _as_text(message[key])) for key in REASONING_KEYS if message.get(key)]
            if message.get("content") or not message.get("tool_calls"):
                turns.append((role, _as_text(message.get("content") or "")))
            for call in message.get("tool_calls") or ():
                function = call.get("function", call)
                turns.append((f"{role} calls", f"{function['name']}({_as_text(function.get('arguments', ''))})"))
        return turns
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        return [("messages", _as_text(messages))]


def pieces(text: str, spans: list[Span], limit: int) -> list[list[str]]:
    """Split the text where its marks change. Beyond `limit` characters its middle is left out."""
    kept = max(limit, FEWEST_CHARACTERS) // 2
    cut = (kept, len(text) - kept) if len(text) > 2 * kept else (0, 0)
    edges = {min(edge, len(text)) for span in spans for edge in span[:2] if not cut[0] < edge < cut[1]}
    found = []
    for start, end in pairwise(sorted({0, len(text), *cut, *edges})):
        marks = " ".join(sorted({mark for low, high, mark in spans if low <= start < high}))
        left_out = [f"{end - start:,} characters left out", "cut"]
        found.append(left_out if (start, end) == cut else [text[start:end], marks])
    return found
