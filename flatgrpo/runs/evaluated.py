"""TRANSITION: see evaluation.py."""

from flatgrpo.runs import evaluation as e

FOLDER = "evaluated"
path, steps, find, about, stream = e.records_path, e.recorded_steps, e.find_records, e.read_about, e.read_records
