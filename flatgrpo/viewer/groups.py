"""One step's rollouts as run.html shows them: groups of episodes, with the trainer's advantages and marked text.

A text goes to the page as a list of [characters, marks]. The marks are "evicted", "repeats", and "cut" for a notice
in place of what is left out.
"""

import base64
import io
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sized
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from flatgrpo import compaction, images, rollouts
from flatgrpo.chat.reasoning import REASONING_KEYS
from flatgrpo.config import Config
from flatgrpo.repeats import analyze_repetition
from flatgrpo.rollouts import Sample

FEWEST_CHARACTERS = 80  # of a text, however little room there is
THUMBNAIL_SIDES = (320, 160, 64)  # in pixels; the largest that there is room for

Rows = list[Sample]  # those of one episode
Span = tuple[int, int, str]  # start, end, mark


def embed(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair has no UTF-8, only a JSON escape


def by_group(samples: list[Sample]) -> list[list[Rows]]:
    """Each group's episodes, in the order of group_id. Rows that have none are grouped by their prompt."""
    groups: dict[Hashable, dict[Hashable, Rows]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        key = (sample.prompt_ids.tobytes(), sample.image_files) if sample.group_id is None else sample.group_id
        groups[key][sample.episode].append(sample)
    return [list(groups[key].values()) for key in sorted(groups, key=lambda x: x if isinstance(x, int) else math.inf)]


class GroupView:
    def __init__(self, run: Path, config: Config) -> None:
        """The tokenizer comes from the run's weights, the model's folder or the hub cache. Nothing is downloaded."""
        from huggingface_hub import try_to_load_from_cache  # not at the top: in a notebook, its import prints a warning

        self.config, self.tokenizer = config, None
        for place in (run / "final", run / "weights" / "latest", Path(config.model.name).expanduser(), None):
            with suppress(Exception):  # tokenizers raises nothing narrower
                path = (
                    place / "tokenizer.json" if place else try_to_load_from_cache(config.model.name, "tokenizer.json")
                )
                self.tokenizer = Tokenizer.from_file(str(path))
                break

    def groups(self, samples: list[Sample], room: int) -> dict[str, Any]:
        """As many whole groups as fit in `room` bytes, and at least one."""
        groups, shown, used = by_group(samples), list[dict[str, Any]](), 0
        for episodes in groups:
            limit = room // (len(episodes) + 1)  # characters for each episode, and for the prompt
            while True:
                group = self._group(episodes, limit)
                size, limit = len(embed(group).encode()), limit // 2
                if size <= room or limit < FEWEST_CHARACTERS:
                    break
            used += size
            if shown and used > room:
                break
            shown.append(group)
        return {"groups": shown, "total": len(groups)}

    def _group(self, episodes: list[Rows], limit: int) -> dict[str, Any]:
        first = episodes[0][0]
        extra = first.extra
        prompt = extra["prompt"] if "prompt" in extra else self._decode(first.input_ids[: _completion_start(first)])
        alike = Counter(json.dumps(self._episode(rows, limit)) for rows in episodes)
        files = dict.fromkeys(file for rows in episodes for row in rows for file in row.image_files)
        for side in THUMBNAIL_SIDES:
            thumbnails = [_thumbnail(file, side, self.config.data.max_image_pixels) for file in files]
            if sum(len(image.get("jpeg", "")) for image in thumbnails) <= limit:
                break
        return {
            "id": None if first.group_id is None else str(first.group_id),
            "prompt_id": str(extra["prompt_id"]) if "prompt_id" in extra else None,
            "source": _as_text(extra.get("source", ""))[:FEWEST_CHARACTERS],
            "prompt": marked(_as_text(prompt), [], limit),
            "answer": marked(_as_text(extra["answer"]), [], limit) if "answer" in extra else None,
            "episodes": [json.loads(episode) | {"count": count} for episode, count in alike.items()],
        } | _without_empty(images=thumbnails)

    def _episode(self, rows: Rows, limit: int) -> dict[str, Any]:
        last = rows[-1]
        turns, notes = self._turns(rows)
        if last.terms and last.advantages is not None:
            notes += _term_notes(rows)
        elif self.config.loss.mask_truncated and any(row.finish_reason == "length" for row in rows):
            notes.append("masked out of the loss")
        if "scoring_error" in last.extra:
            notes.append("not scored: " + _as_text(last.extra["scoring_error"])[-300:])
        if any(mark == "repeats" for _, _, spans in turns for *_, mark in spans):
            notes.append("repeats")

        metrics = {name: _number(value) for name, value in last.episode_metrics().items()}
        texts = {name.removeprefix("text/"): x for name, x in last.extra.items() if name.startswith("text/")}
        advantages = np.concatenate([_advantages(row) for row in rows])
        by_turn = []  # with process rewards, each turn's score and mean advantage
        for row in rows:
            if row.scores_by_token is not None and row.advantages is not None:
                by_token = np.broadcast_to(row.advantages, len(row.input_ids))
                by_turn += [[_number(row.scores_by_token[t].sum()), _number(by_token[t].mean())] for t in row.turns()]
        return {
            "reward": _number(rows[0].reward),
            "rewards": {name.removeprefix("reward_"): x for name, x in metrics.items() if name.startswith("reward_")},
            "advantage": _number(advantages.mean()) if len(advantages) else None,
            "per_token": [_number(advantages.min()), _number(advantages.max())] if len(set(advantages)) > 1 else None,
            "finish": last.finish_reason or "stop",
            "tokens": _tokens(rows),
            "notes": notes,
            "turns": [[role, marked(text, spans, limit // len(turns))] for role, text, spans in turns],
        } | _without_empty(
            figures=[
                [n.removeprefix("extra/"), x] for n, x in metrics.items() if not n.startswith(("reward_", "metric/"))
            ],
            texts=[[name, marked(_as_text(text), [], limit // len(texts))] for name, text in texts.items()],
            by_turn=by_turn,
            role=last.role,
        )

    def _turns(self, rows: Rows) -> tuple[list[tuple[str, str, list[Span]]], list[str]]:
        """An episode's (role, text, marked spans), and notes on its evictions.

        These are its calls or messages. Without those, and wherever tokens were evicted, each row's completion.
        """
        messages = max((_messages(row.extra.get("messages", [])) for row in rows), key=len)
        messages = _calls(rows[0].extra.get("calls")) or messages
        turns, notes = [(role, text, list[Span]()) for role, text in messages], []
        for number, row in enumerate(rows, 1):
            expiry = row.expiry()
            evicted = [] if expiry is None else rollouts.turns(expiry < compaction.NEVER)
            label = f"row {number} of {len(rows)}" if len(rows) > 1 or messages else ""
            if evicted:
                ranges = [f"{run.start} to {run.stop - 1}" for run in evicted]
                ranges[5:] = ["…"] if ranges[5:] else []
                notes.append(f"evicted tokens {', '.join(ranges)}" + (f" in {label}" if label else ""))
            if evicted or not messages:
                turns.append((label, *self._completion(row, evicted)))
        for _, text, spans in turns:
            spans += [(*ends, "repeats") for ends in analyze_repetition(text, **dict(self.config.repetition)).intervals]
        return turns, notes

    def _completion(self, row: Sample, evicted: list[slice]) -> tuple[str, list[Span]]:
        """The text after the prompt, and where the evicted tokens lie in it. Placing them needs a tokenizer."""
        if "completion" in row.extra and not (evicted and self.tokenizer):
            return _as_text(row.extra["completion"]), []
        start = _completion_start(row)

        def text(end: int | None) -> str:
            return self._decode(row.input_ids[start:end])

        return text(None), [(len(text(run.start)), len(text(run.stop)), "evicted") for run in evicted]

    def _decode(self, ids: np.ndarray) -> str:
        return self.tokenizer.decode(ids.tolist()) if self.tokenizer else "".join(f"[{token}]" for token in ids)


@lru_cache(maxsize=64)
def _thumbnail(file: bytes, side: int, max_pixels: int) -> dict[str, str]:
    """Encoded anew, so that nothing of the run's file but its pixels reaches the browser."""
    try:
        images.pixels(file, max_pixels, decode=True)
    except images.BadImage as error:
        return {"note": f"This prompt {error}."}
    image, small = images.decoded(file), io.BytesIO()
    note = f"{image.width} x {image.height} pixels"
    image.thumbnail((side, side))
    image.info.clear()
    image.save(small, "JPEG", quality=75)
    return {"note": note, "jpeg": base64.b64encode(small.getvalue()).decode()}


def _term_notes(rows: Rows) -> list[str]:
    """What each loss term took of an episode. The usual case, one term weighted by the advantage, needs no note."""
    taken = {}  # by term: its tokens, and their mean weight
    for name in rows[-1].terms:
        tokens = sum(row.terms[name][0] for row in rows)
        if tokens:
            taken[name] = tokens, sum(row.terms[name][0] * (row.terms[name][1] or 0) for row in rows) / tokens
    if not taken:
        return ["masked out of the loss"]
    if len(rows[-1].terms) == 1:
        [(tokens, weight)] = taken.values()
        advantage = sum(_advantages(row).mean() * _tokens([row]) for row in rows if len(_advantages(row))) / tokens
        if tokens == _tokens(rows) and np.isclose(advantage, weight, atol=1e-6):
            return []
    return [f"{name}: weight {weight:.3g} on {tokens} tokens" for name, (tokens, weight) in taken.items()]


def _without_empty(**lists: Sized | None) -> dict[str, Any]:
    return {name: values for name, values in lists.items() if values}


def _number(value: Any) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


def _tokens(rows: Rows) -> int:
    return sum(int(row.loss_mask.sum()) for row in rows)


def _completion_start(row: Sample) -> int:
    return row.prompt_len or max(1, int(row.loss_mask.argmax()))


def _advantages(row: Sample) -> np.ndarray:
    """The row's one advantage, or those of its masked-in tokens, or none."""
    if row.advantages is None:
        return np.empty(0)
    values = np.asarray(row.advantages, float)
    return values[row.loss_mask] if values.ndim else values[None]


def _as_text(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _calls(calls: Any) -> list[tuple[str, str]]:
    """(title, text) for what each call of an agent read and wrote. A column of the user's by that name gives none."""
    turns = []
    try:
        for number, call in enumerate(json.loads(calls), 1):
            turns.append((f"context of {rollouts.call_title(number, call)}", _as_text(call["read"])))
            turns.append((f"{call['model'] or 'the model'} wrote", _as_text(call["wrote"])))
    except (ValueError, TypeError, KeyError):
        return []
    return turns


def _messages(messages: Any) -> list[tuple[str, str]]:
    """(role, text) for each message's reasoning, content and tool calls. What has another shape is shown as it is."""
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


def marked(text: str, spans: list[Span], limit: int) -> list[list[str]]:
    """Split the text where its marks change. Beyond `limit` characters its middle is left out."""
    kept = max(limit, FEWEST_CHARACTERS) // 2
    cut = (kept, len(text) - kept) if len(text) > 2 * kept else (0, 0)
    edges = {min(edge, len(text)) for span in spans for edge in span[:2] if not cut[0] < edge < cut[1]}
    found = []
    for start, end in pairwise(sorted({0, len(text), *cut, *edges})):
        if (start, end) == cut:
            found.append([f"{end - start:,} characters left out", "cut"])
        else:
            found.append(
                [text[start:end], " ".join(sorted({mark for low, high, mark in spans if low <= start < high}))]
            )
    return found
