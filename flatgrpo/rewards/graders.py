# TRANSITION
from typing import Any

from flatgrpo.rewards import gym


def check_reasoning_gym(config: Any) -> None:
    if any(reward.name == "reasoning_gym" for reward in config.rewards):
        gym.check_sources([config.data, *config.data.mix, config.eval, *config.eval.sets])
