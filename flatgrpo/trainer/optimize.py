"""From each rank's gradient to new weights: the optimizer, its learning rate, and the update."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from flatgrpo import launch as processes
from flatgrpo.config import Config, TrainConfig
from flatgrpo.errors import UserError
from flatgrpo.memory import turns
from flatgrpo.model import lora
from flatgrpo.runs.metrics import Metrics
from flatgrpo.runs.resume import Progress
from flatgrpo.trainer.forward_backward import Policy


def make_optimizer(policy: Policy, settings: TrainConfig) -> Optimizer:
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    # Gradients exist from the start, so that a rank with no rows reduces and steps just as the others do.
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    # An embedding then adds to its tokens' rows of that gradient, where each pass would make a whole second one.
    if policy.model.device.type == "cpu" and policy.dtype == torch.float32 and not policy.sharded_over:
        for module in policy.modules():
            if isinstance(module, torch.nn.Embedding):
                module.sparse = True
    if settings.optimizer == "sgd":
        return torch.optim.SGD(trained, lr=settings.lr)
    return torch.optim.AdamW(trained, lr=settings.lr, weight_decay=settings.weight_decay, fused=True)


def set_lr(optimizer: Optimizer, config: Config, step: int) -> float:
    """The rate reaches its peak on the last step of the warm-up, and would reach 0 on the step after the run's last."""
    warmup = config.train.warmup_steps
    done = (step - warmup) / max(1, config.steps - warmup)
    decay = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.train.schedule]
    lr = config.train.lr * ((step + 1) / warmup if step < warmup else decay)
    for group in optimizer.param_groups:
        group["lr"] = lr
    return lr


def update(policy: Policy, optimizer: Optimizer, settings: TrainConfig, progress: Progress) -> Metrics:
    """Sum the gradient over ranks, clip it and step. Every rank sees the same norm, so all skip a bad one together."""
    # A sum, not a mean: the loss is already divided by the whole step's tokens.
    gradients: list[Any] = [parameter.grad for parameter in policy.parameters() if parameter.grad is not None]
    if policy.sharded_over:
        gradients = [gradient.to_local() for gradient in gradients]
        torch._foreach_mul_(gradients, policy.sharded_over.size)  # FSDP2 has averaged
    elif dist.is_initialized():
        for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
            work.wait()
    # Row by row: on CPU, one float32 norm over millions of entries is off in the third digit.
    square = torch.stack([torch.linalg.vector_norm(g, dim=-1).double().square().sum() for g in gradients]).sum()
    if policy.sharded_over:
        dist.all_reduce(square)
    norm = math.sqrt(square)

    if math.isfinite(norm):
        if 0 < settings.max_grad_norm < norm:
            torch._foreach_mul_(gradients, settings.max_grad_norm / norm)
        if settings.optimizer == "adamw" and not optimizer.state:
            _before_first_step(policy)
        optimizer.step()
        progress.skipped_in_a_row = 0
    else:
        progress.skipped_updates += 1
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= settings.max_bad_gradients:
            raise UserError(
                f"{progress.skipped_in_a_row} gradients in a row were not finite, the last at step {progress.step}. "
                "None was applied. Check the size of the advantages, or resume with a lower train.lr."
            )
    torch._foreach_zero_(gradients)
    return {"grad_norm": norm, "skipped_updates": progress.skipped_updates}


def _before_first_step(policy: Policy) -> None:
    """AdamW makes its state now. Laid into the blocks that activations have left, it would keep those taken."""
    smaller = "lower lora.rank" if lora.has_adapters(policy.model) else "set lora.rank to train adapters"
    trained = policy.model.num_parameters(only_trainable=True)
    way_out = (
        f'With train.optimizer "adamw" it takes {8 * trained / 1e9:.2g} GB. '
        f'Set train.shard with more train.ranks, or in another output_dir {smaller} or use "sgd".'
    )
    processes.if_out_of_memory("for the optimizer's state", way_out, only_gpu=policy.model.device.type == "cuda")
    if policy.model.device.type == "cuda":
        turns.give_back()
