"""The state of a training run on one rank. train.py has the loop, and calls these methods in order."""

import hashlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch.optim import Optimizer

from flatgrpo import compaction, files, launch, memory, rollouts
from flatgrpo.config import Config, check_training, truncates
from flatgrpo.devices import warn_of_unused_gpu
from flatgrpo.errors import UserError, log
from flatgrpo.files import Metrics, step_name
from flatgrpo.model import loading
from flatgrpo.rollouts import Limits, Sample
from flatgrpo.runs import weights
from flatgrpo.runs.loggers import Logger
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import RunDir
from flatgrpo.runs.sharing import Trackers, check_trackers
from flatgrpo.trainer import loss_terms
from flatgrpo.trainer.batch import Batch, Scores
from flatgrpo.trainer.checkpoint import WeightWriter
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.gradients import Gradients
from flatgrpo.trainer.loading import load_policies

MAX_FAILED_STEPS = 5  # in a row in which a reward failed on every sample
VLLM_MISMATCH = 0.05  # several times what bfloat16 gives a mixture of experts
# float16's loss scale doubles in 25 updates. Below the least, small gradients round to 0, and float16 ends at 65,504.
LOSS_SCALE_GROWTH, LEAST_LOSS_SCALE, LARGEST_LOSS_SCALE = 2 ** (1 / 25), 2.0**6, 2.0**15


class Stopped(Exception):
    """A signal has asked some rank to stop."""


class Trainer:
    """Use it in a `with` block. A block that ends normally writes final/."""

    def __init__(self, config: Config, step_line: Callable[[Metrics], str]) -> None:
        check_training(config)
        check_trackers(config.log)
        weights.snapshot_bases(config)
        self.config = weights.with_snapshots(config)
        loss_terms.check_sources(self.config)
        memory.check_compaction(self.config)
        self.run, self.world, self.step_line = RunDir(config), World.join(), step_line
        self.held = ExitStack()  # the run's lock, and the trackers
        self.gpu_turn = ExitStack()
        self.can_checkpoint = False  # whether an error now would leave all ranks with the weights of a whole step
        self.failed_steps, self.stopwatch = 0, Stopwatch()

    def __enter__(self) -> Self:
        world, resume = self.world, Resume(self.run)
        world.on_rank_zero(lambda: bool(self.held.enter_context(self.run.claim("trainer"))))
        progress = world.on_rank_zero(resume.begin)
        if world.rank == 0 and not launch.launched():  # otherwise run.py starts them
            self.held.enter_context(Trackers(self.run, progress))
        self.finished = progress is None
        if progress:
            self.progress, config = progress, self.config
            self.plan = world.on_rank_zero(lambda: memory.trainer_plan(config, world.size))
            config.train = config.train.model_copy(update={"segment_len": self.plan.segment_len})  # it may be "auto"
            launch.if_out_of_memory("while loading the models", memory.smaller_model(config, trains=True))
            dtypes = set(world.all_gather(loading.compute_dtype(config.model.dtype, world.device)))
            self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32  # "auto" may differ between machines
            self.policy, self.reference, self.teacher = load_policies(config, self.dtype, world)
            revision = loading.revision(config.model.name)
            facts = {"compute_dtype": str(self.dtype), "world_size": world.size, "model_revision": revision}
            world.on_rank_zero(lambda: resume.record_facts(progress, **facts))
        return self

    def restore(self, optimizer: Optimizer) -> Optimizer:
        """Load the newest checkpoint, if there is one, into the policy and `optimizer`."""
        config, world, progress = self.config, self.world, self.progress
        self.gradients = Gradients(self.policy)
        self.writer = WeightWriter(self.policy.model, optimizer, progress, self.dtype, config, world)
        if progress.step:
            self.writer.restore()
            self.writer.publish(now=True)
        if world.rank == 0:
            self.logger = Logger(config, self.dtype, progress.version, self.step_line)
            doing = f"resuming after step {progress.step} in" if progress.step else "writing to"
            hardware = f"{world.size} x {world.device.type}"
            log(f"trainer: {config.model.name} in {self.dtype} on {hardware}, {doing} {config.output_dir}")
            warn_of_unused_gpu()
        launch.defer_sigterm()
        return optimizer

    def steps(self) -> Iterator[int]:
        """The steps that are still to do."""
        for step in range(self.progress.step, self.config.steps):
            self.stopwatch, self.can_checkpoint = Stopwatch(), True
            yield step

    def wait_for_rollouts(self) -> list[Path]:
        """This step's files. The ranks meet every second, so however slow a sampler is, no collective times out."""
        world, folder = self.world, self.run.rollouts(self.progress.step)
        watched = self.run.path, folder.parent, folder
        self.stopwatch.start("time_wait")

        def look_for_a_second() -> dict[Path, bytes] | None:
            files.refresh(*watched)
            for _ in range(round(1 / files.POLL_SECONDS)):
                parts = self._write_fake() if self.config.data.fake else self.run.ready_rollouts(self.progress.version)
                if parts:
                    return _digests(parts) if world.size > 1 else dict.fromkeys(parts, b"")
                time.sleep(files.POLL_SECONDS)
            return None

        def meet() -> dict[Path, bytes] | None:
            # After a failed write, the rollouts that we wait for may need weights that will never come.
            if not world.min(not (launch.asked_to_stop() or self.writer.has_failed())):
                raise Stopped
            return world.on_rank_zero(look_for_a_second)

        quiet_seconds = 60 if self.progress.step else 1
        message = f"trainer: waiting for {folder}/part-*-of-*.parquet"
        found = files.wait_for(meet, message, math.inf if world.rank else quiet_seconds)
        # On another machine a file may show late, or its name may still lead to one that a resume has abandoned.
        if not world.min(world.rank == 0 or files.shows(lambda: _digests(found) == found, *watched)):
            raise UserError(
                f"Some ranks do not see the files that rank 0 sees in {folder}. Put output_dir on a file system that "
                "all machines share, and never replace a rollout file once it has its name."
            )
        self.stopwatch.start("time_read")
        return list(found)

    def limits(self) -> Limits:
        """What this step's rows must keep to."""
        infer, model = self.config.infer, self.policy.model.config
        sizes = model.get_text_config().vocab_size, loading.context_length(model)
        max_lag = max(infer.max_staleness, self.config.train.max_policy_lag)
        return Limits(self.progress.step, max_lag, *sizes, infer.temperature, self.config.compaction.window_size)

    def record(self, samples: list[Sample], batches: list[Batch], metrics: Metrics) -> None:
        """Note each sample's advantage and weights for trained/, and stop if a reward has ceased to work."""
        self.trained = rollouts.trained_table(samples, batches[0].term_names)
        errors = [sample.extra["scoring_error"] for sample in samples if "scoring_error" in sample.extra]
        self.failed_steps = self.failed_steps + 1 if errors and metrics["invalid_frac"] == 1 else 0
        if self.failed_steps >= MAX_FAILED_STEPS:
            raise UserError(
                f"{self.failed_steps} steps in a row have had no valid sample, since a reward fails. {errors[0]}"
            )

    def add_reference_logprobs(self, batches: list[Batch]) -> None:
        """Begin the step's passes with those of the frozen models."""
        self.stopwatch.start("time_wait")
        if self.plan.take_turns:  # with the samplers, on one GPU
            self.world.on_rank_zero(lambda: bool(self.gpu_turn.enter_context(self.plan.gpu_turn(self.config))))
        self.stopwatch.start("time_train")
        self.can_checkpoint = self.world.size == 1  # an error in a pass leaves the other ranks inside a collective
        for batch in batches:
            if self.reference:
                batch.ref_logprobs = self.reference.logprobs(batch, self.plan.segment_len)
            if self.teacher:
                batch.teacher_logprobs = self.teacher.teacher_logprobs(batch, self.plan.segment_len)

    def score_step(self, batches: list[Batch]) -> Scores:
        """The policy's scores of all the step's tokens, on all ranks, in one forward pass with no gradient.

        Each batch gets those of its own tokens as `start`. The result is on the CPU, in no particular order.
        """
        own = []
        for batch in batches:
            batch.start = self.policy.score(batch, self.plan.segment_len)
            own.append(torch.stack(list(batch.start)).cpu())
        return Scores(*torch.cat(self.world.all_gather(torch.cat(own, 1)), 1))

    def forward_backward(self, batch: Batch, grpo_loss: Callable[..., Any], penalties: Callable[..., Any]) -> Metrics:
        """Add this rank's part of the gradient to the policy's `.grad`. Returns the loss and metrics of all ranks."""
        self.policy.loss_scale = self.progress.loss_scale if self.dtype == torch.float16 else 1.0
        metrics = self.policy.forward_backward(batch, grpo_loss, penalties, self.config.loss, self.config.train)
        if self.config.infer.engine == "vllm" and (mismatch := metrics["mismatch_kl_no_lag"] or 0) > VLLM_MISMATCH:
            raise UserError(
                f"vLLM does not compute the trainer's model: mismatch_kl is {mismatch:.2g} on rows without lag. Its "
                'reloads leave stale tensors in some architectures. Set infer.engine to "hf".'
            )
        return metrics

    def optimizer_step(self, optimizer: Optimizer) -> float:
        """Sum the gradient over the ranks, clip it and step. Returns its norm. One that is not finite is skipped."""
        settings, progress = self.config.train, self.progress
        self.can_checkpoint = False
        self.stopwatch.start("time_publish")
        self.writer.wait()  # it may still be writing the weights that we are about to change
        self.stopwatch.start("time_train")
        scale = self.policy.loss_scale
        norm = self.gradients.reduce() / scale
        if math.isfinite(norm):
            clipped = settings.max_grad_norm / norm if 0 < settings.max_grad_norm < norm else 1
            self.gradients.multiply(clipped / scale)
            if settings.optimizer == "adamw" and not optimizer.state:
                self._before_first_step()
            optimizer.step()
            if norm:  # an update with no signal says nothing
                progress.skipped_in_a_row = 0
            progress.loss_scale = min(progress.loss_scale * LOSS_SCALE_GROWTH, LARGEST_LOSS_SCALE)
        else:
            progress.loss_scale = max(progress.loss_scale / 8, LEAST_LOSS_SCALE)  # in case it overflowed
            progress.skipped_updates += 1
            progress.skipped_in_a_row += 1
            if progress.skipped_in_a_row >= settings.max_bad_gradients:
                raise UserError(
                    f"{progress.skipped_in_a_row} gradients in a row were not finite, the last at step "
                    f"{progress.step}. None was applied. Check the size of the advantages, or resume with a lower "
                    "train.lr. In float16, raise train.max_bad_gradients so that the loss scale can fall further."
                )
        self.gradients.zero()
        return norm

    def update_kl(self, batch: Batch) -> float | None:
        """How far the step's updates have moved the policy: the k3 estimate of KL(before || after), on a few tokens."""
        assert batch.start is not None
        probe, slots = batch.probe()
        after = self.policy.logprobs(probe, self.plan.segment_len)
        log_ratio = (after - batch.start.full_logprobs[slots]).double().clamp(-20, 20)
        return self.world.reduce_metrics({"kl": [((log_ratio.expm1() - log_ratio).sum(), len(slots))]})["kl"]

    def publish_weights(self) -> None:
        """Hand the new weights to the samplers. Above staleness 0 a thread writes them, beside the next step."""
        if self.plan.shares_gpu:
            memory.empty_cache()
            self.world.barrier()  # every rank has freed its memory before rank 0 lets the samplers go on
        self.gpu_turn.close()
        self.stopwatch.start("time_publish")
        self.progress.version = self.progress.version.next()
        self.stopwatch.seconds |= self.writer.publish()

    def log(self, metrics: Metrics, rollout_files: list[Path], batches: list[Batch]) -> None:
        """Write the step's records, and then any checkpoint that is due: a resume needs the records before it.

        It stops a run that has collapsed.
        """
        config, world, step = self.config, self.world, step_name(self.progress.step - 1)
        metrics = metrics | self.stopwatch.stop() | {"skipped_updates": self.progress.skipped_updates}
        if config.train.export_tokens:
            path = self.run.path / "tokens" / step / f"part-{world.rank:03d}-of-{world.size:03d}.parquet"
            tables = [batch.token_table(truncates(config.infer)) for batch in batches]
            rollouts.write_table(path, pa.concat_tables(tables, promote_options="default"))
        if world.rank == 0:
            rollouts.write_table(self.run.path / "trained" / step / "rows.parquet", self.trained)
            self.logger.log(self.progress.version, metrics | rollouts.timings(rollout_files), rollout_files)
        if config.checkpoint.every and self.progress.step % config.checkpoint.every == 0:
            self.writer.start_checkpoint()
        if config.train.stop_on_collapse:
            self.can_checkpoint = True
            if reason := world.on_rank_zero(lambda: self.logger.diagnosis.reason_to_stop()):
                raise UserError(reason)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and not isinstance(error, Stopped):
            if isinstance(error, Exception) and hasattr(self, "writer"):
                if self.world.rank == 0 and self.stopwatch.phase == "time_read":
                    with suppress(UserError, OSError):
                        files.write_text(self.run.refusal(), str(error))
                self.writer.save_after_error(checkpoint=self.can_checkpoint)
            self.held.__exit__(type(error), error, error.__traceback__)
            return
        with self.held:
            complete = self.finished or self._save()
            self.world.barrier()  # once one rank has exited with a status, torchrun ends the rest
            if dist.is_initialized():
                dist.destroy_process_group()
        if not complete:
            sys.exit(launch.stop_status())

    def _save(self) -> bool:
        """Write a checkpoint, and after the last step final/. False if the run has more to do."""
        config, complete = self.config, self.progress.step >= self.config.steps
        self.writer.checkpoint()
        if complete:
            way_out = "Set lora.merge to false" if config.lora.rank and config.lora.merge else "Free some host memory"
            launch.if_out_of_memory("while writing the final model", f"{way_out}, and run the same command again.")
            self.writer.write_final()
            complete = self.world.on_rank_zero(lambda: self.logger.finish(self.progress.version, launch.asked_to_stop))
        if self.world.rank == 0 and complete:
            log(f"trainer: done, the model is in {config.output_dir / 'final'}")
            if faults := [x.kind for x in self.logger.diagnosis.findings.values() if not x.solved]:
                log(f"trainer: it has findings ({', '.join(faults)}). See them with diagnose.py {config.output_dir}")
        elif self.world.rank == 0:
            log(f"trainer: stopped after step {self.progress.step}; the same command resumes from there")
        return complete

    def _before_first_step(self) -> None:
        """AdamW makes its state now."""
        model, on_gpu = self.policy.model, self.world.device.type == "cuda"
        smaller = "lower lora.rank" if self.config.lora.rank else "set lora.rank to train adapters"
        way_out = (
            f'With train.optimizer "adamw" it takes {8 * model.num_parameters(only_trainable=True) / 1e9:.2g} GB. '
            f'Set train.shard with more train.ranks, or in another output_dir {smaller} or use "sgd".'
        )
        launch.if_out_of_memory("for the optimizer's state", way_out, only_gpu=on_gpu)
        if on_gpu:  # laid into the blocks that activations have left, the state would keep those taken for good
            memory.empty_cache()

    def _write_fake(self) -> list[Path]:
        """Random tokens and rewards in a real step's shape. They lie outside rollouts/, where no real run looks."""
        config, infer, vocab_size = self.config, self.config.infer, self.limits().vocab_size
        random, prompt_len = np.random.default_rng([config.seed, self.progress.step]), config.data.fake_prompt_len
        evictions = compaction.schedule(prompt_len, infer.max_new_tokens, **dict(config.compaction))
        samples = []
        for group in range(infer.prompts_per_step):
            prompt = random.integers(vocab_size, size=prompt_len)
            for _ in range(infer.group_size):
                ids = np.concatenate([prompt, random.integers(vocab_size, size=infer.max_new_tokens)])
                samples.append(Sample(ids, prompt_len, group_id=group, reward=random.random(), evictions=evictions))
        rollouts.write(self.run.path / "fake_rollouts.parquet", samples)
        return [self.run.path / "fake_rollouts.parquet"]


class Stopwatch:
    """Divides a step's time among its phases."""

    def __init__(self) -> None:
        self.seconds: dict[str, Any] = {}
        self.phase: str | None = None
        self.began = self.since = time.perf_counter()

    def start(self, phase: str | None) -> None:
        now = time.perf_counter()
        if self.phase:
            self.seconds[self.phase] = self.seconds.get(self.phase, 0.0) + now - self.since
        self.phase, self.since = phase, now

    def stop(self) -> Metrics:
        self.start(None)
        return self.seconds | {"time_step": self.since - self.began}


@files.retried
def _digests(paths: Iterable[Path]) -> dict[Path, bytes] | None:
    """Of each file's content. None if one is not there."""
    digests = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                digests[path] = hashlib.file_digest(file, "sha1").digest()
        except FileNotFoundError:
            return None
    return digests
