# type: ignore
"""TRANSITION: see weights.py."""

from flatgrpo.runs import weights

fitted, find = weights.check_fits_run, weights.SavedStep.find


def check_place(config, path, flag):
    weights.check_outside_run(config.output_dir, path, flag)


def export(config, kept, target):
    kept.export(target)
