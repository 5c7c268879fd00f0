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
            parts = data.minibatches(samples, config.train.minibatches)
            batches = [data.shard(part, world, config.loss, config.infer.max_new_tokens) for part in parts]
            metrics = data.step_metrics(samples, config)
            trainer.record(samples, batches, metrics)
            del samples, parts  # all ranks' rows; the batches have only this rank's

            trainer.add_reference_logprobs(batches)  # and the teacher's, if there is one
            if len(batches) > 1:  # later minibatches need their log-probabilities from before any update
                trainer.score_step(batches[1:])
            metrics["lr"] = utils.set_lr(optimizer, step, config.steps, config.train)
            for _ in range(config.train.updates_per_batch):
                updates = []
                for batch in batches:
                    update = trainer.forward_backward(batch, loss.grpo_loss, loss.penalties)  # as a prefix tree
                    update["grad_norm"] = trainer.optimizer_step(optimizer)  # all-reduce, clip, step
                    updates.append(update)
            metrics["update_kl"] = trainer.update_kl(batches[0])

            trainer.publish_weights()
            trainer.log(metrics | data.update_metrics(updates), files, batches)


if __name__ == "__main__":
    launch.run_script(main, "trainer")
