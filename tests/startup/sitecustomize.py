"""Every Python that the tests start runs this."""

import gc
import importlib.util
import os
import sys

gc.set_threshold(200_000)  # collecting garbage is a fifth of the time that importing torch takes


class SimulatedGpu:
    """Imports tests/fakecuda right after torch."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        place = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(place, self)
        import_torch = spec.loader.exec_module

        def import_both(module):
            import_torch(module)
            sys.path.append(os.path.dirname(os.path.dirname(__file__)))
            importlib.import_module("fakecuda")

        spec.loader.exec_module = import_both
        return spec


if os.getenv("FAKE_CUDA"):
    sys.meta_path.insert(0, SimulatedGpu())
