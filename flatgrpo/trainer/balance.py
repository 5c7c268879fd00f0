"""The routers' balance loss (Fedus et al. 2021, arXiv:2101.03961), as transformers defines it.

    loss = E * sum_e load[e] * probability[e]

Over the step's scored tokens and all routers, `load` is the share that has expert e among its top k, and `probability`
the mean of the routers' softmax. The load has no gradient. So once a pass has counted it on all ranks, the loss is a
sum over tokens, and each piece adds its own.

Axes: R routers, T tokens of a piece, n its scored tokens, E experts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flatgrpo.errors import UserError
from flatgrpo.model import experts
from flatgrpo.trainer import distributed as ranks, forward_backward as segments
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.forward_backward import Policy, Scores


@dataclass
class Balance:
    loss: float | None  # None if the step has no scored tokens
    slope: Tensor  # [E] of the loss, in one router's probability for one token


def top_k(model: PreTrainedModel) -> int:
    """How many experts a token goes to. Refuses a model that has no routers."""
    routers, config = list(experts.routers(model)), model.config.get_text_config()
    stated = [getattr(x, name, None) for x in (config, *routers) for name in ("num_experts_per_tok", "top_k_experts")]
    stated += [getattr(router, "top_k", None) for router in routers]
    if not routers or not (known := [k for k in stated if isinstance(k, int)]):
        raise UserError(
            f'loss.balance_coef is set, but transformers reports no routers of experts in "{model.name_or_path}". '
            "Set it to 0."
        )
    return known[0]


def measure(policy: Policy, batch: Batch, segment_len: int) -> tuple[Balance, Scores]:
    """One pass without gradients, which scores the batch too. All ranks must call it."""
    k, sums = top_k(policy.model), []

    def count(probabilities: Tensor) -> Tensor:  # [R * n, E]
        load = probabilities.topk(k).indices.flatten().bincount(minlength=probabilities.shape[1])
        sums.append(torch.stack([load.cpu().double(), probabilities.sum(0).cpu().double()]))
        return probabilities.new_zeros(())

    with _added(policy, count):
        scores = segments.forward(policy, batch, segment_len)
    tally: ranks.Tally = defaultdict(list)  # by name, since a rank with no rows does not learn E
    for place, value in enumerate(torch.stack(sums).sum(0).flatten().tolist() if sums else ()):
        tally[f"{place:09d}"].append((value,))
    totals = torch.tensor([*ranks.add_up(tally).values()], dtype=torch.float64)
    load, probability = totals.view(2, len(totals) // 2)
    rows = float(load.sum()) / k
    slope = len(load) * load / max(rows, 1) ** 2
    return Balance(float(slope @ probability) if rows else None, slope.float().to(batch.targets.device)), scores


@contextmanager
def in_loss(policy: Policy, balance: Balance, coef: float) -> Iterator[None]:
    """Meanwhile, each piece adds its tokens' part of `coef` times the loss."""
    with _added(policy, lambda probabilities: coef * (probabilities * balance.slope).sum()):
        yield


@contextmanager
def _added(policy: Policy, loss: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Add to each piece's loss a function of its scored tokens' probabilities, [R * n, E]."""
    routers, seen = experts.routers(policy.model), list[Tensor]()

    def keep(router: nn.Module, _: Any, output: Any) -> None:
        seen.append((output[routers[router]] if isinstance(output, tuple) else output).flatten(0, -2))

    def added_loss(scoring: Tensor, _: Tensor) -> Tensor:
        if len({x.shape for x in seen}) != 1:
            raise UserError("This model's routers differ in their experts or tokens. Set loss.balance_coef to 0.")
        values = torch.stack(seen).float()  # [R, T, E]
        seen.clear()
        # Gemma 4 reports its softmax in place of the logits.
        normalised = (values >= 0).all() & ((values.sum(-1) - 1).abs() < 1e-5).all()
        chosen = values[:, scoring].flatten(0, 1)
        return loss(torch.where(normalised, chosen, chosen.softmax(-1)))

    with ExitStack() as stack:
        stack.enter_context(policy.register_forward_pre_hook(lambda *_: seen.clear()))
        for router in routers:
            stack.enter_context(router.register_forward_hook(keep))
        policy.added_loss = added_loss
        stack.callback(setattr, policy, "added_loss", None)
        yield
