"""TRANSITION: see vision.py."""

from flatgrpo.model.vision import (  # noqa: F401
    PROCESSOR_FILES as FILES,
    Processor,
    load_processor as load,
    processor_files as files,
)

expand, inputs = Processor.expand, Processor.inputs
