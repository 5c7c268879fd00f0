"""One step's rollouts as report.html shows them: groups of episodes, with the trainer's advantages and marked text.

A text is a list of [characters, marks] pieces. The marks are "evicted", "repeats", and "cut" for what is left out.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

import compaction
import data
import rollouts
from config import Config
from repetition import analyze_repetition
from utils import UserError, brief

FOR_PEOPLE = ("prompt", "prompt_id", "messages")  # the columns that the trainer does not read
FEWEST_CHARACTERS = 80  # of a text, however little room there is
Span = tuple[int, int, str]  # start, end, mark


@dataclass
class Sample:
    record: dict[str, Any]
    summary: data.Summary
    advantage: float  # from the reward


def embed(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def find_tokenizer(run: Path, model_name: str) -> Tokenizer | None:
    """From the run's weights, the model's folder or the local hub cache. Nothing is downloaded."""
    for place in (run / "final", run / "weights" / "latest", Path(model_name).expanduser(), None):
        try:
            path = place / "tokenizer.json" if place else try_to_load_from_cache(model_name, "tokenizer.json")
            return Tokenizer.from_file(str(path))
        except Exception:  # tokenizers raises nothing narrower
            continue
    return None


def read_step(run: Path, step: int, config: Config, tokenizer: Tokenizer | None, room: int) -> dict[str, Any]:
    """As many whole groups as fit in `room` bytes, and at least one. What goes wrong is the step's `problem`."""
    folder = rollouts.step_folder(run, step)
    try:
        if (files := rollouts.complete_parts(folder)) is None:
            raise UserError("Not all of this step's parts were written yet. Write the report again once they are.")
        samples = _read_samples(files, step, config)
    except (UserError, OSError, pa.ArrowException) as error:
        problem = str(error) if isinstance(error, UserError) else f"Cannot read {folder} ({brief(error)})."
        return {"problem": problem if folder.exists() else "This step's rollouts were pruned while being read."}

    groups: dict[Hashable, dict[Hashable, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:  # rows with no group_id are shown by prompt
        groups[sample.record.get("group_id", sample.summary.prompt)][sample.summary.episode].append(sample)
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


def _read_samples(files: list[Path], step: int, config: Config) -> list[Sample]:
    limits = rollouts.Limits(step, step, vocab_size=2**32, context=None, temperature=config.infer.temperature)
    records, summaries = [], []
    for path in files:
        with pq.ParquetFile(path) as file:
            names = [name for name in FOR_PEOPLE if name in file.schema_arrow.names]
            extras = file.read(names, use_threads=False).to_pylist() if names else []
        for index, record in enumerate(rollouts.stream(path)):
            summaries.append(data._summarise(record, limits, config.repetition, f"{path}, row {index}"))
            records.append(record | (extras[index] if index < len(extras) else {}))
    advantages = data._advantages(summaries, config.loss)
    return [Sample(*parts) for parts in zip(records, summaries, advantages, strict=True)]


def _group(episodes: list[list[Sample]], config: Config, tokenizer: Tokenizer | None, limit: int) -> dict[str, Any]:
    first = episodes[0][0].record
    prompt = first.get("prompt") or _decode(first["input_ids"][: _completion_start(first)], tokenizer)
    alike = Counter(json.dumps(_episode(rows, config, tokenizer, limit)) for rows in episodes)
    return {
        "id": str(first["group_id"]) if "group_id" in first else None,
        "prompt_id": None if first.get("prompt_id") is None else str(first["prompt_id"]),
        "prompt": _pieces(_as_text(prompt), [], limit),
        "episodes": [json.loads(episode) | {"count": count} for episode, count in alike.items()],
    }


def _episode(rows: list[Sample], config: Config, tokenizer: Tokenizer | None, limit: int) -> dict[str, Any]:
    """Its messages if it has any. Otherwise, and wherever tokens were evicted, each row's completion."""
    turns = [(role, text, list[Span]()) for role, text in max((_messages(row.record) for row in rows), key=len)]
    has_messages, notes = bool(turns), []
    for number, row in enumerate(rows, 1):
        evicted = _evicted_tokens(row.record)
        label = f"row {number} of {len(rows)}" if len(rows) > 1 or has_messages else ""
        if evicted:
            ranges = ", ".join(f"{start} to {end - 1}" for start, end in evicted[:5]) + ", …" * (len(evicted) > 5)
            notes.append(f"evicted tokens {ranges}" + (f" in {label}" if label else ""))
        if evicted or not has_messages:
            turns.append((label, *_completion(row.record, evicted, tokenizer)))
    for _, text, spans in turns:
        spans += [(*ends, "repeats") for ends in analyze_repetition(text, **config.repetition.model_dump()).intervals]

    given = [values for row in rows if len(values := _given_advantages(row.record))]
    valid = given or not math.isnan(rows[0].summary.reward)
    advantages = np.concatenate(given) if given else np.array([rows[0].advantage])
    last = rows[-1].record
    return {
        "reward": _number(rows[0].summary.reward),
        "rewards": {name[7:]: _number(value) for name, value in last.items() if name.startswith("reward_")},
        "advantage": _number(advantages.mean()) if valid else None,
        "per_token": [_number(advantages.min()), _number(advantages.max())] if np.ptp(advantages) else None,
        "finish": last.get("finish_reason", "stop"),
        "tokens": sum(row.summary.tokens for row in rows),
        "notes": notes + ["repeats"] * any(mark == "repeats" for _, _, spans in turns for *_, mark in spans),
        "turns": [[role, _pieces(text, spans, limit // len(turns))] for role, text, spans in turns],
    }


def _number(value: Any) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _completion_start(record: dict[str, Any]) -> int:
    mask = record.get("loss_mask")
    return record.get("prompt_len", int(mask.argmax()) if mask is not None and mask.any() else 1)


def _given_advantages(record: dict[str, Any]) -> np.ndarray:
    """The file's own advantages at the masked-in tokens; empty if it has none."""
    if "advantages" not in record:
        return np.empty(0)
    mask = record.get("loss_mask", np.arange(len(record["input_ids"])) >= _completion_start(record))
    return np.broadcast_to(record["advantages"], len(mask))[mask.astype(bool)].astype(float)


def _evicted_tokens(record: dict[str, Any]) -> list[list[int]]:
    """[start, end) of each run of evicted tokens."""
    if not record.get("evictions"):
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
        return record["completion"], []
    ids, first = record["input_ids"], _completion_start(record)
    places = [[len(_decode(ids[first:token], tokenizer)) for token in ends] for ends in evicted]
    return _decode(ids[first:], tokenizer), [(start, end, "evicted") for start, end in places]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _messages(record: dict[str, Any]) -> list[tuple[str, str]]:
    """(role, text) for each message's reasoning, content and tool calls. What has another shape is shown as it is."""
    messages = record.get("messages") or []
    try:
        turns = []
        for message in json.loads(messages) if isinstance(messages, str) else messages:
            role = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
            if message.get("reasoning_content"):
                turns.append((f"{role} reasoning", _as_text(message["reasoning_content"])))
            if message.get("content") or not message.get("tool_calls"):
                turns.append((role, _as_text(message.get("content") or "")))
            for call in message.get("tool_calls") or ():
                function = call.get("function", call)
                turns.append((f"{role} calls", f"{function['name']}({_as_text(function.get('arguments', ''))})"))
        return turns
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        return [("messages", _as_text(messages))]


def _pieces(text: str, spans: list[Span], limit: int) -> list[list[str]]:
    """Split the text where its marks change. Beyond `limit` characters its middle is left out."""
    kept = max(limit, FEWEST_CHARACTERS) // 2
    cut = (kept, len(text) - kept) if len(text) > 2 * kept else (0, 0)
    edges = {min(edge, len(text)) for span in spans for edge in span[:2] if not cut[0] < edge < cut[1]}
    pieces = []
    for start, end in pairwise(sorted({0, len(text), *cut, *edges})):
        marks = " ".join(sorted({mark for low, high, mark in spans if low <= start < high}))
        pieces.append(
            [f"{end - start:,} characters left out", "cut"] if (start, end) == cut else [text[start:end], marks]
        )
    return pieces
