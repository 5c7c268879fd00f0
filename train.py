"""One trainer rank: read a step's rollouts, take one GRPO step, publish the weights.

    torchrun --nproc-per-node N train.py CONFIG [--section.key VALUE ...]

`accelerate launch` and plain `python` work too. The rollouts come from infer.py, or from any program that writes
the same files; `--data.fake true` trains on random tokens with no sampler.
"""

from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import PartialState

import attention
import data
import inbox
import metrics
import models
import objective
import processes
import rollouts
import weights
from config import TrainConfig, load_config
from metrics import Metrics, timed
from segments import Policy
from utils import UserError, log, require_unused


def main() -> None:
    config = load_config(description=__doc__)
    require_unused(config.output_dir, "metrics.jsonl", "weights", "final")
    state = PartialState(cpu=not torch.cuda.is_available())  # gloo on CPU, NCCL on CUDA
    rank, ranks, device = state.process_index, state.num_processes, state.device
    # Ranks wait for file names on a group of their own: gloo sleeps where NCCL spins, and a sampler may take hours.
    waiting_group = dist.new_group(backend="gloo", timeout=timedelta(days=30)) if ranks > 1 else None

    dtype = models.compute_dtype(config.model.dtype, device)
    model = models.load_model(config.model.name, torch.float32, device)
    policy = Policy(model, dtype)
    reference = Policy(models.load_model(config.model.name, dtype, device), dtype) if config.loss.kl_coef else None
    teacher = Policy(models.load_model(config.loss.teacher, dtype, device), dtype) if config.loss.teacher else None
    optimizer = make_optimizer(policy, config.train)
    if config.compaction.window_size:
        attention.require_ours(model, "compaction.window_size is set")
    vocab_size, context = model.config.get_text_config().vocab_size, models.context_length(model.config)
    limits = rollouts.Limits(
        0, config.infer.max_staleness, vocab_size, context, config.infer.temperature, config.compaction.window_size
    )
    if rank == 0:
        revision = models.revision(config.model.name)
        metrics.write_config(config, model_revision=revision, compute_dtype=str(dtype), world_size=ranks)
        record = metrics.recorder(config, dtype)
        tokenizer_files = weights.tokenizer_files(config.model.name)
        log(f"trainer: {config.model.name} in {dtype} on {ranks} x {device.type}, writing to {config.output_dir}")

    for step in range(config.steps):
        stats: Metrics = {}
        with timed(stats, "time_step"):
            with timed(stats, "time_wait"):
                files = inbox.find_files(config, step, vocab_size, rank, waiting_group)
            with timed(stats, "time_read"):
                batch, rollout_stats = data.read_batch(files, replace(limits, step=step), config, rank, ranks, device)
            with timed(stats, "time_train"):
                objective.prepare(policy, reference, teacher, batch, config)
                for _ in range(config.train.updates_per_batch):
                    stats |= objective.accumulate_gradient(policy, batch, config)
                    stats["grad_norm"] = update(policy, optimizer, config.train, step)
            if rank == 0:
                with timed(stats, "time_publish"):
                    weights.publish(model, config.output_dir, step + 1, dtype, tokenizer_files)
                    weights.prune(config.output_dir, config.weights.keep_last)
        if rank == 0:
            record(step, rollout_stats | stats | rollouts.timings(files))

    if rank == 0:
        weights.save(model, config.output_dir / "final", torch.float32, tokenizer_files)
        log(f"trainer: done, the model is in {config.output_dir / 'final'}")
    state.destroy_process_group()


def make_optimizer(policy: Policy, settings: TrainConfig) -> torch.optim.Optimizer:
    # Gradients exist from the start, so that a rank with no rows reduces and steps just as the others do.
    for parameter in policy.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(policy.parameters(), lr=settings.lr)
    return torch.optim.AdamW(policy.parameters(), lr=settings.lr, weight_decay=settings.weight_decay, fused=True)


def update(policy: Policy, optimizer: torch.optim.Optimizer, settings: TrainConfig, step: int) -> float:
    """Sum the gradient over ranks, clip it and step. Returns its norm before clipping."""
    gradients = [parameter.grad for parameter in policy.parameters() if parameter.grad is not None]
    if dist.is_initialized():  # a sum, not a mean: the loss is already divided by the whole step's tokens
        for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
            work.wait()
    # Row by row: on CPU, one float32 norm over millions of entries is off in the third digit.
    norm = torch.stack([torch.linalg.vector_norm(gradient, dim=-1).double().norm() for gradient in gradients]).norm()
    if not norm.isfinite():
        raise UserError(f"The gradient of step {step} is not finite, and was not applied. Try a lower train.lr.")
    if 0 < settings.max_grad_norm < norm:
        torch.nn.utils.clip_grads_with_norm_(policy.parameters(), settings.max_grad_norm, norm.float())
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return norm.item()


if __name__ == "__main__":
    processes.run_script(main, "trainer")
