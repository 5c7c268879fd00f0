"""The trainer's wait for a step's rollouts. Rank zero looks for the files, and broadcasts their names."""

import hashlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from flatgrpo import compaction, launch as processes, nfs, rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import POLL_SECONDS, wait_for
from flatgrpo.runs.metrics import Metrics
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import distributed as ranks
from flatgrpo.trainer.distributed import World

FAILED_STEPS = 5
Stamped = dict[Path, bytes]  # files, with digests of their contents


def wait(
    config: Config, version: Version, vocab_size: int, world: World, stop: Callable[[], bool] = processes.asked_to_stop
) -> list[Path]:
    """The files of the step that follows `version`, or none if any rank must `stop`.

    The ranks meet every second, so however slow a sampler is, no collective waits for it.
    """
    step = version.number
    folder = rollouts.step_folder(config.output_dir, step)
    watch = config.output_dir, folder.parent, folder

    def announced(parts: list[Path]) -> Stamped | None:
        return _stamped(parts) if world.size > 1 else dict.fromkeys(parts, b"")

    def look() -> Stamped | None:
        if config.data.fake:
            return announced([_write_fake(config, step, vocab_size)])
        for poll in range(round(1 / POLL_SECONDS)):
            if poll % round(nfs.REFRESH_SECONDS / POLL_SECONDS) == 0:
                nfs.refresh(*watch)
            # A sampler that outlived an earlier trainer may have added a file. It replaces that file itself.
            if (parts := rollouts.complete_parts(folder)) and all(rollouts.is_live(p, version) for p in parts):
                return announced(parts)
            time.sleep(POLL_SECONDS)
        return None

    def meet() -> Stamped | None:
        return ranks.from_zero(world, look) if ranks.lowest(world, int(not stop())) else {}

    quiet = float("inf") if world.rank else 60 if step else 1
    files = wait_for(meet, f"trainer: waiting for {folder}/part-*-of-*.parquet", quiet)
    # On another machine a file may show late, or its name may still lead to the one that a resume has abandoned.
    if not ranks.lowest(world, int(not world.rank or nfs.shows(lambda: _stamped(files) == files, *watch))):
        raise UserError(
            f"Some ranks do not see the files that rank 0 sees in {folder}. Put output_dir on a file system that all "
            "machines share, and never replace a rollout file once it has its name."
        )
    return list(files)


@nfs.retried
def _stamped(files: Iterable[Path]) -> Stamped | None:
    stamps = {}
    for path in files:
        try:
            with path.open("rb") as file:
                stamps[path] = hashlib.file_digest(file, "sha1").digest()
        except FileNotFoundError:
            return None
    return stamps


def watch_rewards() -> Callable[[Metrics, list[Path]], None]:
    """A check of each step's metrics and files: has a reward, whose failures are let pass, stopped working?"""
    in_a_row = 0

    def check(seen: Metrics, files: list[Path]) -> None:
        nonlocal in_a_row
        in_a_row = in_a_row + 1 if seen["invalid_frac"] == 1 and seen.get("reward_error_frac") else 0
        if in_a_row >= FAILED_STEPS:
            cause = next(r["scoring_error"] for path in files for r in rollouts.stream(path) if "scoring_error" in r)
            raise UserError(f"{in_a_row} steps in a row have had no valid sample, since a reward fails. {cause}")

    return check


def _write_fake(config: Config, step: int, vocab_size: int) -> Path:
    """Random tokens and rewards in a real step's shape. They lie outside rollouts/, where no real run looks."""
    random, infer = np.random.default_rng([config.seed, step]), config.infer
    window, stride = config.compaction.window_size, config.compaction.stride
    evictions = compaction.schedule(config.data.fake_prompt_len, infer.max_new_tokens, window, stride)
    records = []
    for group in range(infer.prompts_per_step):
        prompt = random.integers(vocab_size, size=config.data.fake_prompt_len)
        for _ in range(infer.group_size):
            ids = np.concatenate([prompt, random.integers(vocab_size, size=infer.max_new_tokens)])
            record = {"input_ids": ids, "prompt_len": len(prompt), "group_id": group, "reward": random.random()}
            records.append(record | {"evictions": evictions})
    rollouts.write(path := config.output_dir / "fake_rollouts.parquet", records)
    return path
