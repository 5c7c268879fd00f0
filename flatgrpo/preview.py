"""Look at a task before it runs: measure its prompts, and for `run.py --check` show one group and warn about it."""

import json
from contextlib import suppress
from itertools import groupby
from typing import Any

from flatgrpo import images, memory, rollouts
from flatgrpo.chat import supervised
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.model import vision
from flatgrpo.prompts.curriculum import Curriculum
from flatgrpo.prompts.source import Source
from flatgrpo.rollouts import Sample
from flatgrpo.task import Task

MEASURED_PROMPTS = 32  # of each source


def check_task(config: Config) -> tuple[str, list[int]]:
    """Refuse whatever is wrong with the data or the user's files. Returns the data's digest and `prompt_lengths`."""
    task = Task(config)
    return Curriculum(config, task.train).digest, prompt_lengths(task)


def prompt_lengths(task: Task) -> list[int]:
    """The lengths of some prompts from all over the data, for the memory estimate."""
    lengths = []
    for source in task.train:
        rows = range(0, len(source), -(-len(source) // MEASURED_PROMPTS))
        with suppress(UserError):  # a bad row is refused when its turn comes
            if source.has_conversations:
                for row in rows:
                    lengths += [len(x.input_ids) for x in supervised.samples(source, row, task.config.infer.stop)]
            else:
                lengths += [len(prompt.ids) for prompt in source.take(rows)]
    return lengths


def show_memory(task: Task) -> None:
    log(memory.report(task.config, prompt_lengths(task)) + "\n")


def show(samples: list[Sample], source: Source, task: Task) -> None:
    """Print a group's prompt, each episode with its rewards, and warnings about what would waste the run."""
    if not samples:
        raise UserError("The first conversation is skipped, so there is nothing to show. Try another --seed.")
    first = samples[0]
    if source.name:
        log(f'\nSource "{source.name}"')
    log(f"Prompt, as the model gets it ({source.where(first.extra['prompt_id'])}, {first.prompt_len} tokens):")
    log(_prompt(first, task))

    episodes = []  # an episode whose history was rewritten has several rows, which share its scores
    for number, (_, rows) in enumerate(groupby(samples, lambda sample: sample.episode_id), 1):
        episodes.append(_show_episode(number, list(rows)))
    log("\n" + ("\n".join(f"Warning: {text}" for text in _warnings(episodes, task)) or "No warnings."))


def _prompt(sample: Sample, task: Task) -> str:
    """A run of an image's placeholders is shown as one, with their number."""
    ids, decode = sample.input_ids[: sample.prompt_len].tolist(), task.tokenizer.decode
    if not sample.image_files:
        return str(decode(ids))
    model, text = task.config.model, ""
    placeholder = vision.load_processor(model.name, model.processor_kwargs).placeholder
    for is_image, tokens in groupby(ids, lambda token: token == placeholder):
        run = list(tokens)
        text += f"[{decode(run[:1])} x {len(run)}]" if is_image else str(decode(run))
    sizes = ", ".join("{} x {}".format(*images.decoded(file).size) for file in sample.image_files)
    return f"{text}\n\nImages: {sizes} pixels, in {ids.count(placeholder)} tokens."


def _show_episode(number: int, rows: list[Sample]) -> dict[str, Any]:
    """Print its rewards, its metrics and its text. Returns the columns of its last row."""
    last = rows[-1]
    columns = last.columns()
    title = f"\nCompletion {number}: "
    each = [f"{name[7:]} {_shown(value)}" for name, value in last.extra.items() if name.startswith("reward_")]
    if each:  # a supervised conversation has no reward
        title += f"reward {_shown(last.reward)} ({', '.join(each)}); "
    log(f"{title}{sum(sum(row.loss_mask) for row in rows)} tokens, ended by {last.finish_reason or 'stop'}")

    for name, value in last.extra.items():
        if rollouts.is_metric(name) or name.startswith("text/"):
            log(f"  {name}: {_shown(value)}")
    if last.scores_by_token:
        by_turn = [sum(row.scores_by_token[turn]) for row in rows for turn in row.turns()]
        log(f"  scores by turn: {', '.join(map(_shown, by_turn))}")
    if "scoring_error" in columns:
        log(f"  not scored: {_shown(columns['scoring_error'])}")

    if "messages" not in columns:
        log(columns["completion"])
    for message in json.loads(columns.get("messages", "[]")):
        log(f"[{message['role']}] {message.get('content') or ''}{message.get('tool_calls') or ''}")
    return columns


def _shown(value: float | str | None) -> str:
    return f"{value!s:.1000}" if isinstance(value, str | None) else f"{value:.4g}"


def _warnings(episodes: list[dict[str, Any]], task: Task) -> list[str]:
    warnings, count = [], len(episodes)
    rewards = {episode.get("reward") for episode in episodes} - {None}
    if len(rewards) == 1:
        lesson = "only by where the scores lie" if any("scores_by_token" in x for x in episodes) else "nothing"
        warnings.append(
            f"all rewards are equal ({rewards.pop():g}), so this group teaches {lesson}. If other values of --seed "
            "give the same, check the reward, or use prompts that the model solves some of the time."
        )
    failed = sum("scoring_error" in episode for episode in episodes)
    if failed:
        warnings.append(f"{failed} of {count} completions could not be scored. See why above.")
    for reward in task.rewards:
        values = {episode.get(f"reward_{reward.name}") for episode in episodes}
        if values == {None} and failed < count and not task.config.data.messages_column:
            warnings.append(f"{reward.name} gave None to every completion. Check that it can read this row's answer.")
    cut = sum(episode.get("finish_reason") in ("length", "turns") for episode in episodes)
    if cut > count / 2:
        warnings.append(
            f"{cut} of {count} completions were cut off. If they should end by themselves, raise "
            f"infer.max_new_tokens ({task.config.infer.max_new_tokens}), or chat.max_turns for those ended by turns."
        )
    prompt_ids = episodes[0]["input_ids"][: episodes[0]["prompt_len"]].tolist()
    if prompt_ids[:2] == [task.tokenizer.bos_token_id] * 2:
        warnings.append(
            f"the prompt starts with two BOS tokens ({task.tokenizer.bos_token}). Remove one from the data, "
            "data.prompt_template or the chat template."
        )
    return warnings
