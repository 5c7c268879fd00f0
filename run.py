"""Check the settings and the data, start the samplers and the trainer on this machine, and stop them all together.

    python run.py [CONFIG] [--check] [--section.key VALUE ...]

With no CONFIG it runs configs/quickstart.toml. The same command resumes a run that was stopped or killed.
--check only estimates the memory, and shows one group of each source: its prompt, completions and rewards.
From a notebook or a program, call `run`.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from flatgrpo import launch as processes
from flatgrpo.config import Config, check_sampling, check_training, file_and_flags, load_config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic
from flatgrpo.flags import config_text
from flatgrpo.launch import Child
from flatgrpo.notebook import run as run  # for notebooks
from flatgrpo.runs import borrowed, model_card as card, resume, storage, trackers

HERE = Path(__file__).parent
CLOSE_SECONDS = 30  # for a sampler that is stopped to close its environments
CHECKED, ROWS = "FLATGRPO_CHECKED", "FLATGRPO_ROWS"  # in the environment: what the checks found


def divide_hardware(config: Config, cores: int, gpus: list[str]) -> tuple[dict[str, str], list[dict[str, str]]]:
    """Environment variables for the trainer's ranks, and for each sampler."""
    ranks, workers = config.train.ranks, 0 if config.data.fake else config.infer.workers
    # At staleness 0 the two sides take turns, so each may have every core.
    take_turns = config.infer.max_staleness == 0 or workers == 0
    per_rank = max(1, cores // (ranks if take_turns else ranks + workers))
    for_samplers = cores if take_turns else cores - per_rank * ranks
    trainer = {"OMP_NUM_THREADS": str(per_rank)}
    samplers = [{"OMP_NUM_THREADS": str(max(1, for_samplers // workers))} for _ in range(workers)]
    if gpus:
        if ranks > len(gpus):
            raise UserError(f"train.ranks is {ranks}, and each rank needs a GPU of its own. Lower it to {len(gpus)}.")
        trainer["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:ranks])
        spare = gpus[ranks:] or gpus[::-1]  # with none left over, samplers use the ranks'
        for worker, sampler in enumerate(samplers):
            sampler["CUDA_VISIBLE_DEVICES"] = spare[worker % len(spare)]
    return trainer, samplers


def preflight(config: Config) -> tuple[int, list[str]]:
    """Find what is wrong with the settings or the data before anything starts. Returns the cores and the GPUs."""
    check_training(config)
    trackers.check(config)
    if not config.data.fake:
        check_sampling(config)
    import torch  # only now, so that a mistyped key is reported at once

    from flatgrpo import preview
    from flatgrpo.memory import facts
    from flatgrpo.prompts import curriculum, mixing
    from flatgrpo.task import load_task
    from flatgrpo.trainer import loss_terms as terms

    borrowed.keep(config)
    terms.check_sources(config := borrowed.resolved(config))
    if task := None if config.data.fake else load_task(config, check_prompts=True):
        os.environ[ROWS] = mixing.digest(curriculum.load(task, config).sources)
    facts.hand_down(preview.survey(task, config))
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return torch.get_num_threads(), visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def check_one_group(config: Config) -> None:
    check_sampling(config)
    import infer
    from flatgrpo import preview, task
    from flatgrpo.engine import engines

    one_group = {"prompts_per_step": 1, "workers": 1, "resample_rounds": 0}
    whole = borrowed.resolved(config)
    config = whole.model_copy(update={"infer": config.infer.model_copy(update=one_group)})
    preview.show_memory(loaded := task.load_task(config, check_prompts=True), whole)
    drawn = {source.name: loaded.mix[source.name] for source in config.data.mix if source.weight}
    model = engines.load(config)
    for alone in [replace(loaded, train=source, mix={}) for source in drawn.values()] or [loaded]:
        if drawn:
            log(f'\nSource "{alone.train.label}"')
        preview.show(infer.roll_out(model, alone, config, 0, 0, {}), alone, config)


def main() -> int:
    config = load_config([word for word in sys.argv[1:] if word != "--check"], __doc__)
    if "--check" in sys.argv:
        check_one_group(config)
        return 0
    if CHECKED not in os.environ:
        # Start afresh, or the libraries and the data would stay in this process's memory for the whole run.
        os.environ[CHECKED] = json.dumps(divide_hardware(config, *preflight(config)))
        os.execv(sys.executable, [sys.executable, __file__, *sys.argv[1:]])
    trainer, samplers = json.loads(os.environ.pop(CHECKED))

    settings = sys.argv[1:]
    command, ranks = [str(HERE / "train.py"), *settings], config.train.ranks
    if ranks > 1:
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command = [str(HERE / "processes.py"), *options, "--", *command]
    else:  # torchrun would only cost time and memory. A cluster may have set these, which accelerate reads.
        trainer |= {"WORLD_SIZE": "1", "PMI_SIZE": "1", "LOCAL_RANK": "-1"}
    children = [Child("trainer", command, trainer)]
    # By the time that a sampler is started again, the file may have been edited for the next experiment.
    (file, flags), copy = file_and_flags(settings), config.output_dir / "launched.toml"
    grace = CLOSE_SECONDS if config.environment.name else 0
    for worker, environment in enumerate(samplers):
        script, which = str(HERE / "infer.py"), f"--worker={worker}"
        again = [script, str(copy.absolute()), *flags, which]
        children.append(Child(f"sampler {worker}", [script, *settings, which], environment, again))
    with storage.claim(config.output_dir, "launcher"):
        # The trainer does this too, but by then the samplers could have taken up weights that it abandons.
        with storage.claim(config.output_dir, "trainer"):
            progress = resume.begin(config, os.environ.pop(ROWS, None))
        with trackers.following(config, progress):  # also a finished run may have something left to send
            if progress:
                with atomic(copy) as temporary:
                    temporary.write_text(config_text(file), encoding="utf-8")
            if not (status := processes.supervise(children[0], children[1:], grace) if progress else 0):
                card.write(config.output_dir, only_if_incomplete=True)
            return status


if __name__ == "__main__":
    processes.run_script(main, "launcher")
