"""TRANSITION: see loggers.py."""

from flatgrpo.runs.loggers import Trackers, check_trackers
from flatgrpo.runs.run_dir import RunDir


def check(config):  # type: ignore
    check_trackers(config.log)


def following(config, progress):  # type: ignore
    return Trackers(RunDir(config), progress)
