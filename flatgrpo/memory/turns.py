"""On-policy on one GPU, a side has the working memory only during its turn, and frees it before the other's begins.

The run folder's files mostly keep the sides apart already. The locks also cover an evaluation after a resume, which
may be due while the trainer finds its rollouts waiting.
"""

import gc
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch

from flatgrpo.config import Config
from flatgrpo.files import wait_for
from flatgrpo.runs import storage


def take(config: Config, workers: Iterable[int], side: str) -> ExitStack:
    """A sampler takes its own turn, and the trainer that of every sampler. It ends with the result's `with` block."""
    with ExitStack() as locks:
        for worker in workers:
            lock = partial(storage.try_lock, config.output_dir, f"turn-{worker}")
            locks.enter_context(wait_for(lock, f"{side}: waiting for the other side to free the GPU", 60))
        return locks.pop_all()


def give_back() -> None:
    """Return to the driver what torch keeps for tensors to come."""
    gc.collect()
    torch.cuda.empty_cache()
