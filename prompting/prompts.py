"""From a dataset to prompts: load it, turn text or chat messages into tokens, and choose each step's rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase as Tokenizer

from config import Config
from prompting import chat, tables
from support.utils import UserError, log

CHECK_ROWS, CHECK_BYTES = 10_000, 10_000_000  # the most that is tokenised before a run
STAND_INS = 10_000  # rows to try in place of a skipped one
NOT_A_PROMPT = "the prompt must be text or {}. Check data.prompt_column, and give each prompt its own row."
VERL_ANSWER = "reward_model.ground_truth"
FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^\W\d][\w .-]*)\}")  # {{text}} or {column}
Content = str | list[dict[str, Any]]


@dataclass
class Prompt:
    id: int  # its row in the dataset
    content: Content  # text or messages, as reward functions get it
    text: str  # as the model gets it
    ids: list[int]
    columns: dict[str, Any]  # the rest of its row, and its text as `rendered_prompt`


@dataclass
class Prompts:
    """A dataset, and all it takes to turn its rows into prompts."""

    name: str
    dataset: Dataset
    config: Config
    tokenizer: Tokenizer
    context: int | None


def load(config: Config, section: str, tokenizer: Tokenizer, context: int | None) -> Prompts:
    """The prompts of the "data" or the "eval" section."""
    source = config.data if section == "data" else config.eval
    dataset = tables.load(source, section, _fields(config))
    if section == "eval" and 0 < config.eval.max_prompts < len(dataset):
        dataset = dataset.select(range(config.eval.max_prompts))
    prompts = Prompts(source.path, dataset, config, tokenizer, context)
    for name in _fields(config):
        if not _find(prompts, name):
            template = f"Fix data.prompt_template, where {{{{{name}}}}} gives the text {{{name}}}."
            raise _no_column(prompts, name, template if config.data.prompt_template else "Set data.prompt_column.")
    return prompts


def reward_columns(prompts: Prompts) -> dict[str, str]:
    """The name under which reward functions get each column. The answer column is also passed as `answer`."""
    settings = prompts.config.data
    prompt = None if settings.prompt_template else _find(prompts, settings.prompt_column)
    answer = _find(prompts, settings.answer_column)
    if not answer and settings.answer_column != "answer":
        raise _no_column(prompts, settings.answer_column, "Set data.answer_column.")
    columns = {name: name for name in prompts.dataset.column_names if name not in (prompt, answer)}
    if answer:
        return columns | {settings.answer_column: answer, "answer": answer}
    return columns | ({"answer": VERL_ANSWER} if _find(prompts, VERL_ANSWER) else {})


def take(prompts: Prompts, indices: Sequence[int]) -> list[Prompt]:
    """Render and tokenise some rows. Those that cannot be sampled from are refused, or left out."""
    taken = _tokenise(prompts, indices)
    empty = [prompt.id for prompt in taken if not prompt.ids]
    long = [prompt for prompt in taken if _too_long(prompts, prompt)]
    if (empty or long) and prompts.config.data.bad_prompts == "refuse":
        raise _refusal(prompts, empty, long)
    return [prompt for prompt in taken if prompt.ids and not _too_long(prompts, prompt)]


def check_all(prompts: Prompts) -> None:
    """Find bad prompts now, not hours into the run. All are read, which is cheap, and the longest are tokenised."""
    sizes = np.zeros(len(prompts.dataset), np.int32)
    answer, unanswered = reward_columns(prompts).get("answer"), np.zeros(len(sizes), bool)
    for first in range(0, len(sizes), 1000):
        table = prompts.dataset[first : first + 1000]
        sizes[first : first + 1000] = list(map(_size, _contents(prompts, table, range(first, first + 1000))))
        unanswered[first : first + 1000] = list(map(_blank, _column(table, answer))) if answer else False
    if unanswered.any():
        log(f"{prompts.name} has rows with no answer: {unanswered.sum():,}; first at row {unanswered.argmax() + 1}.")
    empty, long = np.flatnonzero(sizes == 0).tolist(), []
    longest = np.argsort(-sizes, kind="stable")[: min(CHECK_ROWS, len(sizes) - len(empty))]
    longest = longest[np.cumsum(sizes[longest]) - sizes[longest] < CHECK_BYTES].tolist()
    whole = len(longest) + len(empty) == len(sizes)
    for first in range(0, len(longest), 100):
        taken = _tokenise(prompts, longest[first : first + 100])
        empty += [prompt.id for prompt in taken if not prompt.ids]
        long += [prompt for prompt in taken if _too_long(prompts, prompt)]
        if len(taken[-1].text.encode()) < _room(prompts):  # a token is at least a byte, so the rest fit too
            whole = True
            break
    if not whole:
        log(f"{prompts.name}: only the {len(longest):,} longest prompts were checked for length. More may be too long.")
    if len(empty) + len(long) == len(sizes):
        raise UserError(f"{_tally(prompts, empty, long)} No prompt is left. Fix them, or lower infer.max_new_tokens.")
    if (empty or long) and prompts.config.data.bad_prompts == "refuse":
        raise _refusal(prompts, empty, long)
    if empty or long:
        log(f"{_tally(prompts, empty, long)} They are skipped.")


def draw(prompts: Prompts, places: Sequence[int]) -> list[Prompt]:
    """One prompt for each place in the run's endless order. It depends on the seed and the place alone."""
    rows = [order(len(prompts.dataset), prompts.config.seed, place, 1)[0] for place in places]
    usable = {prompt.id: prompt for prompt in take(prompts, rows)}
    return [usable.get(row) or _stand_in(prompts, place) for row, place in zip(rows, places, strict=True)]


def order(count: int, seed: int, step: int, per_step: int) -> list[int]:
    """The rows of a step. Each epoch is a fresh shuffle, so they follow from the seed and the step alone."""
    places = range(step * per_step, (step + 1) * per_step)
    return [int(_shuffle(count, seed, place // count)[place % count]) for place in places]


def where(prompts: Prompts, index: int) -> str:
    return f"{prompts.name}, row {index + 1}"


@lru_cache(maxsize=1)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _start_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before any text, such as BOS. What it puts after has no place in a prompt."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: probe["special_tokens_mask"].index(0)]


def _stand_in(prompts: Prompts, place: int) -> Prompt:
    """A random usable prompt, for a place whose own is skipped."""
    count = len(prompts.dataset)
    rows = np.random.default_rng([prompts.config.seed, place, 1]).choice(count, min(count, STAND_INS), replace=False)
    for row in rows.tolist():
        if usable := take(prompts, [row]):
            return usable[0]
    raise UserError(f"{prompts.name}: all {len(rows):,} prompts tried are empty or too long. Check the data.")


def _room(prompts: Prompts) -> float:
    return prompts.context - prompts.config.infer.max_new_tokens if prompts.context else np.inf


def _too_long(prompts: Prompts, prompt: Prompt) -> bool:
    return len(prompt.ids) > max(0, _room(prompts))


def _tally(prompts: Prompts, empty: list[int], long: list[Prompt]) -> str:
    first = min(empty + [prompt.id for prompt in long]) + 1
    tally = f"{prompts.name} has bad prompts: {len(empty):,} empty, {len(long):,} too long; first at row {first}."
    if not long:
        return tally
    limit = "chat.max_tokens" if prompts.context == prompts.config.chat.max_tokens else "the model's context"
    worst = max(long, key=lambda prompt: len(prompt.ids))
    return (
        f"{tally} The longest is row {worst.id + 1}: a prompt of {len(worst.ids)} tokens and "
        f"{prompts.config.infer.max_new_tokens} new ones exceed {limit} of {prompts.context}."
    )


def _refusal(prompts: Prompts, empty: list[int], long: list[Prompt]) -> UserError:
    lower = " lower infer.max_new_tokens," if long else ""
    return UserError(f'{_tally(prompts, empty, long)} Fix them,{lower} or set data.bad_prompts = "skip".')


def _fields(config: Config) -> list[str]:
    """The columns that a prompt is made of."""
    fields = [name for _, name in FIELD.findall(config.data.prompt_template) if name]
    if config.data.prompt_template and not fields:
        raise UserError("data.prompt_template names no column, so all prompts would be equal. Add one as {column}.")
    return fields or [config.data.prompt_column]


def _find(prompts: Prompts, wanted: str) -> str | None:
    """The dataset's name for a column, in any letter case. "a.b" may be a key of the dicts in column a."""
    names = prompts.dataset.column_names
    alike = [wanted] if wanted in names else [name for name in names if name.strip().lower() == wanted.lower()]
    if len(alike) == 1:
        return alike[0]
    column, _, key = wanted.partition(".")
    inner = prompts.dataset[0][column] if column in names else None
    return wanted if isinstance(inner, dict) and key in inner else None


def _no_column(prompts: Prompts, name: str, way_out: str) -> UserError:
    names = ", ".join(prompts.dataset.column_names)
    return UserError(f'{prompts.name} has no column "{name}". Its columns: {names}. {way_out}')


def _column(table: dict[str, list[Any]], name: str) -> list[Any]:
    column, _, key = name.partition(".")
    return table[name] if name in table else [(inner or {}).get(key) for inner in table[column]]


def _contents(prompts: Prompts, table: dict[str, list[Any]], indices: Sequence[int]) -> list[Content]:
    """Each row's text or messages, through data.prompt_template. "" if it is empty."""
    settings = prompts.config.data
    columns = {name: _column(table, _find(prompts, name) or name) for name in _fields(prompts.config)}
    contents: list[Content] = []
    for index, *values in zip(indices, *columns.values(), strict=False):
        row = dict(zip(columns, values, strict=True))
        cell = row.get(settings.prompt_column)
        if isinstance(cell, list) or not (isinstance(cell, str | None) or settings.prompt_template):
            cell = chat.checked(cell, prompts.tokenizer, where(prompts, index), NOT_A_PROMPT)
            row[settings.prompt_column] = cell
        if _says_nothing(cell) if settings.prompt_column in row else all(map(_blank, values)):
            contents.append("")
        else:
            contents.append(_fill(settings.prompt_template, row, settings.prompt_column))
    return contents


def _fill(template: str, row: dict[str, Any], prompt_column: str) -> Any:
    """Values go in in one pass, so their own braces stay text. Of messages, the user's last is rewritten."""
    cell = row.get(prompt_column)
    if not template:
        return cell
    if not isinstance(cell, list):
        return FIELD.sub(lambda field: field[1] or ("" if row[field[2]] is None else str(row[field[2]])), template)
    last = max((place for place, message in enumerate(cell) if message["role"] == "user"), default=0)
    text = _fill(template, row | {prompt_column: _words(cell[last])}, prompt_column)
    return [*cell[:last], cell[last] | {"content": text}, *cell[last + 1 :]]


def _words(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    return "" if content is None else str(content)


def _blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None


def _says_nothing(content: Any) -> bool:
    if not isinstance(content, list):
        return _blank(content)
    asked = [message for message in content if message["role"] == "user"] or content
    return all(_blank(_words(message)) for message in asked)


def _size(content: Content) -> int:
    """In bytes, which follow tokens more closely than characters do. A message's frame takes about 16."""
    text = content if isinstance(content, str) else "".join(" " * 16 + _words(message) for message in content)
    return len(text.encode(errors="replace"))


def _tokenise(prompts: Prompts, indices: Sequence[int]) -> list[Prompt]:
    """A prompt for each row. An empty one has no ids."""
    if not indices:
        return []
    table = prompts.dataset[list(indices)]
    columns = {key: _column(table, name) for key, name in reward_columns(prompts).items()}
    taken = [
        Prompt(index, *_render(prompts, content, index), [], {key: values[place] for key, values in columns.items()})
        for place, (index, content) in enumerate(zip(indices, _contents(prompts, table, indices), strict=True))
    ]
    start = _start_tokens(prompts.tokenizer)
    encoded = prompts.tokenizer([prompt.text for prompt in taken], add_special_tokens=False, verbose=False)
    for prompt, ids in zip(taken, encoded["input_ids"], strict=True):
        # A chat template writes its own start token, and so may the author of a text prompt.
        prompt.ids = start + ids if ids and isinstance(prompt.content, str) and ids[: len(start)] != start else ids
        prompt.columns["rendered_prompt"] = prompt.text
    return taken


def _render(prompts: Prompts, content: Content, index: int) -> tuple[Content, str]:
    """A row's prompt as reward functions get it, and as the model gets it."""
    config, settings = prompts.config, prompts.config.data
    if isinstance(content, str):
        if not (content and (settings.chat or settings.system_prompt or config.chat.tools or config.chat.environment)):
            return content, content
        content = [{"role": "user", "content": content}]
    if not prompts.tokenizer.chat_template:
        raise UserError(
            f"{where(prompts, index)} is a chat prompt, but the tokenizer has no chat template. "
            "Use an instruct model, or text without data.chat and data.system_prompt."
        )
    if settings.system_prompt and content[0]["role"] != "system":
        content = [{"role": "system", "content": settings.system_prompt}, *content]
    return content, chat.render(content, prompts.tokenizer, config, where(prompts, index))
