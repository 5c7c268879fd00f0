"""What the policy is asked and how it is judged: tokenizer, prompts, tools and rewards, loaded and checked."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from flatgrpo.chat import parsing as toolcalls, rendering as chat, supervised, syntaxes, templates
from flatgrpo.chat.parsing import Message, Tool
from flatgrpo.config import Config, with_source
from flatgrpo.envs import environment, instances as environments
from flatgrpo.envs.environment import Kind
from flatgrpo.envs.instances import Stage
from flatgrpo.errors import UserError
from flatgrpo.model import loading as models
from flatgrpo.prompts import sources as prompts, tables
from flatgrpo.prompts.sources import Prompts
from flatgrpo.rewards import graders, scoring as rewards
from flatgrpo.rewards.scoring import Reward
from flatgrpo.user_code import load_function, required


@dataclass
class Task:
    tokenizer: Tokenizer
    rewards: list[Reward]
    train: Prompts  # with data.messages_column, conversations. Of a mix, the first.
    held_out: Prompts | None  # of several sets, the first
    tools: dict[str, Tool]
    environment: Callable[..., Any] | None  # that of chat.environment. The class is the stage's.
    max_tokens: int | None  # in a row
    stuck_notes: Path | None = None  # see scoring/retries.py
    mix: dict[str, Prompts] = field(default_factory=dict)  # by name; empty without data.mix
    sets: dict[str, Prompts] = field(default_factory=dict)  # by name; empty without eval.sets
    columns: list[str] = field(default_factory=list)  # all that a mix has. A row that lacks one gives rewards None.
    stage: Stage = field(default_factory=Stage)

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools or self.environment or self.stage.kind)


def load_task(config: Config, check_prompts: bool) -> Task:
    """Everything a sampler needs but the weights. Whatever is wrong with the data or the user's files shows here."""
    imitates = config.data.messages_column or config.loss.primary.function in ("sft", "opd")
    stage = environments.make_stage(kind := environment.load(config), config)
    scores_itself = kind is not None and "get_reward" in kind.methods
    needs_rewards = (config.eval.on or not imitates) and not scores_itself
    if kind and needs_rewards and not config.rewards:
        raise UserError(f"The run has no reward. Give {kind.name} a method get_reward, or add a [[rewards]] table.")
    functions = rewards.load(config.rewards) if config.rewards or needs_rewards else []
    if check_prompts:
        graders.check_reasoning_gym(config)
    if kind and scores_itself:
        name = kind.name + "_own" * any(reward.name == kind.name for reward in functions)
        functions.append(Reward(name, partial(environments.own_rewards, stage), 1.0, {}))
    tools = environment.all_tools(config)
    user = load_function(config.chat.environment, "chat.environment") if config.chat.environment else None
    if user and kind and "reply" in kind.methods:
        raise UserError(f"chat.environment and {kind.name}.reply would both write the user's turns. Remove one.")
    model_config = models.load_model_config(config.model.name)
    context, vocab_size = models.context_length(model_config), model_config.get_text_config().vocab_size
    max_tokens = min(filter(None, (context, config.chat.max_tokens)), default=None)
    tokenizer = models.load_chat_tokenizer(config)
    if tools:
        _check_template(tools, tokenizer, config)

    def load(section: str, own: Config = config, label: str = "") -> Prompts:
        try:
            if section == "data" and own.data.messages_column:
                loaded = supervised.load(own, tokenizer, max_tokens, check_prompts, vocab_size)
            else:
                loaded = prompts.load(own, section, tokenizer, max_tokens, vocab_size)
        except UserError as error:
            if label:
                raise UserError(f'{error} The source "{label}" can have such a key in its own table.') from None
            raise
        loaded.label = label
        return loaded

    mix = {x.name: load("data", with_source(config, "data", x), x.name) for x in config.data.mix}
    sets = {x.name: load("eval", with_source(config, "eval", x), x.name) for x in config.eval.sets}
    train = [*mix.values()] or [load("data")]
    held_out = [load("eval")] if config.eval.path else [*sets.values()]
    sampled = [] if config.data.messages_column else train
    shared = list(dict.fromkeys(name for source in sampled if mix for name in prompts.reward_columns(source)))
    for source in (*sampled, *held_out):
        columns = list(prompts.reward_columns(source))
        rewards.check_columns(
            functions, list(dict.fromkeys(columns + shared + ["environments"] * bool(kind))), source.name
        )
        if user:
            _check_environment(user, columns, source.name)
        if kind:
            _check_reset(kind, columns, source)
        if check_prompts:
            prompts.check_all(source)
    first_set = next(iter(held_out), None)
    return Task(tokenizer, functions, train[0], first_set, tools, user, max_tokens, None, mix, sets, shared, stage)


def _check_template(tools: dict[str, Tool], tokenizer: Tokenizer, config: Config) -> None:
    """Many templates ignore tools or their results without a word, and the model would be trained blind."""
    opening: list[Message] = [{"role": "user", "content": f"{config.data.system_prompt} {config.data.prompt_template}"}]
    described = chat.render(opening, tokenizer, config, "chat.tools")
    if unseen := [name for name in tools if name not in described]:
        raise UserError(
            f'The chat template does not tell the model about "{unseen[0]}", which is a tool. '
            "Set chat.template to one that lists `tools`, or describe the tool in data.system_prompt."
        )
    call: dict[str, Any] = {"name": next(iter(tools)), "arguments": {"x": "probe-argument"}}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    syntax = templates.habits(tokenizer).syntax
    if syntax is syntaxes.CHANNELS:  # flags that cannot keep this reasoning are refused now, not at the first call
        turn["thinking"] = "probe-reasoning"
    result = {"role": "tool", "name": call["name"], "content": "probe-result"}
    text = chat.render([*opening, turn, result], tokenizer, config, "chat.tools")
    if "probe-result" not in text:
        raise UserError('The chat template leaves out messages of the role "tool". Set chat.template to another.')
    readable = re.search(syntax.probe, text) if syntax else call in toolcalls.hermes_calls(text)
    if "probe-argument" in text and not readable and not toolcalls.parses_itself(tokenizer):
        raise UserError(
            "The chat template does not write calls as JSON in <tool_call> tags, or as those of Qwen3.5, Llama 3.1, "
            "gpt-oss or GLM-4.5 do, so the model's would go unnoticed. "
            "Set chat.template to one that does, or save a tokenizer with a response_template."
        )


def _check_reset(kind: Kind, columns: list[str], source: Prompts) -> None:
    given = [*columns, *prompts.prompt_column(source)]
    for name in required(partial(kind.methods["reset"], None)):  # None stands for the instance
        if name not in given:
            way_out = f"{kind.name}.reset needs it. Add it, or rename the argument."
            raise tables.no_column(source.name, source.dataset, name, way_out)


def _check_environment(user: Callable[..., Any], columns: list[str], source: str) -> None:
    signature = inspect.signature(user)
    try:
        signature.bind(**dict.fromkeys({"messages"} | signature.parameters.keys() & set(columns)))
    except TypeError as error:
        raise UserError(
            f"chat.environment cannot be called ({error}). It must take `messages`, and may take these columns of "
            f"{source}: {', '.join(columns) or 'none'}."
        ) from None
