"""What the policy is asked and how it is judged: the tokenizer, the prompts and the rewards, loaded and checked."""

from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase as Tokenizer

import models
import prompts
import rewards
from config import Config
from prompts import Prompt, Prompts
from rewards import Reward
from sampling import Completion


@dataclass
class Task:
    tokenizer: Tokenizer
    rewards: list[Reward]
    train: Prompts
    held_out: Prompts | None


def load_task(config: Config, check_prompts: bool) -> Task:
    """Everything a sampler needs but the weights. Whatever is wrong with the settings or the data shows here."""
    functions = rewards.load(config.rewards)
    context = models.context_length(models.load_model_config(config.model.name))
    tokenizer = models.load_tokenizer(config.model.name)

    def load(section: str) -> Prompts:
        loaded = prompts.load(config, section, tokenizer, context)
        rewards.check_columns(functions, list(prompts.reward_columns(loaded)), loaded.name)
        if check_prompts:
            prompts.check_all(loaded)
        return loaded

    return Task(tokenizer, functions, load("data"), load("eval") if config.eval.path else None)


def score(task: Task, asked: list[Prompt], completions: list[Completion]) -> list[dict[str, float | None]]:
    """The rewards of each completion. `asked` holds the prompt of each."""
    infer = task.train.config.infer
    arguments = {name: [prompt.columns[name] for prompt in asked] for name in (asked[0].columns if asked else ())}
    arguments["prompts"] = [prompt.content for prompt in asked]
    arguments["completion_ids"] = [completion.ids for completion in completions]
    arguments["completions"] = [
        completion.text if isinstance(prompt.content, str) else [{"role": "assistant", "content": completion.text}]
        for prompt, completion in zip(asked, completions, strict=True)
    ]
    return rewards.score(task.rewards, arguments, infer.reward_timeout, infer.reward_concurrency)
