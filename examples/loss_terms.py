"""A loss term, a mask and a weight of your own. docs/loss.md says what each kind of function gets and returns.

python run.py --loss.primary.function examples/loss_terms.py:soft_gate --loss.primary.kwargs.sharpness 2
python run.py --loss.overlays '[{"function": "sft", "mask": "examples/loss_terms.py:best_of_group", "weight": 0.1}]'
"""

from typing import Any

import torch
from torch import Tensor

Sample = dict[str, Any]  # a row of the rollout format


def soft_gate(
    logprobs: Tensor, old_logprobs: Tensor, weight: Tensor, sharpness: float = 1.0
) -> tuple[Tensor, dict[str, Tensor]]:
    """A term, over one row's tokens [n]: in place of PPO's clip, a sigmoid that has slope 1 where the ratio is 1."""
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    gate = torch.sigmoid(sharpness * (ratio - 1))
    return -weight * gate * 4 / sharpness, {"slope": 4 * gate * (1 - gate)}


def entropy_target(entropy: Tensor, weight: Tensor, target: float = 0.5) -> Tensor:
    """A term: an entropy bonus that acts only on a row whose mean entropy is below the target."""
    return -weight * entropy * (entropy.mean() < target)


def best_of_group(sample: Sample, group: list[Sample]) -> bool:
    """A mask: the completions that have their group's highest reward, unless all have."""
    rewards = [other["reward"] for other in group]
    return sample["reward"] == max(rewards) > min(rewards)


def lead(sample: Sample, group: list[Sample]) -> float:
    """A weight: how far the sample's reward is above its group's lowest."""
    return sample["reward"] - min(other["reward"] for other in group)
