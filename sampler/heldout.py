"""Evaluation during a run. Each sampler scores its share of the prompts, and the last to finish joins the shares."""

import json
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from transformers import PreTrainedModel

from config import Config
from eval import score_share, summarise
from runfolder import metrics, storage, versions
from runfolder.versions import Version
from sampler.task import Task
from support.utils import log, remove, step_name, wait_for, write_json


def is_due(config: Config, step: int) -> bool:
    return bool(config.eval.path) and (step == config.steps or step % (config.eval.every or config.steps) == 0)


def needs(config: Config, version: Version, worker: int) -> bool:
    """Whether this sampler has a share to score, or finds shares that nobody lived to join."""
    if not is_due(config, version.number):
        return False
    written = [path.exists() for path in _shares(config, version)]  # first: they go once the result is there
    return (not written[worker] or all(written)) and not _is_recorded(config, version)


def evaluate(model: PreTrainedModel, task: Task, config: Config, version: Version, worker: int) -> None:
    shares, step = _shares(config, version), version.number
    scores = None if shares[worker].exists() else score_share(model, task, config, worker, len(shares))
    with wait_for(lambda: storage.try_lock(config.output_dir, "evaluation"), "sampler: waiting for another", 60):
        newest = versions.newest(config.output_dir)
        if _is_recorded(config, version) or not (newest and newest.descends_from(version.id)):  # or else abandoned
            return
        if scores is not None:
            write_json(shares[worker], scores)
        if not all(path.exists() for path in shares):
            return
        result = summarise([score for path in shares for score in json.loads(path.read_text())], task, config)
        write_json(_result(config, version), {"step": step, "weights_id": version.id} | result)
        for folder in (config.output_dir / "evals").glob(".shares-*"):  # also those that a killed sampler left
            remove(folder)
    with SummaryWriter(config.output_dir / "tensorboard" / "eval", purge_step=step) as writer:
        metrics.to_tensorboard(writer, step, result, prefix="eval/")
    shown = "".join(f"{name} {result[name]:.3f}  " for name in ("accuracy", "reward") if result[name] is not None)
    log(f"held-out after {step} steps: {shown}({result['scored']} of {result['prompts']} prompts scored)")


def _result(config: Config, version: Version) -> Path:
    return config.output_dir / "evals" / f"{step_name(version.number)}.json"


def _is_recorded(config: Config, version: Version) -> bool:
    try:
        return json.loads(_result(config, version).read_text())["weights_id"] == version.id
    except FileNotFoundError:
        return False


def _shares(config: Config, version: Version) -> list[Path]:
    folder, workers = config.output_dir / "evals" / f".shares-{version.id}", config.infer.workers
    return [folder / f"{worker}-of-{workers}.json" for worker in range(workers)]
