"""For `run.py CONFIG --check`: show the memory and one group's rows, and warn about what would waste the run."""

import json
from contextlib import suppress
from itertools import groupby
from typing import Any

from flatgrpo import images, rollouts
from flatgrpo.chat import supervised
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.memory import facts, plan
from flatgrpo.memory.estimate import Job
from flatgrpo.memory.facts import Facts
from flatgrpo.model import processors
from flatgrpo.prompts import sources as prompts
from flatgrpo.task import Task

MEASURED_PROMPTS = 32  # of each source


def survey(task: Task | None, config: Config) -> Facts:
    """The free memory, and the lengths of some prompts from all over the data."""
    lengths: list[int] = []
    for source in ([*task.mix.values()] or [task.train]) if task else ():
        rows = range(0, len(source.dataset), -(-len(source.dataset) // MEASURED_PROMPTS))
        with suppress(UserError):  # a bad row is refused when its turn comes
            if config.data.messages_column:
                lengths += [len(row["input_ids"]) for index in rows for row in supervised.take(source, index)]
            else:
                lengths += [len(prompt.ids) for prompt in prompts.take(source, rows)]
    return facts.before_start(config, lengths)


def show_memory(task: Task, config: Config) -> None:
    log(plan.report(Job(config, survey(task, config))) + "\n")


def show(rows: list[dict[str, Any]], task: Task, config: Config) -> None:
    if not rows:
        raise UserError("The first conversation is skipped, so there is nothing to show. Try another --seed.")
    first = rows[0]
    source = prompts.where(task.mix.get(first.get("source", ""), task.train), first["prompt_id"])
    log(f"Prompt, as the model gets it ({source}, {first['prompt_len']} tokens):")
    log(_prompt(first, task, config))

    # An episode whose history is rewritten has several rows. Its last tells how it ended.
    samples = list({row["episode_id"]: row for row in rows}.values())
    for number, sample in enumerate(samples, 1):
        own = [row for row in rows if row["episode_id"] == sample["episode_id"]]
        ending = f"{sum(sum(row['loss_mask']) for row in own)} tokens, ended by {sample.get('finish_reason', 'stop')}"
        log(f"\nCompletion {number}: {_rewards(sample)}{ending}\n{_details(own)}{_text(sample)}")
    log("\n" + ("\n".join(f"Warning: {text}" for text in warnings(samples, task, config)) or "No warnings."))


def warnings(samples: list[dict[str, Any]], task: Task, config: Config) -> list[str]:
    found = []
    scored = [sample["reward"] for sample in samples if sample.get("reward") is not None]
    if len(set(scored)) == 1:
        lesson = "only by where the scores lie" if any("scores_by_token" in x for x in samples) else "nothing"
        found.append(
            f"all rewards are equal ({scored[0]:g}), so this group teaches {lesson}. If other values of --seed give "
            "the same, check the reward, or use prompts that the model solves some of the time."
        )
    sound = [sample for sample in samples if "scoring_error" not in sample]
    if len(sound) < len(samples):
        found.append(f"{len(samples) - len(sound)} of {len(samples)} completions could not be scored. See why above.")
    for reward in task.rewards:
        if sound and all(sample.get(f"reward_{reward.name}", 0) is None for sample in samples):
            found.append(f"{reward.name} gave None to every completion. Check that it can read this row's answer.")
    cut = sum(sample.get("finish_reason", "stop") in ("length", "turns") for sample in samples)
    if cut > len(samples) / 2:
        found.append(
            f"{cut} of {len(samples)} completions were cut off. If they should end by themselves, raise "
            f"infer.max_new_tokens ({config.infer.max_new_tokens}), or chat.max_turns for those ended by turns."
        )
    prompt = samples[0]["input_ids"][: samples[0]["prompt_len"]]
    start = task.tokenizer.bos_token_id
    if prompt[:2] == [start, start]:
        found.append(
            f"the prompt starts with two BOS tokens ({task.tokenizer.bos_token}). Remove one from the data, "
            "data.prompt_template or the chat template."
        )
    return found


def _prompt(row: dict[str, Any], task: Task, config: Config) -> str:
    """A run of an image's placeholders is shown as one, with their number."""
    ids = row["input_ids"][: row["prompt_len"]]
    if "image_files" not in row:
        return str(task.tokenizer.decode(ids))
    placeholder, text = processors.load(config.model.name, config.model.processor_kwargs).placeholder, ""
    for is_image, tokens in groupby(ids, lambda token: token == placeholder):
        run = list(tokens)
        text += f"[{task.tokenizer.decode(run[:1])} x {len(run)}]" if is_image else str(task.tokenizer.decode(run))
    sizes = ", ".join("{} x {}".format(*images.decoded(file).size) for file in row["image_files"])
    return f"{text}\n\nImages: {sizes} pixels, in {ids.count(placeholder)} tokens."


def _rewards(sample: dict[str, Any]) -> str:
    """Supervised rows have none."""
    shown = {name: "None" if x is None else f"{x:.4g}" for name, x in sample.items() if name.startswith("reward")}
    parts = ", ".join(f"{name.removeprefix('reward_')} {value}" for name, value in shown.items() if name != "reward")
    return f"reward {shown['reward']}{f' ({parts})' if parts else ''}; " if shown else ""


def _details(rows: list[dict[str, Any]]) -> str:
    """A line for each of an episode's figures, for its scores by turn, and for why it was not scored."""
    shown = {name: x for name, x in rows[-1].items() if rollouts.is_figure(name) or name.startswith("text/")}
    if "scores_by_token" in rows[-1]:
        turns = [row["scores_by_token"][turn] for row in rows for turn in rollouts.turns(row["loss_mask"])]
        shown["scores by turn"] = ", ".join(f"{sum(turn):.4g}" for turn in turns)
    if "scoring_error" in rows[-1]:
        shown["not scored"] = rows[-1]["scoring_error"]
    return "".join(f"  {name}: {x:{'.1000' if isinstance(x, str) else '.4g'}}\n" for name, x in shown.items())


def _text(sample: dict[str, Any]) -> str:
    if "messages" not in sample:
        return sample["completion"]
    return "\n".join(
        f"[{message['role']}] {message.get('content') or ''}{message.get('tool_calls') or ''}"
        for message in json.loads(sample["messages"])
    )
