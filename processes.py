"""torchrun, for a cluster that stops its jobs with SIGTERM. It takes torchrun's arguments.

    python processes.py --nnodes 2 --nproc-per-node 8 ... -- train.py CONFIG

After SIGTERM it waits for the ranks' checkpoint however long that takes. After a crash it does not wait at all, and
its report is one line.
"""

from flatgrpo import launch

if __name__ == "__main__":
    launch.run_script(launch.torchrun, "trainer")
