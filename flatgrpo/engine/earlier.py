# type: ignore
"""TRANSITION: see runs/weights.py."""

from flatgrpo.engine import engines
from flatgrpo.runs import weights


def load(config, step):
    model = engines.load(config, in_run=bool(config.lora.rank))
    found = weights.SavedStep.find(config, step)
    found.load_into(weights.InPlace(model, config))
    return model, found.version
