"""Check the settings and the data, start the samplers and the trainer on this machine, and stop them all together.

    python run.py [CONFIG] [--check] [--section.key VALUE ...]

With no CONFIG it runs configs/quickstart.toml. The same command resumes a run that was stopped or killed.
--check only estimates the memory, shows one group of each source from the newest weights, and tries trivial replies.
From a notebook or a program, call `run`.
"""

import json
import os
import sys

from flatgrpo import SCRIPTS, launch
from flatgrpo.config import Config, check_sampling, check_training, file_and_flags, load_config
from flatgrpo.errors import UserError
from flatgrpo.files import write_text
from flatgrpo.flags import config_text
from flatgrpo.launch import Child
from flatgrpo.notebook import run as run  # for notebooks
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import RunDir
from flatgrpo.runs.sharing import Trackers, check_trackers

CLOSE_SECONDS = 30  # for a sampler that is stopped to close its environments
CHECKED = "FLATGRPO_CHECKED"  # in the environment: the result of `preflight`, as JSON


def main() -> int:
    arguments = [word for word in sys.argv[1:] if word != "--check"]
    config = load_config(arguments, __doc__)
    if "--check" in sys.argv:
        import infer  # only now, like all that brings in torch, so that a mistyped key is reported at once
        from flatgrpo import preview

        preview.check(config, infer.run_episode, infer.sample_step)
        return 0
    if CHECKED not in os.environ:
        # Start afresh after the checks, or the libraries and the data would stay in memory for the whole run.
        os.environ[CHECKED] = json.dumps(preflight(config))
        os.execv(sys.executable, [sys.executable, __file__, *arguments])
    digests, cores, gpus = json.loads(os.environ.pop(CHECKED))
    trainer_environment, sampler_environments = divide_hardware(config, cores, gpus)

    trainer = Child("trainer", [str(SCRIPTS / "train.py"), *arguments], trainer_environment)
    if config.train.ranks > 1:
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={config.train.ranks}"]
        trainer.arguments[:0] = [str(SCRIPTS / "processes.py"), *options, "--"]
    else:  # torchrun would only cost time and memory. A cluster may have set these variables, which accelerate reads.
        trainer.environment |= {"WORLD_SIZE": "1", "PMI_SIZE": "1", "LOCAL_RANK": "-1"}
    # A sampler that is started again reads a copy of the config: by then the file may be edited for the next run.
    file, flags = file_and_flags(arguments)
    copy, script = config.output_dir.absolute() / "launched.toml", str(SCRIPTS / "infer.py")
    samplers = []
    for worker, environment in enumerate(sampler_environments):
        own = [*flags, f"--worker={worker}"]
        samplers.append(Child(f"sampler {worker}", [script, str(file), *own], environment, [script, str(copy), *own]))

    run_dir = RunDir(config)
    with run_dir.claim("launcher"):
        # The trainer does this too, but by then the samplers could have taken up weights that it abandons.
        with run_dir.claim("trainer"):
            progress = Resume(run_dir).begin(digests)
        with Trackers(run_dir, progress):  # even a finished run may have something left to send
            if progress is None:
                return 0
            write_text(copy, config_text(file), config._file_mode)
            return launch.supervise(trainer, samplers, CLOSE_SECONDS if config.environment.name else 0)


def preflight(config: Config) -> tuple[dict[str, str], int, list[str]]:
    """Find what is wrong with the settings or the data, and plan the memory. Returns digests, cores and GPUs."""
    check_training(config)
    check_trackers(config.log)
    if not config.data.fake:
        check_sampling(config)
    import torch

    from flatgrpo import memory, preview
    from flatgrpo.runs import weights
    from flatgrpo.trainer import loss_terms

    weights.snapshot_bases(config)
    config = weights.with_snapshots(config)
    loss_terms.check_sources(config)
    memory.check_compaction(config)
    digests, prompt_lengths = ({}, []) if config.data.fake else preview.check_task(config)
    os.environ |= memory.plan_run(config, prompt_lengths)
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return digests, torch.get_num_threads(), gpus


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


if __name__ == "__main__":
    launch.run_script(main, "launcher")
