"""Supervised warm-up: the conversations of `data.messages_column` as rows, as if the model had written them."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from config import Config
from prompting import chat, prompts, tables, transcript
from prompting.prompts import Prompts
from prompting.toolcalls import Message
from prompting.transcript import Transcript
from support.utils import UserError, log


def load(config: Config, tokenizer: Tokenizer, max_tokens: int | None, check: bool) -> Prompts:
    dataset, column = tables.load(config.data, "data"), config.data.messages_column
    if column not in dataset.column_names:
        raise UserError(
            f'{config.data.path} has no column "{column}". '
            f"Its columns: {', '.join(dataset.column_names)}. Set data.messages_column."
        )
    source = Prompts(config.data.path, dataset, config, tokenizer, max_tokens)
    skipped = [index + 1 for index in range(len(dataset)) if check and not take(source, index)]  # now, not hours in
    if len(skipped) == len(dataset):
        raise UserError(f'{source.name} has no usable conversation. Set data.bad_prompts to "refuse" to see why.')
    if skipped:
        log(f"{source.name}: skipping {len(skipped)} empty or over-long conversations, the first in row {skipped[0]}.")
    return source


def records(source: Prompts, step: int, group_ids: list[int]) -> list[dict[str, Any]]:
    """Some groups of a step in the rollout format. Each is one conversation."""
    chosen = prompts.order(len(source.dataset), source.config.seed, step, source.config.infer.prompts_per_step)
    common = {"temperature": 1.0, "advantages": 0.0}
    return [row | common | {"group_id": i, "episode_id": i} for i in group_ids for row in take(source, chosen[i])]


def take(source: Prompts, index: int) -> list[dict[str, Any]]:
    """One conversation's rows: none if it is empty or too long and `data.bad_prompts` skips it."""
    config, tokenizer, where = source.config, source.tokenizer, prompts.where(source, index)
    messages = _messages(source.dataset[index][config.data.messages_column], tokenizer, config, where)
    turns = [i for i, message in enumerate(messages) if i > 0 and message["role"] == "assistant"]
    rows: list[Transcript] = []
    for turn in turns:
        if messages[turn - 1]["role"] == "assistant":
            raise UserError(f"{where}: messages {turn} and {turn + 1} are both the assistant's. Join them.")
        context, text = chat.render_turn(messages[: turn + 1], tokenizer, config, where)
        if messages[turn].get("tool_calls") and "tool_calls" not in str(tokenizer.chat_template):
            raise UserError(f"{where}: the chat template leaves out tool_calls. Set chat.template to another.")
        text = _ended(text, tokenizer, config.infer.stop)
        transcript.move_on(rows, context, tokenizer, limit=None)
        transcript.append(rows[-1], text, transcript.encode_after(context, text, tokenizer), trained=True)
        rows[-1].turns.append(text)

    longest = max((len(row.ids) for row in rows), default=0)
    if not rows or longest > (source.context or longest):
        if config.data.bad_prompts == "skip":
            return []
        problem = f"{longest} tokens exceed the limit of {source.context}" if rows else "the assistant never replies"
        raise UserError(f'{where}: {problem}. Fix or remove the row, or set data.bad_prompts to "skip".')
    common = {"prompt_id": index, "messages": json.dumps(messages[turns[0] :], default=str)}
    return [transcript.columns(row) | common for row in rows]


def _messages(value: Any, tokenizer: Tokenizer, config: Config, where: str) -> list[Message]:
    if isinstance(value, str):  # as a CSV file holds it
        try:
            value = json.loads(value or "[]")
        except ValueError:
            value = value[:80]
    else:
        value = _without_nulls(value or [])
    given = chat.checked(value, tokenizer, where, "a conversation must be {}. Check data.messages_column.")
    messages = [message | {"content": message.get("content") or ""} for message in given]
    if config.data.system_prompt and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.data.system_prompt})
    return messages


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys of all the others as None, and every call the arguments of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _ended(text: str, tokenizer: Tokenizer, stop: list[str]) -> str:
    """A turn up to where sampling would stop. If the template writes no end of turn, the model still needs one."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    ends = (*special, *tokenizer.all_special_tokens, *stop)
    if text.rstrip().endswith(ends):
        return text.rstrip()
    return text if text.endswith(ends) else text + (tokenizer.eos_token or "")
