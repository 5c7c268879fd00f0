"""The trainer: read a step's rollouts, take a GRPO step on them, and publish the new weights.

    torchrun --nproc-per-node N train.py CONFIG [--section.key VALUE ...]

`accelerate launch` and `python` work too. The rollouts come from infer.py, or from any program that writes the same
files. `--data.fake true` trains on random tokens with no sampler. The same command resumes a run.

loss.py has the objective, data.py turns the files into a batch, and utils.py has the optimizer and its schedule.
"""

import data
import loss
import utils
from flatgrpo import launch
from flatgrpo.config import load_config
from flatgrpo.trainer.trainer import Trainer


def main() -> None:
    # Trainer joins the ranks, resumes the run folder and loads the models. It saves on a signal or an error.
    with Trainer(load_config(description=__doc__), utils.step_line) as trainer:
        if trainer.finished:
            return
        config, world = trainer.config, trainer.world
        optimizer = trainer.restore(utils.make_optimizer(trainer.policy, config.train))

        for step in trainer.steps():
            files = trainer.wait_for_rollouts()  # rank 0 lists and broadcasts
            samples = data.read(files, trainer.limits(), config, world.rank)
            data.add_advantages(samples, loss, config.loss, config.infer.max_new_tokens)
            batch = data.shard(samples, world, config.loss, config.infer.max_new_tokens)
            metrics = data.step_metrics(samples, config)
            trainer.record(samples, batch, metrics)
            del samples  # all ranks' rows; the batch has only this rank's

            trainer.add_reference_logprobs(batch)  # and the teacher's, if there is one
            metrics["lr"] = utils.set_lr(optimizer, step, config.steps, config.train)
            for _ in range(config.train.updates_per_batch):
                metrics |= trainer.forward_backward(batch, loss.grpo_loss, loss.penalties)  # a prefix tree, in segments
                metrics["grad_norm"] = trainer.optimizer_step(optimizer)  # all-reduce, clip, step

            trainer.publish_weights()
            trainer.log(metrics, files, batch)


if __name__ == "__main__":
    launch.run_script(main, "trainer")
