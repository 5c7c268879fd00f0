"""The trainer's wait for a step's rollout files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

import compaction
import rollouts
from config import Config
from utils import wait_for


def find_files(config: Config, step: int, vocab_size: int, rank: int, group: dist.ProcessGroup | None) -> list[Path]:
    """The step's files, as rank zero finds them. `group` is None for a single process."""
    message: list[Any] = [None]
    if rank == 0 and config.data.fake:
        message = [[_write_fake(config, step, vocab_size)]]
    elif rank == 0:
        folder = rollouts.step_folder(config.output_dir, step)
        waiting = f"trainer: waiting for {folder}/part-*-of-*.parquet"
        message = [wait_for(lambda: rollouts.complete_parts(folder), waiting, quiet_seconds=10 if step else 0)]
    if group is not None:
        dist.broadcast_object_list(message, src=0, group=group)
    return message[0]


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
