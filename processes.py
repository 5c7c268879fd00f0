"""torchrun, for a cluster that stops its jobs with SIGTERM. It takes torchrun's arguments.

    python processes.py --nnodes 2 --nproc-per-node 8 ... -- train.py CONFIG

After SIGTERM it waits for the ranks' checkpoint however long that takes. After a crash it does not wait at all, and
its report is one line. run.py starts several ranks with it.
"""

import contextlib
import logging
import os
import signal
import sys
from typing import Any

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from flatgrpo import launch
from flatgrpo.errors import UserError


def pass_on_sigterm(*_: Any) -> None:
    ranks = psutil.Process().children()
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.terminate()
    if not ranks:
        os._exit(launch.TERMINATED)


def main() -> int:
    signal.signal(signal.SIGTERM, pass_on_sigterm)
    # Once one rank has failed, torchrun signals the rest. They would take its SIGTERM as a request for a checkpoint.
    api._get_default_signal = lambda: signal.SIGUSR2
    logging.disable(logging.ERROR)
    try:
        torchrun.main(["--signals-to-handle=SIGINT,SIGHUP,SIGQUIT", *sys.argv[1:]])
    except ChildFailedError as error:
        rank, first = min(error.failures.items(), key=lambda x: (x[1].exitcode == -signal.SIGUSR2, x[1].exitcode))
        if first.exitcode in launch.BY_SIGTERM:
            return launch.TERMINATED
        cause = launch.Reports().explain_exit(f"trainer's rank {rank}", first.pid, first.exitcode)
        if first.exitcode < 0:
            launch.Reports().add(killed_rank=cause)
        raise UserError(cause) from None
    return 0


if __name__ == "__main__":
    launch.run_script(main, "trainer")
