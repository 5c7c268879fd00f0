"""What the server of forks.py does once, so that each of its processes need not."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

MODULES = [
    *("pytest", "accelerate", "datasets", "peft", "pyarrow.parquet", "pydantic.main", "torch.utils.tensorboard"),
    "bitsandbytes",  # which peft imports
    *("torch.distributed.checkpoint", "torch.distributed.fsdp", "transformers.models.auto.tokenization_auto"),
    *("transformers.models.auto.processing_auto", "transformers.models.auto.image_processing_auto"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "qwen3")),
]
for name in MODULES:
    importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")  # compiles a thousand patterns
gc.freeze()
