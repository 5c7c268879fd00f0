"""Play episodes: the model writes a turn, tools or the environment answer, and so on until one side is done.

All unfinished episodes take each turn in one batch. With no tools and no environment there is just one turn.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedModel

from config import Config, InferConfig
from prompting import chat, prompts, toolcalls, transcript
from prompting.prompts import Prompt, Prompts
from sampler import sampling
from sampler.episodes import Episode
from sampler.sampling import Completion
from sampler.task import Task
from support.userfiles import awaited, wanted
from support.utils import UserError


def play(
    model: PreTrainedModel,
    task: Task,
    config: Config,
    source: Prompts,
    asked: list[Prompt],
    seeds: Sequence[tuple[int, ...]],
    settings: InferConfig,
) -> list[Episode]:
    """`group_size` finished episodes for each prompt, prompt by prompt. Each follows from its prompt's seed alone."""
    episodes = []
    for prompt, seed in zip(asked, seeds, strict=True):
        where, history = prompts.where(source, prompt.id), [] if isinstance(prompt.content, str) else prompt.content
        for member in range(settings.group_size):
            rows = [transcript.start(prompt.text, prompt.ids)]
            episodes.append(Episode(prompt, where, (*seed, member), rows, list(history)))
    end_tokens = sampling.end_tokens(model, task.tokenizer)
    playing, contexts = episodes, [prompt.ids for prompt in asked]  # in its first turn a group shares the prompt
    for turn in range(1, config.chat.max_turns + 1):
        room = [task.max_tokens - len(ids) for ids in contexts] if task.max_tokens else None
        completions = sampling.sample(model, task.tokenizer, contexts, seeds, settings, config.compaction, room)
        for episode, completion in zip(playing, completions, strict=True):
            calls = _record(episode, completion, end_tokens, task)
            if completion.finish_reason == "length":
                episode.finish_reason = "length"
            else:
                episode.finish_reason = _respond(episode, calls, task, config, turn == config.chat.max_turns)
        if not (playing := [episode for episode in playing if not episode.finish_reason]):
            break
        contexts, seeds = [episode.rows[-1].ids for episode in playing], [(*episode.seed, turn) for episode in playing]
        settings = settings.model_copy(update={"group_size": 1})
    return episodes


def _record(episode: Episode, completion: Completion, end_tokens: set[int], task: Task) -> list[dict[str, Any] | None]:
    """Add the model's turn to the episode, and return its tool calls."""
    row, ids, tokenizer = episode.rows[-1], completion.ids, task.tokenizer
    row.turns.append(completion.text)
    row.evictions = completion.evictions
    if not task.multi_turn:
        transcript.append(row, completion.text, ids, True, completion.logprobs)
        episode.messages.append({"role": "assistant", "content": completion.text})
        return []

    # The template gets the text with any padding token in it, so that the next context extends this one.
    context, whole = row.text, transcript.decode_after(row.ids, ids, tokenizer)
    text = transcript.decode_after(row.ids, ids[:-1], tokenizer) if ids[-1] in end_tokens else whole
    transcript.append(row, whole, ids, True, completion.logprobs)
    reply = toolcalls.parse(text, whole[len(text) :], context, task.tools, tokenizer)
    padded = text != completion.text and tokenizer.pad_token_id in ids[:-1]
    clean = toolcalls.parse(completion.text, whole[len(text) :], context, task.tools, tokenizer) if padded else reply
    episode.messages.append(clean.message)
    if episode.history[-1]["role"] == "assistant":  # the prompt had begun this turn
        begun = episode.history.pop()["content"]
        reply = toolcalls.parse(begun + text, whole[len(text) :], context.removesuffix(begun), task.tools, tokenizer)
    episode.history.append(reply.for_template)
    return reply.calls


def _respond(episode: Episode, calls: list[dict[str, Any] | None], task: Task, config: Config, last: bool) -> str:
    """Answer the model's turn and set up its next one, or else return why the episode ends.

    An answer that the model never gets to see is left out, so that no reward can take it for the model's own.
    """
    if calls:
        answers = [] if last else [toolcalls.answer(call, task.tools, task.tokenizer) for call in calls]
    elif task.environment and (text := _ask(task.environment, episode, config)) is not None:
        answers = [{"role": "user", "content": text}]
    else:
        return "stop"
    if last:
        return "turns"
    config = chat.with_tools(config, episode.prompt.tools)
    context = chat.render(episode.history + answers, task.tokenizer, config, episode.where)
    if not transcript.move_on(episode.rows, context, task.tokenizer, task.max_tokens):
        return "length"
    episode.history += answers
    episode.messages += answers
    return ""


def _ask(environment: Callable[..., Any], episode: Episode, config: Config) -> str | None:
    """The next user turn. The function gets the conversation so far, and the dataset's columns that it names."""
    arguments = wanted(environment, episode.prompt.columns)
    arguments["messages"] = [*episode.prompt.content, *episode.messages]
    name = f"chat.environment, {config.chat.environment},"
    try:
        text = awaited(environment(**copy.deepcopy(arguments)))
    except (Exception, SystemExit) as error:
        raise RuntimeError(f"{name} raised {type(error).__name__} on {episode.where}: {error}") from error
    if not isinstance(text, str | None):
        raise UserError(f"{name} returned {text!r:.80}. Return the user's next message as text, or None to end.")
    return text and text.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair
