"""torch.cuda: the card, streams, events and graphs. The variables are read anew at each call."""

import contextlib
import ctypes
import os
from types import SimpleNamespace

import torch

from fakecuda.backend import held, lib, peak, seen

CARDS = {"h100": (9, 0, 85e9), "a100": (8, 0, 85e9), "t4": (7, 5, 15.6e9)}  # compute capability and bytes


def card(*_):
    major, minor, size = CARDS[os.environ["FAKE_CUDA"]]
    sizes = dict(multi_processor_count=132, memory_clock_rate=1593000, memory_bus_width=5120)
    return SimpleNamespace(name="simulated", major=major, minor=minor, total_memory=int(size), **sizes)


def device_count():
    return len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(","))))


def index(device):
    found = device if isinstance(device, int | None) else torch.device(device).index
    return lib.get_device() if found is None else found


def nothing(*_, **__):
    pass


class Stream(torch.Stream):
    def __new__(cls, device=None, **_):
        return super().__new__(cls, torch.device("cuda", index(device)))

    __init__ = wait_stream = wait_event = synchronize = nothing

    def record_event(self, event=None):
        return Event()


class Event:
    __init__ = record = wait = synchronize = nothing

    def query(self):
        return True


class Graph:
    kernels = None

    def replay(self):
        seen["replays"] += 1
        seen["kernels in a graph"] = lib.replay(self.kernels)

    def __del__(self, drop=lib.drop):
        drop(self.kernels)


@contextlib.contextmanager
def capture(graph, *_, **__):
    seen["captures"] += 1
    graph.kernels = ctypes.c_void_p(lib.begin_capture())
    try:
        yield
    finally:
        lib.end_capture()


def install():
    idle = "_lazy_init init _lazy_call synchronize empty_cache reset_peak_memory_stats set_stream set_rng_state"
    vars(torch.cuda).update(
        dict.fromkeys(idle.split(), nothing),
        is_available=lambda: device_count() > 0,
        is_initialized=lambda: True,
        device_count=device_count,
        current_device=lambda: lib.get_device(),
        set_device=lambda device: nothing(lib.set_device(index(device))),
        get_device_properties=card,
        get_device_capability=lambda *_: (card().major, card().minor),
        get_device_name=lambda *_: card().name,
        is_bf16_supported=lambda including_emulation=True: card().major >= 8 or including_emulation,
        mem_get_info=lambda *_: (card().total_memory - held(), card().total_memory),
        memory_allocated=lambda *_: held(),
        memory_reserved=lambda *_: held(),
        max_memory_allocated=lambda *_: peak(),
        max_memory_reserved=lambda *_: peak(),
        set_per_process_memory_fraction=lambda x: lib.limit_memory(ctypes.c_long(int(x * card().total_memory))),
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        stream=contextlib.nullcontext,
        device=contextlib.nullcontext,
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=lambda: bool(lib.is_capturing()),
        set_sync_debug_mode=lambda mode: lib.forbid_syncs(mode == "error"),
        get_rng_state=lambda *_: torch.get_rng_state(),
    )
