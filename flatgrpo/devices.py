"""Copy values to a GPU without making the host wait, and say why a GPU goes unused."""

import os
import shutil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatgrpo.errors import log_once


def to_device(values: Any, device: torch.device) -> Tensor:
    """A list, an array or a tensor on the host. A plain `.to` would wait for all that the GPU has been given."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def warn_of_unused_gpu() -> None:
    if torch.cuda.is_available() or not shutil.which("nvidia-smi") or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    cause = "This build of torch has no CUDA. Install one that has."
    if torch.version.cuda:
        cause = f"torch needs a driver for CUDA {torch.version.cuda}. See if nvidia-smi shows a GPU and that version."
    log_once(f"warning: NVIDIA's driver is installed, but the run uses the CPU. {cause}")
