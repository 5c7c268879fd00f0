"""Play episodes: the model writes a turn, tools or the environment answer, and so on until one side is done.

Each episode goes on as soon as it has its own answer. With no tools and no environment there is just one turn.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from flatgrpo import workers as errands
from flatgrpo.chat import parsing as toolcalls, rendering as chat, transcript
from flatgrpo.chat.parsing import Message, Tool
from flatgrpo.config import Config, InferConfig
from flatgrpo.engine import sampling
from flatgrpo.engine.rows import Completion, Row
from flatgrpo.envs import instances as environments
from flatgrpo.envs.instances import Failed, Session
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError, log
from flatgrpo.prompts import pictures, sources as prompts
from flatgrpo.prompts.sources import Prompt, Prompts
from flatgrpo.rollouts import EPISODE_FIGURES
from flatgrpo.task import Task
from flatgrpo.user_code import wanted


def play(
    model: sampling.Model,
    task: Task,
    config: Config,
    source: Prompts,
    asked: list[Prompt],
    seeds: Sequence[tuple[int, ...]],
    settings: InferConfig,
) -> list[Episode]:
    """`group_size` finished episodes for each prompt, prompt by prompt. Each follows from its prompt's seed alone.

    With an environment class, play and score them within `environments.closing`.
    """
    episodes = [
        _start(Episode(prompt, prompt.where or prompts.where(source, prompt.id), (*seed, member), [], []))
        for prompt, seed in zip(asked, seeds, strict=True)
        for member in range(settings.group_size)
    ]
    contexts, images = [prompt.ids for prompt in asked], [prompt.images for prompt in asked]
    room = [task.max_tokens - len(ids) for ids in contexts] if task.max_tokens else None
    if not task.multi_turn:
        found = sampling.sample(model, task.tokenizer, contexts, seeds, settings, config.compaction, room, images)
        for episode, completion in zip(episodes, found, strict=True):
            _record(episode, completion, set(), task)
            episode.finish_reason = completion.finish_reason
        return episodes

    sessions = [environments.begin(task.stage, episode) for episode in episodes]
    for episode in episodes:
        episode.figures = dict.fromkeys(EPISODE_FIGURES, 0)
    playing = dict(zip(sampling.make_rows(contexts, seeds, settings, room, images), sessions, strict=True))
    try:
        playing = _reset(playing, task, config, source) if task.stage.kind else playing
        _converse(model, playing, task, config, settings)
    except Exception:
        if config.infer.on_reward_error == "stop" and any(episode.failure for episode in episodes):
            log('To go on without the episodes whose environment fails, set infer.on_reward_error = "invalid".')
        raise
    if failures := [episode.failure for episode in episodes if episode.failure]:
        log(f"warning: the environment failed in {len(failures)} of {len(episodes)} episodes. {failures[0]}")
    return episodes


def _start(episode: Episode) -> Episode:
    prompt = episode.prompt
    episode.rows = [transcript.start(prompt.text, prompt.ids, prompt.images)]
    episode.history = [] if isinstance(prompt.content, str) else list(prompt.content)
    return episode


def _reset(playing: dict[Row, Session], task: Task, config: Config, source: Prompts) -> dict[Row, Session]:
    """Give each episode its instance and that one's text. Those that got the same text still share their prompt."""

    def reset(session: Session) -> str:
        try:
            return environments.reset(session, session.episode.prompt, config)
        except Failed as error:
            return _give_up(session.episode, error, config)

    texts = errands.each([partial(reset, session) for session in playing.values()], task.stage.concurrency)
    seen: dict[tuple[Any, str], Prompt] = {}
    for (row, session), text in zip(playing.items(), texts, strict=True):
        if (episode := session.episode).failure:
            continue
        row.group = row.group, text
        if row.group not in seen:
            seen[row.group] = prompts.with_observation(source, episode.prompt, text)
        if seen[row.group].fault:
            _give_up(episode, UserError(f"The prompt of {episode.where} {seen[row.group].fault}."), config)
            continue
        episode.prompt, episode.instance, row.context = seen[row.group], session.instance, seen[row.group].ids
        _start(episode)
    return {row: session for row, session in playing.items() if not session.episode.failure}


def _give_up(episode: Episode, error: Exception, config: Config) -> str:
    """An environment has failed. As with a reward, that ends the run or leaves the episode unscored."""
    episode.failure, episode.finish_reason = f"{error!s:.1000}", "error"
    if config.infer.on_reward_error == "stop":
        raise error
    return episode.finish_reason


def _converse(
    model: sampling.Model, playing: dict[Row, Session], task: Task, config: Config, settings: InferConfig
) -> None:
    end_tokens, alone = sampling.end_tokens(model, task.tokenizer), settings.model_copy(update={"group_size": 1})

    def answers(finished: list[Row], wait: bool) -> list[tuple[Row, Row | None]]:
        for row in finished:
            calls = _record(playing[row].episode, row.completion, end_tokens, task)
            errands.send(running, row, partial(_respond, playing[row], row.completion, calls, task, config))
        return [(row, next_turn(playing.pop(row), response)) for row, response in errands.collect(running, wait)]

    def next_turn(session: Session, response: list[Message] | str) -> Row | None:
        episode = session.episode
        episode.figures["turns"] = _turns(episode)
        episode.finish_reason = response if isinstance(response, str) else _move_on(episode, response, task, config)
        if episode.finish_reason:
            if not task.stage.kind:  # an instance keeps its thread until it is closed
                errands.release(session.lane)
            return None
        context, seed = episode.rows[-1].ids, (*episode.seed, _turns(episode))
        room = [task.max_tokens - len(context)] if task.max_tokens else None
        (row,) = sampling.make_rows([context], [seed], alone, room, [episode.prompt.images])
        row.group, row.prompt_len, playing[row] = None, episode.rows[-1].prompt_len, session
        return row

    with errands.runner(task.stage.concurrency) as running:
        sampling.generate(model, task.tokenizer, list(playing), settings, config.compaction, answers)


def _turns(episode: Episode) -> int:
    return sum(len(row.turns) for row in episode.rows)


def _record(episode: Episode, completion: Completion, end_tokens: set[int], task: Task) -> list[dict[str, Any] | None]:
    """Add the model's turn to the episode, and return its tool calls."""
    row, ids, tokenizer = episode.rows[-1], completion.ids, task.tokenizer
    row.turns.append(completion.text)
    row.evictions = completion.evictions
    if not task.multi_turn:
        transcript.append(row, completion.text, ids, True, completion.logprobs, completion.kept)
        episode.messages.append({"role": "assistant", "content": completion.text})
        return []

    # The template gets the text with any padding token in it, so that the next context extends this one.
    context, whole = row.text, transcript.decode_after(row.ids, ids, tokenizer)
    text = transcript.decode_after(row.ids, ids[:-1], tokenizer) if ids[-1] in end_tokens else whole
    transcript.append(row, whole, ids, True, completion.logprobs, completion.kept)
    reply = toolcalls.parse(text, whole[len(text) :], context, task.tools, tokenizer)
    padded = text != completion.text and tokenizer.pad_token_id in ids[:-1]
    clean = toolcalls.parse(completion.text, whole[len(text) :], context, task.tools, tokenizer) if padded else reply
    episode.messages.append(clean.message)
    if episode.history[-1]["role"] == "assistant":  # the prompt had begun this turn
        begun = episode.history.pop()["content"]
        reply = toolcalls.parse(begun + text, whole[len(text) :], context.removesuffix(begun), task.tools, tokenizer)
    episode.history.append(reply.for_template)
    return reply.calls


def _respond(
    session: Session, completion: Completion, calls: list[dict[str, Any] | None], task: Task, config: Config
) -> list[Message] | str:
    """The answer to the model's turn, or else why the episode ends. This may run on another thread."""
    episode = session.episode
    last = _turns(episode) == config.chat.max_turns
    if completion.finish_reason == "length":
        return "length"
    if calls:
        return "turns" if last else _results(episode, session, calls, task)
    try:
        text = _users_turn(episode, session, task, config)
    except Failed as error:
        return _give_up(episode, error, config)
    return "stop" if text is None else "turns" if last else [{"role": "user", "content": text}]


def _results(episode: Episode, session: Session, calls: list[dict[str, Any] | None], task: Task) -> list[Message]:
    own = task.stage.kind.tools if task.stage.kind else {}
    tools = task.tools | {name: Tool(getattr(session.instance, name), tool.schema) for name, tool in own.items()}
    run, limit = partial(environments.call, session), task.stage.max_result_chars
    results = [toolcalls.answer(call, tools, task.tokenizer, run, limit) for call in calls]
    episode.figures["tool_calls"] += len(calls)
    episode.figures["tool_errors"] += sum(result["content"].startswith("Error:") for result in results)
    episode.figures["tool_timeouts"] = session.timeouts
    return results


def _move_on(episode: Episode, answers: list[Message], task: Task, config: Config) -> str:
    """Set up the model's next turn, or else return why the episode ends.

    An answer that the model never gets to see is left out, so that no reward can take it for the model's own.
    """
    config = chat.with_tools(config, episode.prompt.tools)
    context = chat.render(episode.history + answers, task.tokenizer, config, episode.where)
    images = episode.prompt.images
    with_images = partial(pictures.encode, files=images, config=config, where=episode.where, exact=False)
    if not transcript.move_on(episode.rows, context, task.tokenizer, task.max_tokens, images, with_images):
        return "length"
    episode.history += answers
    episode.messages += answers
    return ""


def _users_turn(episode: Episode, session: Session, task: Task, config: Config) -> str | None:
    """From the conversation so far. The function of chat.environment also gets the dataset's columns that it names."""
    kind, messages = task.stage.kind, [*episode.prompt.content, *episode.messages]
    if kind and "reply" in kind.methods:
        name, function = f"{kind.name}.reply", partial(session.instance.reply, copy.deepcopy(messages))
    elif task.environment:
        arguments = copy.deepcopy(wanted(task.environment, episode.prompt.columns) | {"messages": messages})
        name, function = f"chat.environment, {config.chat.environment},", partial(task.environment, **arguments)
    else:
        return None
    if not isinstance(text := environments.ask(session, name, function), str | None):
        raise UserError(f"{name} returned {text!r:.80}. Return the user's next message as text, or None to end.")
    return text and toolcalls.tokenisable(text)
