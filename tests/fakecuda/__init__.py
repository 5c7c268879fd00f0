"""A simulated GPU for a CPU build of torch. `make test-gpu` builds it, and runs the tests marked `cuda` on it.

With FAKE_CUDA set to h100, a100 or t4, every Python that the tests start imports this package after torch. Tensors then
really are on `cuda:N`, in host memory. backend.cpp serves each CUDA op by checking its placement and running its CPU
kernel. Mixed devices, `.numpy()`, a CPU generator, use after a fork and a host read during a capture all raise. A graph
records its launches, and replays them with no Python.

It shows logic and counts. It cannot show real kernels' limits and rounding, Triton, races between streams, the graphs'
memory pool, or speed. It leans on the internals of torch 2.13, and its list of ops that wait for the device is our own.
"""

import torch._dynamo  # noqa: F401 (before torch.cuda is changed)

from fakecuda import backend, kernels, nccl, runtime
from fakecuda.backend import held, launches, peak, seen, syncs

__all__ = ["held", "launches", "peak", "seen", "syncs"]

for part in (backend, runtime, kernels, nccl):
    part.install()
