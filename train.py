"""One trainer rank: read a step's rollouts, take a GRPO step, publish the weights.

    torchrun --nproc-per-node N train.py CONFIG [--section.key VALUE ...]

`accelerate launch` and `python` work too. The rollouts come from infer.py, or from any program that writes the
same files; `--data.fake true` trains on random tokens with no sampler. The same command resumes a run.
"""

from contextlib import ExitStack

import torch

import data
import loss
from flatgrpo import launch as processes, rollouts, trained
from flatgrpo.config import Config, check_training, load_config
from flatgrpo.errors import log
from flatgrpo.model import loading as models
from flatgrpo.runs import best, borrowed, metrics, model_card as card, resume, storage, trackers
from flatgrpo.runs.metrics import Metrics, timed
from flatgrpo.runs.resume import Progress
from flatgrpo.trainer import (
    backward,
    checkpoint,
    distributed as ranks,
    inbox,
    loss_terms as terms,
    optimize,
    room,
    token_export,
)
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.loading import load_policies
from flatgrpo.trainer.weight_sync import Handover


def main() -> int:
    config = load_config(description=__doc__)
    check_training(config)
    trackers.check(config)
    borrowed.keep(config)
    terms.check_sources(borrowed.resolved(config))
    world = ranks.join()
    with ExitStack() as lock:
        ranks.from_zero(world, lambda: bool(lock.enter_context(storage.claim(config.output_dir, "trainer"))))
        progress = ranks.from_zero(world, lambda: resume.begin(config))
        if world.rank == 0 and not processes.launched():  # or run.py does it
            lock.enter_context(trackers.following(config, progress))
        finished = progress is None or train(room.settled(borrowed.resolved(config), world), progress, world)
        if finished and world.rank == 0:
            card.write(config.output_dir, only_if_incomplete=progress is None)
        ranks.leave(world)
    return 0 if finished else processes.stop_status()


def train(config: Config, progress: Progress, world: World) -> bool:
    """Go on from `progress`. False if SIGTERM or Ctrl-C came before the last step."""
    rank, device, name = world.rank, world.device, config.model.name
    all_have_bfloat16 = ranks.lowest(world, int(models.compute_dtype(config.model.dtype, device) == torch.bfloat16))
    dtype = torch.bfloat16 if all_have_bfloat16 else torch.float32
    policy, reference, teacher = load_policies(config, dtype, world)
    model, optimizer = policy.model, optimize.make_optimizer(policy, config.train)
    vocab_size, context = model.config.get_text_config().vocab_size, models.context_length(model.config)
    temperature, window = config.infer.temperature, config.compaction.window_size
    facts = {"compute_dtype": str(dtype), "world_size": world.size, "model_revision": models.revision(name)}
    ranks.from_zero(world, lambda: resume.record_facts(config, progress, **facts))
    handover = Handover(model, optimizer, progress, dtype, config, world)

    if progress.step:
        checkpoint.load(model, optimizer, progress, config, world)
    with best.trainer_lock(config, rank):  # no new result comes before the old ones are judged
        if progress.step:
            handover.publish(now=True)
        if config.eval.keep_best and rank == 0:
            best.take_up(config, progress.version)
    if rank == 0:
        record = metrics.recorder(config, dtype, progress.step)
        doing = f"resuming after step {progress.step} in" if progress.step else "writing to"
        log(f"trainer: {name} in {dtype} on {world.size} x {device.type}, {doing} {config.output_dir}")

    check_rewards = inbox.watch_rewards()
    processes.defer_sigterm()
    for step in range(progress.step, config.steps):
        stats: Metrics = {"lr": optimize.set_lr(optimizer, config, step)}
        limits = rollouts.Limits(step, config.infer.max_staleness, vocab_size, context, temperature, window)
        with timed(stats, "time_step"):
            with timed(stats, "time_wait"), handover.save_on_error():
                files = inbox.wait(config, progress.version, vocab_size, world, handover.must_stop)
            if not files:
                break
            with timed(stats, "time_read"), handover.save_on_error():
                rows = data.read_step(files, limits, config, rank)
                data.add_advantages(rows, config)  # loss.group_advantages
                batch, seen = data.rank_batch(rows, files, limits, config, world)
                check_rewards(seen, files)
                used = trained.table(rows, [term.label() for term in config.loss.terms().values()])
                del rows  # with a mask or weight function of the user's, they hold the whole step
            end_turn = room.take_turn(config, world)  # on a GPU that a sampler shares
            with timed(stats, "time_train"), handover.save_on_error(unless=world.size > 1):
                backward.score_frozen(reference, teacher, batch, config)
            for updates in range(config.train.updates_per_batch):
                with timed(stats, "time_train"), handover.save_on_error(unless=updates > 0 or world.size > 1):
                    stats |= backward.loss_and_backward(policy, batch, loss.grpo_loss, config)
                with timed(stats, "time_publish"):
                    handover.wait()  # it may still be writing what the update changes
                with timed(stats, "time_train"):
                    stats |= optimize.update(policy, optimizer, config.train, progress)
            end_turn()
            with timed(stats, "time_publish"):
                progress.version = progress.version.next()
                stats |= handover.publish()
        if config.train.export_tokens:
            token_export.write(config, step, rank, world.size, batch)
        if rank == 0:
            trained.write(config.output_dir, step, used)
            record(step, seen | stats | rollouts.timings(files), files)
            resume.prune_rollouts(config, progress.step)
        if config.checkpoint.every and progress.step % config.checkpoint.every == 0:
            handover.start_checkpoint()

    handover.save()
    if finished := progress.step >= config.steps:
        room.finishing(config)
        handover.finish()
    if rank == 0:
        stopped = f"stopped after step {progress.step}; the same command resumes from there"
        log(f"trainer: done, the model is in {config.output_dir / 'final'}" if finished else f"trainer: {stopped}")
    return finished


if __name__ == "__main__":
    processes.run_script(main, "trainer")
