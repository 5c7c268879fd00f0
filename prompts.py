"""From a dataset to prompts: load it, turn text or chat messages into tokens, and choose each step's rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase as Tokenizer

import chat
import tables
from config import Config
from utils import UserError

CHECK_ROWS = 1000


@dataclass
class Prompt:
    id: int  # its row in the dataset
    content: str | list[dict[str, Any]]  # text or messages, as reward functions get it
    text: str  # as the model gets it
    ids: list[int]
    columns: dict[str, Any]  # the rest of its row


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
    dataset = tables.load(source, section)
    for wanted in (config.data.prompt_column, config.data.answer_column):
        alike = [name for name in dataset.column_names if name.lower() == wanted.lower()]
        if len(alike) == 1 and alike != [wanted]:
            dataset = dataset.rename_column(alike[0], wanted)
    if config.data.prompt_column not in dataset.column_names:
        title = " If that is a title, remove the lines above the header." if len(dataset.column_names) == 1 else ""
        raise UserError(
            f'{source.path} has no column "{config.data.prompt_column}". '
            f"Its columns: {', '.join(dataset.column_names)}. Set data.prompt_column.{title}"
        )
    if section == "eval" and 0 < config.eval.max_prompts < len(dataset):
        dataset = dataset.select(range(config.eval.max_prompts))
    return Prompts(source.path, dataset, config, tokenizer, context)


def reward_columns(prompts: Prompts) -> dict[str, str]:
    """The name under which reward functions get each column. The answer column is also passed as `answer`."""
    settings, names = prompts.config.data, prompts.dataset.column_names
    columns = {name: name for name in names if name != settings.prompt_column}
    if settings.answer_column in names:
        return columns | {"answer": settings.answer_column}
    if settings.answer_column != "answer":
        raise UserError(
            f'{prompts.name} has no column "{settings.answer_column}". '
            f"Its columns: {', '.join(names)}. Set data.answer_column."
        )
    return columns


def take(prompts: Prompts, indices: Sequence[int]) -> list[Prompt]:
    """Render and tokenise some rows, and refuse any that cannot be sampled from."""
    if not indices:
        return []
    config, tokenizer, columns = prompts.config, prompts.tokenizer, reward_columns(prompts)
    table = prompts.dataset[list(indices)]
    taken = []
    for place, index in enumerate(indices):
        content, text = _render(table[config.data.prompt_column][place], config, tokenizer, where(prompts, index))
        taken.append(Prompt(index, content, text, [], {key: table[name][place] for key, name in columns.items()}))

    start = _start_tokens(tokenizer)
    encoded = tokenizer([prompt.text for prompt in taken], add_special_tokens=False, verbose=False)["input_ids"]
    for prompt, ids in zip(taken, encoded, strict=True):
        # A chat template writes its own start token, and so may the author of a plain prompt.
        prompt.ids = start + ids if isinstance(prompt.content, str) and ids[: len(start)] != start else ids
        if not ids:
            raise UserError(f"{where(prompts, prompt.id)}: the prompt has no tokens. Fill it in or remove the row.")
        if prompts.context and len(prompt.ids) + config.infer.max_new_tokens > prompts.context:
            raise UserError(
                f"{where(prompts, prompt.id)}: a prompt of {len(prompt.ids)} tokens and {config.infer.max_new_tokens} "
                f"new ones exceed the model's context of {prompts.context}. Shorten it or lower infer.max_new_tokens."
            )
    return taken


def check_all(prompts: Prompts) -> None:
    """Find a bad prompt now, not hours into the run."""
    for first in range(0, len(prompts.dataset), CHECK_ROWS):
        take(prompts, range(len(prompts.dataset))[first : first + CHECK_ROWS])


def draw(prompts: Prompts, places: Sequence[int]) -> list[Prompt]:
    """One prompt for each place in the run's endless order."""
    return take(prompts, [order(len(prompts.dataset), prompts.config.seed, place, 1)[0] for place in places])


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
    """What the tokenizer puts before plain text, such as BOS. What it puts after has no place in a prompt."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: probe["special_tokens_mask"].index(0)]


def _render(value: Any, config: Config, tokenizer: Tokenizer, where: str) -> tuple[Any, str]:
    """A row's prompt as reward functions get it, and as the model gets it."""
    settings = config.data
    if not (value.strip() if isinstance(value, str) else value):
        raise UserError(f"{where}: the prompt is empty. Fill it in or remove the row.")
    if isinstance(value, str):
        if not (settings.chat or settings.system_prompt or config.chat.tools or config.chat.environment):
            return value, value
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in value):
        raise UserError(
            f'{where}: the prompt must be text or a list of {{"role", "content"}} messages, not '
            f"{json.dumps(value, default=str)[:80]}. Check data.prompt_column."
        )
    if not tokenizer.chat_template:
        raise UserError(
            f"{where} is a chat prompt, but the tokenizer has no chat template. "
            "Use an instruct model, or plain text without data.chat and data.system_prompt."
        )
    # Arrow gives every message the keys of all the others, as None, and templates test whether a key is there.
    messages = [{key: item for key, item in message.items() if item is not None} for message in value]
    if settings.system_prompt and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": settings.system_prompt})
    return messages, chat.render(messages, tokenizer, config, where)
