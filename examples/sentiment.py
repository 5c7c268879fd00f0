"""Openings of reviews, for configs/sentiment.toml."""

from itertools import product

OPENINGS = ["The {} was", "I thought the {}", "Honestly, this {}", "My friend said the {}", "In the end, the {}"]


def _openings(subjects: str) -> list[dict[str, str]]:
    return [{"prompt": opening.format(subject)} for opening, subject in product(OPENINGS, subjects.split())]


def training() -> list[dict[str, str]]:
    return _openings("movie book play album show meal hotel game story plot ending acting script service room trip")


def held_out() -> list[dict[str, str]]:
    return _openings("film novel concert song series dinner restaurant lecture sequel cast music flight")
