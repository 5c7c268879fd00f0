"""Load backend.cpp, and have it serve every op that has a CPU kernel."""

import collections
import ctypes
import importlib.util
import sys
from functools import partial

import torch

MOST_DEVICES = 8
lib = ctypes.CDLL(f"{sys.prefix}/libfakecuda.so")
lib.counter.restype, lib.begin_capture.restype = ctypes.c_long, ctypes.c_void_p
# Waits of the host for the device, kernels launched, bytes allocated, and the most of those so far.
syncs, launches, held, peak = (partial(lib.counter, which) for which in range(4))
seen = collections.Counter()  # captures, replays, attention kernels and collectives
own_kernels = torch.library.Library("aten", "IMPL")


def serve(namespace, names):
    lib.serve(namespace.encode(), (ctypes.c_char_p * (len(names) + 1))(*map(str.encode, names), None))


def install():
    if importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes  # noqa: F401 (while there is no GPU, it registers only its CPU kernels)

        serve("bitsandbytes", ["bitsandbytes::gemm_4bit", "bitsandbytes::dequantize_4bit"])
    lib.install(MOST_DEVICES)

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [x for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::") and has_kernel(x, "CPU")]
    setters = [name for name in names if name.startswith("aten::set_")]
    generic = ["aten::copy_", "aten::_grouped_mm", "aten::convolution", "aten::convolution_backward"]
    serve("aten", [name for name in names if name not in [*setters, "aten::histc"]] + generic)

    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for name in setters:  # they touch no memory
        op = getattr(torch.ops.aten.set_, name.partition(".")[2] or "default")
        own_kernels.impl(op, lambda *arguments, op=op, **options: op.redispatch(on_cpu, *arguments, **options), "CUDA")
    own_kernels.impl("histc", histc, "CUDA")
    own_kernels.impl("record_stream", lambda *_: None, "CUDA")
    own_kernels.impl("bmm.dtype", lambda a, b, dtype: torch.bmm(a.to(dtype), b.to(dtype)), "CUDA")
    torch.UntypedStorage.resize_ = resize_storage


def histc(x, bins=100, min=0, max=0):
    """CUDA's takes integers too."""
    return torch.histc(x.float(), bins, min, max, out=x.new_empty(bins, dtype=torch.float32)).to(x.dtype)


def resize_storage(storage, size, on_host=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return on_host(storage, size)
    lib.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_long(size))
    return storage
