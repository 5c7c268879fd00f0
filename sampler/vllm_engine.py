"""vLLM in place of our scheduler, for `infer.engine = "vllm"`."""

from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from config import Config
from runfolder.versions import Version
from sampler.rows import Answers, Row, Rules


@dataclass
class Vllm:
    llm: Any
    config: PreTrainedConfig
    generation_config: GenerationConfig


def load(config: Config, in_run: bool) -> Vllm:
    raise NotImplementedError


def load_weights(model: Vllm, version: Version, config: Config) -> bool:
    raise NotImplementedError


def run(model: Vllm, first: list[Row], rules: Rules, answers: Answers) -> None:
    raise NotImplementedError
