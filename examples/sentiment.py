"""Openings of reviews, and a reward from a second model: how likely a classifier finds the review to be positive."""

from functools import cache
from itertools import product
from typing import Any

from transformers import pipeline

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENINGS = ["The {} was", "I thought the {}", "Honestly, this {}", "My friend said the {}", "In the end, the {}"]


def _openings(subjects: str) -> list[dict[str, str]]:
    return [{"prompt": opening.format(subject)} for opening, subject in product(OPENINGS, subjects.split())]


def training() -> list[dict[str, str]]:
    return _openings("movie book play album show meal hotel game story plot ending acting script service room trip")


def held_out() -> list[dict[str, str]]:
    return _openings("film novel concert song series dinner restaurant lecture sequel cast music flight")


@cache
def _classifier() -> Any:
    return pipeline("text-classification", CLASSIFIER, top_k=None)


def positive(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    reviews = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    results = _classifier()(reviews, batch_size=32, truncation=True)
    return [next(entry["score"] for entry in result if entry["label"] == "POSITIVE") for result in results]
