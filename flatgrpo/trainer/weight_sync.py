# type: ignore
"""TRANSITION: see checkpoint.py."""

from contextlib import contextmanager

from flatgrpo import launch
from flatgrpo.runs import best
from flatgrpo.trainer.checkpoint import WeightWriter


class Handover(WeightWriter):
    save = WeightWriter.checkpoint

    def finish(self):
        with best.trainer_lock(self.config, self.world.rank):
            self.write_final()

    def must_stop(self):
        return launch.asked_to_stop() or self.has_failed()

    @contextmanager
    def save_on_error(self, unless=False):
        try:
            yield
        except Exception:
            self.save_after_error(not unless)
            raise
