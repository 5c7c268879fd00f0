"""TRANSITION: see source.py."""

from flatgrpo.model.source import ADAPTER_CONFIG, ModelSource

CONFIG_FILE, Source, find = ADAPTER_CONFIG, ModelSource, ModelSource.find


def trace(name: str) -> tuple[ModelSource, list[ModelSource]]:
    base, *adapters = ModelSource(name).chain()
    return base, adapters


def tokenizer_source(name: str) -> ModelSource:
    return ModelSource(name).tokenizer_source()
