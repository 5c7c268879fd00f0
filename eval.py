"""Score a model on the held-out prompts of `eval.path` or `eval.sets`, and print the result as JSON.

    python eval.py CONFIG [--model.name FOLDER] [--records FILE.parquet] [--section.key VALUE ...]
    python eval.py CONFIG --step N [--export FOLDER] [...]
    torchrun --nproc-per-node N eval.py CONFIG [...]

--step takes the run's weights after N steps, and --export writes them as an HF folder. Each sample goes into the
records, for report.py --compare. During a run, the samplers evaluate every `eval.every` steps. See docs/evaluation.md.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from flatgrpo import launch
from flatgrpo.config import Config, check_sampling, load_config
from flatgrpo.engine import load_engine
from flatgrpo.errors import UserError, log
from flatgrpo.evaluator import Evaluator, name_weights
from flatgrpo.runs import evaluation, weights
from flatgrpo.runs.evaluation import Result
from flatgrpo.task import Task
from infer import run_episode


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--step", type=int)
    for flag in ("--export", "--records"):
        parser.add_argument(flag, type=lambda text: Path(text).expanduser())
    flags, rest = parser.parse_known_args()
    config = load_config(rest, __doc__)
    if flags.export and flags.step is None:
        raise UserError("--export needs --step, which says after how many steps.")
    if not config.eval.on and not flags.export:
        raise UserError("eval.path is not set. Name the held-out prompts there, or in [[eval.sets]].")
    if config.eval.on:
        check_sampling(config)
    if flags.records:
        weights.check_outside_run(config.output_dir, flags.records, "--records")
        if flags.records.suffix != ".parquet":
            raise UserError(f"--records is {flags.records}. Name a file that ends in .parquet.")
        if os.path.lexists(flags.records):
            raise UserError(f"--records is {flags.records}, which is already there. Name a new file.")
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())

    with redirect_stdout(sys.stderr):  # standard output is for the JSON alone
        if flags.step is not None:
            config = weights.check_fits_run(config)
            found = weights.SavedStep.find(config, flags.step)
        if flags.export and rank == 0:
            found.export(flags.export)
        if config.eval.on:
            default = config.output_dir / "extra_evals" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.parquet"
            result = evaluate(config, flags.step, flags.records or default, rank, ranks)
        else:
            result = name_weights(config.model.name, found.version)
    if rank == 0:
        print(json.dumps(result | ({"export": str(flags.export)} if flags.export else {}), indent=2))


def evaluate(config: Config, step: int | None, target: Path, rank: int, ranks: int) -> Result:
    """On rank zero the result, whose records go to `target`."""
    task, version = Task(config), None
    evaluator = Evaluator(task, config)
    engine = load_engine(config, task.tokenizer, in_run=step is not None and bool(config.lora.rank))
    if step is not None:
        saved = weights.SavedStep.find(config, step)
        saved.load_into(engine)
        version = saved.version
    with tempfile.TemporaryDirectory() as folder:
        parts = [Path(folder, f"part-{part}.parquet") for part in range(ranks)]
        evaluator.play(parts[rank], engine, run_episode, version, rank, ranks)
        if ranks > 1:  # they may share no disk
            dist.init_process_group("gloo", timeout=timedelta(days=30))  # another rank may need hours more
            contents = [b""] * ranks
            dist.gather_object(parts[rank].read_bytes(), None if rank else contents)
            dist.destroy_process_group()
            if rank:
                return {}
            for part, content in zip(parts, contents, strict=True):
                part.write_bytes(content)
        result = evaluation.result_of(parts)
        try:
            evaluation.join_parts(parts, target, result)
            result["records"] = str(target)
        except UserError as error:  # the run may be someone else's, and the result is still worth having
            log(f"warning: the samples are not kept. {error} Name another place with --records.")
    return result


if __name__ == "__main__":
    launch.run_script(main, "eval")
