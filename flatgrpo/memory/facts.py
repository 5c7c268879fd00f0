"""What the settings do not say: the memory that a run has, and how long its prompts are.

run.py looks once, before anything starts, and hands the result down in the environment. So both sides divide the same
numbers, whichever allocates first. A script that is started by hand goes by the total memory, for the same reason.
"""

import json
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from flatgrpo.config import Config, Section
from flatgrpo.errors import UserError
from flatgrpo.model import loading as models

VARIABLE = "FLATGRPO_SIZING"
# By version of cgroups: the folder under the root, the file with the limit, and the line of memory.stat with the use.
CGROUPS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


class Facts(Section):
    gpus: NonNegativeInt = 0  # of the whole run
    gpu_gb: NonNegativeFloat = 0.0  # of each
    nodes: PositiveInt = 1
    host_gb: NonNegativeFloat = 0.0  # of each
    bfloat16: bool = False  # whether the device has it
    prompt_tokens: PositiveInt = 512  # on average
    longest_prompt: PositiveInt = 512

    def dtype(self, config: Config) -> torch.dtype:
        native = "bfloat16" if self.bfloat16 else "float32"
        return getattr(torch, native if config.model.dtype == "auto" else config.model.dtype)

    def crowd(self, config: Config) -> tuple[bool, int]:
        """Whether samplers are on the ranks' devices, and the most on one. It is how run.py divides the GPUs."""
        workers, spare = 0 if config.data.fake else config.infer.workers, max(0, self.gpus - config.train.ranks)
        return workers > 0 and not spare, math.ceil(workers / (spare or self.gpus or self.nodes))

    def take_turns(self, config: Config) -> bool:
        """Whether the sides have one GPU's working memory in turn."""
        return self.gpus > 0 and self.crowd(config)[0] and config.infer.max_staleness == 0


def before_start(config: Config, prompt_lengths: list[int]) -> Facts:
    """For run.py: what is free now, of the machine whose GPUs it divides."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    used = range(min(gpus, config.train.ranks + config.infer.workers * (not config.data.fake)))
    free = min((torch.cuda.mem_get_info(index)[0] for index in used), default=0)
    return _facts(config, gpus, free, host_memory()[1], prompt_lengths)


def hand_down(facts: Facts) -> None:
    os.environ[VARIABLE] = facts.model_dump_json()


def of_run(config: Config) -> Facts:
    """For either side. Started by hand, it has a GPU to itself if CUDA_VISIBLE_DEVICES chose one for it."""
    if not torch.cuda.is_available():
        return _facts(config, 0, 0, host_memory()[0], [])
    gpus = config.train.ranks + config.infer.workers * ("CUDA_VISIBLE_DEVICES" in os.environ)
    return _facts(config, gpus, torch.cuda.get_device_properties().total_memory, host_memory()[0], [])


def _facts(config: Config, gpus: int, gpu: int, host: int, lengths: list[int]) -> Facts:
    """What the environment says goes before what was found."""
    bfloat16 = models.compute_dtype("auto", torch.device("cuda" if gpus else "cpu")) == torch.bfloat16
    found = {"gpus": gpus, "gpu_gb": gpu / 1e9, "host_gb": host / 1e9, "bfloat16": bfloat16}
    if lengths := [config.data.fake_prompt_len] if config.data.fake else lengths:
        found |= {"prompt_tokens": math.ceil(sum(lengths) / len(lengths)) or 1, "longest_prompt": max(lengths) or 1}
    try:
        return Facts.model_validate(found | json.loads(os.environ.get(VARIABLE) or "{}"))
    except (ValueError, TypeError):
        raise UserError(
            f"{VARIABLE} is {os.environ[VARIABLE]}. Set it to a JSON object with numbers for some of "
            f"{', '.join(Facts.model_fields)}, or unset it."
        ) from None


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and free bytes, within the limits of this process's cgroup and of those above it."""
    memory, listing = psutil.virtual_memory(), root / "proc/self/cgroup"
    total, free = memory.total, memory.available
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, kind, name = line.split(":", 2)
        # A container sees its own group at the root, so the named folder need not exist.
        for group in (own := Path(name.lstrip("/")), *own.parents) if kind in CGROUPS else ():
            folder, (limit_file, used) = root / "sys/fs/cgroup" / kind / group, CGROUPS[kind]
            with suppress(OSError, ValueError, KeyError):  # no such file, or "max"
                total = min(total, limit := int((folder / limit_file).read_text()))
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                free = min(free, max(0, limit - int(counts[used])))
    return total, min(total, free)
