"""infer.py with `infer.engine = "vllm"`. See docs/vllm.md.

python train.py CONFIG
python examples/vllm_sampler.py CONFIG
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import infer
import processes

if __name__ == "__main__":
    sys.argv += ["--infer.engine", "vllm"]
    processes.run_script(infer.main, "sampler")
