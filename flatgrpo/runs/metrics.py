"""TRANSITION: see loggers.py."""

from flatgrpo import launch  # noqa: F401
from flatgrpo.files import Metrics, timed  # noqa: F401

LOGGERS: list = []


def recorder(config, dtype, first_step):  # type: ignore
    from flatgrpo.runs.loggers import Logger
    from flatgrpo.runs.run_dir import ATTEMPT, RunDir

    def line(metrics):  # type: ignore
        shown = {"reward": "reward {:.3f}", "loss": "loss {:+.4f}", "time_step": "{:.1f} s"}
        return "  ".join(form.format(metrics[name]) for name, form in shown.items() if metrics.get(name) is not None)

    LOGGERS.append(logger := Logger(config, dtype, (start := RunDir(config).latest()), line))

    def record(step, metrics, files):  # type: ignore
        logger.log(type(start)(step + 1, f"{ATTEMPT}-{step + 1}", start.history | {ATTEMPT: step + 1}), metrics, files)

    return record
