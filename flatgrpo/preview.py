"""Look at a task before it runs: measure its prompts, and for `run.py --check` show one group and warn about it."""

import copy
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from statistics import fmean, mode
from typing import Any

from flatgrpo import images, memory, rollouts, supervised
from flatgrpo.config import Config, check_sampling
from flatgrpo.engine import Engine, Request, load_engine
from flatgrpo.errors import UserError, log
from flatgrpo.prompts.curriculum import Curriculum
from flatgrpo.prompts.source import Source
from flatgrpo.rewards.reward import AGENTS_OWN
from flatgrpo.rewards.scoring import Scorer
from flatgrpo.rollouts import Sample
from flatgrpo.runs import history, weights
from flatgrpo.runs.diagnosis import full_reward
from flatgrpo.sampler import RunEpisode, Sampler
from flatgrpo.task import Task
from flatgrpo.viewer.runs import Run

MEASURED_PROMPTS = 32  # of each source


def check_task(config: Config) -> tuple[dict[str, str], list[int]]:
    """Refuse whatever is wrong with the data or the user's files. Returns the data's digests and `prompt_lengths`."""
    task = Task(config)
    Curriculum(config, task.train)  # for its checks alone
    return task.digests(), prompt_lengths(task)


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


def check(config: Config, run_episode: RunEpisode, sample_step: Callable[..., Any]) -> None:
    """Estimate the memory, and show one group of each source, made by infer.py's two functions. Nothing is written."""
    check_sampling(config)
    config = weights.with_snapshots(config)
    memory.check_compaction(config)
    task = Task(config)
    log(memory.report(config, prompt_lengths(task)) + "\n")
    config.infer = config.infer.model_copy(update={"prompts_per_step": 1, "workers": 1, "resample_rounds": 0})
    engine = _newest_engine(task)
    sampler = Sampler(task, engine, run_episode)
    for source in task.train:
        if source.weight:
            samples, _ = sampler.run(sample_step(sampler, Curriculum(config, [source]), step=0, worker=0, timings={}))
            if not samples:
                raise UserError("The first conversation is skipped, so there is nothing to show. Try another --seed.")
            show(samples, source, task, score_trivial_replies(samples, source, sampler))
    if (config.output_dir / "metrics.jsonl").exists():
        for finding in Run(config.output_dir).findings():
            log(f"finding: {finding}")


def _newest_engine(task: Task) -> Engine:
    """With the newest weights in output_dir, if that holds a run of this model."""
    config = task.config
    record = history.read_record(config.output_dir)
    if record is None or record.changes(config, ("model.", "lora.rank", "lora.alpha", "lora.targets")):
        return load_engine(config, task.tokenizer)
    saved = weights.SavedStep.find(config, None)
    engine = load_engine(config, task.tokenizer, in_run=bool(config.lora.rank))
    saved.load_into(engine)
    log(f"These samples are from the weights of {config.output_dir} after {saved.version.number} steps.")
    return engine


class FixedReplies(Engine):
    """In place of a model: it answers each request with `reply` of the prompt's text, whatever the limits."""

    def __init__(self, like: Engine, reply: Callable[[str], str]) -> None:
        super().__init__(like.tokenizer, like.end_tokens)
        self.reply = reply

    def step(self) -> list[Request]:
        finished = list(self.waiting)
        self.waiting.clear()
        for request in finished:
            text = self.reply(str(self.tokenizer.decode(request.prompt_ids, skip_special_tokens=True)))
            end = sorted(self.end_tokens or request.params.stop_token_ids)[:1]
            request.ids = self.tokenizer.encode(text, add_special_tokens=False) + end
            request.logprobs, request.finish_reason = [0.0] * len(request.ids), "stop"
        return finished


def score_trivial_replies(samples: list[Sample], source: Source, sampler: Sampler) -> dict[str, float]:
    """The mean reward of replies that take no skill, on some of the source's rows. `samples` are the model's own."""
    task, config = copy.copy(sampler.task), sampler.config
    rewards = [reward for reward in task.rewards if not reward.per_group]  # a ranking of equal replies says nothing
    if task.imitates or not any(reward.weight for reward in rewards):
        return {}
    # As many episodes are open at once as in a group. An empty reply may well break an agent, which is no error here.
    infer = {
        "group_size": 1,
        "prompts_per_step": config.infer.group_size,
        "on_reward_error": "invalid",
        "reward_retries": 0,
    }
    task.config = config.model_copy(update={"infer": config.infer.model_copy(update=infer)})
    task.scorer = Scorer(rewards, task.config.infer)
    rows = random.Random(config.seed).sample(range(len(source)), min(len(source), MEASURED_PROMPTS))
    prompts = source.take(rows)
    answers = [prompt.answer for prompt in prompts if prompt.answer]
    constant = mode(answers or [sample.extra["completion"] for sample in samples])
    replies: dict[str, Callable[[str], str]] = {
        "an empty reply": lambda _: "",
        "a copy of the prompt": lambda prompt: prompt,
        f"always {constant[:40]!r}": lambda _: constant,
    }
    scores = {}
    for name, reply in replies.items():
        player = Sampler(task, FixedReplies(sampler.engine.engine, reply), sampler.run_episode)
        groups = player.run(player.play(prompts, [(config.seed, prompt.id) for prompt in prompts], 0, {}))
        if earned := [group[0].reward for group in groups if group and group[0].reward is not None]:
            scores[name] = fmean(earned)
    return scores


def show(samples: list[Sample], source: Source, task: Task, trivial: dict[str, float]) -> None:
    """Print a group's prompt, each episode with its rewards, and warnings about what would waste the run."""
    first = samples[0]
    if source.name:
        log(f'\nSource "{source.name}"')
    where, ids = source.where_in_file(first.extra["prompt_id"]), first.input_ids[: first.prompt_len].tolist()
    if task.agent:
        log(f"The agent's episodes on {where}:")
    else:
        log(f"Prompt, as the model gets it ({where}, {first.prompt_len} tokens):")
        log(_prompt_text(ids, first.image_files, task))

    # An episode whose history was rewritten has several rows, which share its scores.
    episodes = [list(rows) for _, rows in groupby(samples, lambda sample: sample.episode)]
    for number, rows in enumerate(episodes, 1):
        _show_episode(number, rows)
    if trivial:
        log("\nMean reward of replies that take no skill: " + ", ".join(f"{x} {y:.3g}" for x, y in trivial.items()))
    warnings = [*_warnings([rows[0] for rows in episodes], ids, task), *_too_easy(trivial, samples, task.config)]
    log("\n" + ("\n".join(f"Warning: {warning}" for warning in warnings) or "No warnings."))


def _prompt_text(ids: list[int], files: Sequence[bytes], task: Task) -> str:
    text = str(task.tokenizer.decode(ids))
    if files:  # a run of an image's placeholders is shown as one, with their number
        placeholder = task.encoder.processor().placeholder
        token = str(task.tokenizer.decode([placeholder]))
        text = re.sub(f"({re.escape(token)})+", lambda run: f"[{token} x {run[0].count(token)}]", text)
        sizes = ", ".join("{} x {}".format(*images.decoded(file).size) for file in files)
        text += f"\n\nImages: {sizes} pixels, in {ids.count(placeholder)} tokens."
    return text


def _show_episode(number: int, rows: list[Sample]) -> None:
    first, columns = rows[0], rows[0].extra
    title = f"\nCompletion {number}: " if first.role is None else f"\nEpisode {first.episode_id} as {first.role}: "
    each = [f"{name[7:]} {_shown(value)}" for name, value in columns.items() if name.startswith("reward_")]
    if each:  # a supervised conversation has no reward
        title += f"reward {_shown(first.reward)} ({', '.join(each)}); "
    log(f"{title}{sum(sum(row.loss_mask) for row in rows)} tokens, ended by {first.finish_reason or 'stop'}")

    for name, value in columns.items():
        if rollouts.is_metric(name) or name.startswith("text/"):
            log(f"  {name}: {_shown(value)}")
    if first.scores_by_token:
        by_turn = [sum(row.scores_by_token[turn]) for row in rows for turn in row.turns()]
        log(f"  scores by turn: {', '.join(map(_shown, by_turn))}")
    if "scoring_error" in columns:
        log(f"  not scored: {_shown(columns['scoring_error'])}")

    if "calls" in columns:
        _show_calls(json.loads(columns["calls"]), first.role)
    elif "messages" in columns:
        for message in json.loads(columns["messages"]):
            log(f"[{message['role']}] {message.get('content') or ''}{message.get('tool_calls') or ''}")
    else:
        log(columns["completion"])


def _show_calls(calls: list[dict[str, Any]], role: str | None) -> None:
    """As a tree: a call stands to the right of the one that it branches off."""
    depths: dict[int | None, int] = {None: 0}
    for number, call in enumerate(calls, 1):
        depths[number] = depths[call["parent"]] + bool(call["why"])
        indent = "  " * depths[number]
        log(indent + rollouts.call_title(number, call))
        if role in (None, call["model"]):  # another role's texts are under that role
            for verb in ("read", "wrote"):
                log(f"{indent}  {verb}: " + call[verb].strip("\n").replace("\n", f"\n{indent}    | "))


def _shown(value: float | str | None) -> str:
    return f"{value!s:.1000}" if isinstance(value, str | None) else f"{value:.4g}"


def _warnings(episodes: list[Sample], prompt_ids: list[int], task: Task) -> Iterator[str]:
    """`episodes` has one row of each."""
    count, rewards = len(episodes), {episode.reward for episode in episodes} - {None}
    by_role = {(episode.role, episode.reward) for episode in episodes if episode.reward is not None}
    if rewards and len(by_role) == len({role for role, _ in by_role}):
        lesson = "only by where the scores lie" if any(episode.scores_by_token for episode in episodes) else "nothing"
        values = ", ".join(f"{reward:g}" for reward in sorted(rewards))
        yield (
            f"all rewards are equal ({values}), so this group teaches {lesson}. If other values of --seed "
            "give the same, check the reward, or use prompts that the model solves some of the time."
        )
    failed = sum("scoring_error" in episode.extra for episode in episodes)
    if failed:
        yield f"{failed} of {count} completions could not be scored. See why above."
    for reward in task.rewards:
        scores = {episode.extra.get(f"reward_{reward.name}") for episode in episodes}
        if scores == {None} and failed < count and not task.config.data.messages_column and reward.spec != AGENTS_OWN:
            yield f"{reward.name} gave None to every completion. Check that it can read this row's answer."
    cut = sum(episode.finish_reason in ("length", "turns") for episode in episodes)
    if cut > count / 2:
        yield (
            f"{cut} of {count} completions were cut off. If they should end by themselves, raise "
            f"infer.max_new_tokens ({task.config.infer.max_new_tokens}), or chat.max_turns for those ended by turns."
        )
    if prompt_ids[:2] == [task.tokenizer.bos_token_id] * 2:
        yield (
            f"the prompt starts with two BOS tokens ({task.tokenizer.bos_token}). Remove one from the data, "
            "data.prompt_template or the chat template."
        )


def _too_easy(trivial: dict[str, float], samples: list[Sample], config: Config) -> Iterator[str]:
    """A reply does well if it gets half of the full reward. On another scale, it must beat the model's own."""
    own = [sample.reward for sample in samples if sample.has_reward]
    full = full_reward(config, samples[0].episode_metrics())
    has_known_scale = all(0 <= reward <= full for reward in [*own, *trivial.values()])
    for name, reward in trivial.items():
        if reward >= full / 2 if has_known_scale else bool(own) and reward > fmean(own):
            yield f"{name} earns {reward:.3g}, so the model may learn that in place of the task. Tighten the reward."
