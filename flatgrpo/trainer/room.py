"""The trainer's part of the memory: the size of its passes, its turn on a shared GPU, and advice if it runs out."""

from collections.abc import Callable
from contextlib import ExitStack

from flatgrpo import launch as processes
from flatgrpo.config import Config
from flatgrpo.errors import log
from flatgrpo.files import write_json
from flatgrpo.memory import facts, plan, turns
from flatgrpo.memory.estimate import Job
from flatgrpo.runs import resume
from flatgrpo.trainer import distributed as ranks
from flatgrpo.trainer.distributed import World

USABLE_ON_RESUME = 0.95  # of a device, so that a little less free memory changes nothing


def settled(config: Config, world: World) -> Config:
    """The settings with the true number of ranks, and a number for `train.segment_len`. Call it before loading."""
    processes.if_out_of_memory("while loading the models", plan.smaller_model(config, trains=True))
    config = config.model_copy(update={"train": config.train.model_copy(update={"ranks": world.size})})
    config.train.segment_len = ranks.from_zero(world, lambda: segment_len(Job(config, facts.of_run(config))))
    return config


def segment_len(job: Job) -> int:
    """The cuts change the rounding, and a detached gradient, so a run with a checkpoint keeps the length that it chose.

    Without one, the record may be of a start that did not fit, with other settings or even another model.
    """
    path, asked = job.config.output_dir / "cache" / "trainer.json", job.config.train.segment_len
    if asked != "auto":
        if path.exists():
            write_json(path, {"segment_len": asked, "automatic": False})
        return asked
    length = (made := plan.make(job)).segment_len
    resumes = path.exists() and resume.checkpointed_step(job.config.output_dir)
    if resumes and (stored := resume.read_json(path, "Delete it."))["automatic"]:
        if stored["segment_len"] <= plan.make(job, USABLE_ON_RESUME, stored["segment_len"]).segment_len:
            length = stored["segment_len"]
        else:
            log(f"trainer: passes of {stored['segment_len']} tokens, as before, no longer fit.")
    log(f"trainer: a pass has up to {length} tokens.")
    if processes.launched():  # only run.py has the facts
        for warning in plan.warnings(job, made):
            log(warning)
    write_json(path, {"segment_len": length, "automatic": True})
    return length


def take_turn(config: Config, world: World) -> Callable[[], None]:
    """Call it before a step's passes, and its result after the last update."""
    locks = ExitStack()

    def take() -> bool:
        if (known := facts.of_run(config)).take_turns(config):
            locks.enter_context(turns.take(config, range(config.infer.workers), "trainer"))
        return known.gpus > 0 and known.crowd(config)[0]

    def end() -> None:
        if shared:  # also where both work at once: over steps of other shapes, what torch keeps would grow
            turns.give_back()
            ranks.lowest(world, 0)  # every rank has, before rank zero lets the samplers go
        locks.close()

    shared = ranks.from_zero(world, take)
    return end


def finishing(config: Config) -> None:
    """Call it before writing final/."""
    merges = config.lora.rank and config.lora.merge
    way_out = "Set lora.merge to false" if merges else "Free some host memory"
    processes.if_out_of_memory("while writing the final model", f"{way_out}, and run the same command again.")
