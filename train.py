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
from torch import Tensor

import attention
import data
import metrics
import models
import processes
import rollouts
import segments
import weights
from config import Config, TrainConfig, load_config
from data import Batch
from loss import grpo_loss, kl_divergence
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
                files = data.find_files(config, step, vocab_size, rank, waiting_group)
            with timed(stats, "time_read"):
                batch, rollout_stats = data.read_batch(files, replace(limits, step=step), config, rank, ranks, device)
            with timed(stats, "time_train"):
                stats |= accumulate_gradient(policy, reference, batch, config)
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


def accumulate_gradient(policy: Policy, reference: Policy | None, batch: Batch, config: Config) -> Metrics:
    """Add this rank's share of the step's gradient to `.grad`. Returns the loss and token metrics over all ranks."""
    ref_logprobs = segments.forward(reference, batch, config.train.segment_len).logprobs if reference else None

    def objective(logprobs: Tensor, slots: Tensor | slice) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of some of the batch's tokens. Each stands as a row of its own: [n] -> [n, 1]."""
        old_logprobs = batch.old_logprobs[slots]
        return grpo_loss(
            logprobs[:, None],
            torch.where(old_logprobs.isnan(), logprobs.detach(), old_logprobs)[:, None],
            batch.advantages[slots],
            torch.ones_like(logprobs, dtype=torch.bool)[:, None],
            None if ref_logprobs is None else ref_logprobs[slots, None],
            kl_coef=config.loss.kl_coef,
            kl_clamp=config.loss.kl_clamp,
            clip_low=config.loss.clip_low,
            clip_high=config.loss.clip_high,
            normalizer=batch.step_tokens,
        )

    detached = config.train.segment_mode == "detached"
    scores = segments.forward_backward(
        policy, batch, config.train.segment_len, lambda *chunk: objective(*chunk)[0], detached
    )

    loss, shares = objective(scores.logprobs, slice(None))
    sampled = ~batch.old_logprobs.isnan()
    mismatch = kl_divergence(batch.old_logprobs, scores.logprobs)
    per_token = {"entropy": scores.entropy, "mismatch_kl": mismatch[sampled]}
    per_token["mismatch_kl_no_lag"] = mismatch[sampled & batch.no_lag]
    sums = {name: (values.sum(), len(values)) for name, values in per_token.items()}
    scored = len(batch.targets)
    sums = {name: (share * batch.step_tokens, scored) for name, share in shares.items()} | sums
    return metrics.over_ranks({"loss": loss, "scored_tokens": scored}, sums, loss.device) | (
        {} if reference else {"kl": None}
    )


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
