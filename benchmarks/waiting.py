"""What waiting for rollouts costs each rank: CPU while nothing comes, and the delay once a file is there.

torchrun --standalone --nproc-per-node 2 benchmarks/waiting.py
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))
from flatgrpo import rollouts
from flatgrpo.config import Config, ModelConfig
from flatgrpo.runs.versions import Version
from flatgrpo.trainer import distributed as ranks, inbox


def main() -> None:
    world = ranks.join()
    rank, delays = world.rank, []
    with tempfile.TemporaryDirectory() as folder:
        config = Config(model=ModelConfig(name="unused"), output_dir=Path(folder))
        rollouts.write(Path(folder) / "warm-up.parquet", [])
        dist.barrier()
        wall, cpu = time.monotonic(), time.process_time()
        for step in range(1, 21):
            if rank == 0:
                path = rollouts.part_path(config.output_dir, step, 0, 1)
                threading.Timer(0.5 + step / 1000, rollouts.write, [path, []]).start()
            (found,) = inbox.wait(config, Version(step), 0, world)
            delays.append(time.time() - found.stat().st_ctime)
        share = (time.process_time() - cpu) / (time.monotonic() - wall)
        print(f"rank {rank}: {share:.1%} of a core, longest delay {max(delays) * 1000:.0f} ms")
        ranks.leave(world)


if __name__ == "__main__":
    main()
