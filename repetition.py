"""Find responses that loop, by how well windows of their text compress.

    python repetition.py INPUT --output REPORT.json [--window 10000] [--stride 5000] [--threshold 10]

INPUT is a JSONL file, a run, a rollout file or a folder of them, or a torch dump (.pt, .pth) of a list of records.
The detector and JSONL need only the standard library.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from flatgrpo.errors import UserError, brief, log, printable
from flatgrpo.files import atomic
from flatgrpo.repeats import (
    STRIDE,
    THRESHOLD,
    WINDOW,
    analyze_repetition,
    check_settings,
    has_repetition as has_repetition,  # for notebooks
)

TEXT_KEYS = ("completion", "response")
REPORT_START = '{"settings": {"window"'
IDENTIFIERS = {  # the name in the report: the keys that it is taken from
    "step": ("step", "rollout_id"),
    "group_id": ("group_id", "group", "group_index"),
    "sample_index": ("sample_index", "index"),
}


Records = Iterator[tuple[Path, str, int, Any]]  # file, what its records are counted in, number, record


def _jsonl(path: Path) -> Records:
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield path, "line", number, json.loads(text)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise UserError(f"{path}, line {number}: {cause}. Write one UTF-8 JSON object a line.") from None


def _parquet(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    step = re.fullmatch(r"step_(\d+)", path.resolve().parent.name)
    wanted = {*TEXT_KEYS, *(key for keys in IDENTIFIERS.values() for key in keys)}
    try:
        with pq.ParquetFile(path) as file:
            if not set(TEXT_KEYS) & set(names := file.schema_arrow.names) and file.metadata.num_rows:
                raise UserError(f'{path} has no column "completion" or "response". Its columns: {", ".join(names)}.')
            batches = file.iter_batches(64, columns=[name for name in names if name in wanted])
            for number, record in enumerate(record for batch in batches for record in batch.to_pylist()):
                yield path, "row", number, ({"step": int(step[1])} if step else {}) | record
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole parquet file ({brief(error)}).") from None


def _torch_dump(path: Path) -> Records:
    import torch

    try:
        dump = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged or refused pickle can raise nearly anything
        raise UserError(
            f"{path} does not load as plain data ({type(error).__name__}). Save only dicts, lists, text and numbers."
        ) from None
    records = dump.get("samples") if isinstance(dump, dict) else dump
    if not isinstance(records, list | tuple):
        raise UserError(f'{path} must hold a list of records, or a dict with that list under "samples".')
    shared = {key: dump[key] for key in IDENTIFIERS["step"] if key in dump} if isinstance(dump, dict) else {}
    for number, record in enumerate(records):
        yield path, "record", number, shared | record if isinstance(record, dict) else record


def _records(source: Path) -> Records:
    if (source / "rollouts").is_dir():  # a run has other parquet files too
        source /= "rollouts"
    files = sorted(source.rglob("*.parquet")) if source.is_dir() else [source]
    if not files:
        raise UserError(f"{source} holds no parquet files. Name a run's folder, or one file.")
    for path in files:
        reader = {".parquet": _parquet, ".pt": _torch_dump, ".pth": _torch_dump}.get(path.suffix.lower(), _jsonl)
        yield from reader(path)


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    value: Any = next((record[key] for key in keys if record.get(key) is not None), None)
    return value.tolist() if hasattr(value, "tolist") else value  # a dump may hold tensors


def write_report(source: Path, out: TextIO, **settings: Any) -> dict[str, Any]:
    """Stream the report, one record in memory at a time. Returns its summary."""
    out.write(f'{{"settings": {json.dumps(settings)}, "records": [')
    count = repetitive = 0
    highest = 0.0
    for path, unit, number, record in _records(source):
        text = _first(record, TEXT_KEYS) if isinstance(record, dict) else None
        if not isinstance(text, str):
            raise UserError(f'{path}, {unit} {number}: the record needs text under "completion" or "response".')
        names = {name: _first(record, keys) for name, keys in IDENTIFIERS.items()}
        if names["sample_index"] is None:
            names["sample_index"] = count if unit == "line" else number
        analysis = analyze_repetition(text, **settings)
        entry = {"file": str(path), unit: number, **names, "has_repetition": bool(analysis.intervals)}
        try:
            out.write(("," if count else "") + "\n" + json.dumps(entry | asdict(analysis), allow_nan=False))
        except (TypeError, ValueError):
            raise UserError(f"{path}, {unit} {number}: its identifiers must be text or finite numbers.") from None
        count, repetitive = count + 1, repetitive + bool(analysis.intervals)
        highest = max(highest, analysis.max_ratio or 0.0)
    fraction = repetitive / count if count else None
    summary = {"records": count, "repetitive": repetitive, "repetition_frac": fraction, "max_ratio": highest or None}
    out.write(f'\n], "summary": {json.dumps(summary)}}}\n')
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--window", type=int, default=WINDOW, help="characters")
    parser.add_argument("--stride", type=int, default=STRIDE, help="characters")
    parser.add_argument("--threshold", type=float, default=THRESHOLD)
    flags = parser.parse_args()
    settings = {"window": flags.window, "stride": flags.stride, "threshold": flags.threshold}
    output = flags.output.resolve()  # write through a link, not over it
    try:
        check_settings(**settings)
        if output == flags.input.resolve() or (output.exists() and not output.is_file()):
            raise UserError(f"--output is {flags.output}. Name a regular file other than the input.")
        if output.exists():
            with output.open(errors="replace") as old:
                if not REPORT_START.startswith(old.read(len(REPORT_START))):
                    raise UserError(f"--output is {flags.output}, which is there and is no report. Name another file.")
        with atomic(output) as temporary, open(temporary, "x") as out:
            if output.exists():
                temporary.chmod(output.stat().st_mode)
            summary = write_report(flags.input, out, **settings)
    except (UserError, OSError, ValueError) as error:
        sys.exit(printable(str(error)))
    log(f"{summary['repetitive']} of {summary['records']} records repeat. The report is in {flags.output}.")


if __name__ == "__main__":
    main()
