"""What a researcher changes around the loss: the optimizer, its schedule, and the line that each step prints."""

import math

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from flatgrpo.config import TrainConfig

STEP_LINE = {  # each metric that is printed, and how. metrics.jsonl has all of them.
    "reward": "reward {:.3f}",
    "loss": "loss {:+.4f}",
    "kl": "kl {:.4f}",
    "entropy": "entropy {:.2f}",
    "grad_norm": "grad {:.2f}",
    "completion_len": "len {:.1f}",
    "time_step": "{:.1f} s",
}


def make_optimizer(policy: nn.Module, settings: TrainConfig) -> Optimizer:
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    if settings.optimizer == "sgd":
        return SGD(trained, lr=settings.lr)
    return AdamW(trained, lr=settings.lr, weight_decay=settings.weight_decay, fused=True)


def set_lr(optimizer: Optimizer, step: int, steps: int, settings: TrainConfig) -> float:
    """The rate peaks on the last step of the warm-up, and a decay would reach 0 on the step after the run's last."""
    warmup = settings.warmup_steps
    if step < warmup:
        factor = (step + 1) / warmup
    else:
        done = (step - warmup) / (steps - warmup)
        factor = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    for group in optimizer.param_groups:
        group["lr"] = settings.lr * factor
    return settings.lr * factor


def step_line(metrics: dict[str, float | None]) -> str:
    return "  ".join(form.format(metrics[name]) for name, form in STEP_LINE.items() if metrics.get(name) is not None)
