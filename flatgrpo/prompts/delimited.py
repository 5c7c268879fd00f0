"""Read the rows of a CSV or TSV file. Every cell stays text: 007, 1.50 and NA are answers, not numbers or gaps.

A TSV file's quotes are CSV quoting if pandas or Excel wrote it, and text if a person or `"\\t".join` did. The file as
a whole decides which, and is refused if it cannot.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from flatgrpo.errors import UserError, log

RUNAWAY = 2**22  # characters after which a quote that is still open counts as text, if every line is a row
OPENING_QUOTE = re.compile(r'(?:^|\t) *"')
DOUBLED_QUOTE = re.compile(r'(?:^|\t) *"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)')  # "a ""b"" c", which only a writer makes
BARE_QUOTE = re.compile(r'[^\s"] *"[^\t\n"]')  # a "b" c, which no writer makes


@dataclass
class Layout:
    above: int  # lines above the header
    separator: str
    spaced: bool  # a space belongs to the separator, as in "prompt, answer"
    wanted: set[str]  # the columns that a prompt is made of, in lower case
    quoted: bool = True  # or else quotes are text


def rows(file: TextIO, path: Path, expected: Sequence[str], title_lines: int) -> Iterator[dict[str, str]]:
    """The header is the first of `title_lines` lines to name an `expected` column."""
    csv.field_size_limit(2**31 - 1)
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|"
    layout = _find_header(list(islice(file, title_lines)), separators, {name.lower() for name in expected})
    try:
        if layout.separator == "\t":
            layout.quoted = _is_quoted(file, path, layout)
        yield from (row for _, _, row in _read(file, layout))
    except csv.Error as error:
        raise UserError(f"{path}, {error}") from None


def _find_header(lines: list[str], separators: str, wanted: set[str]) -> Layout:
    found = [Layout(0, separators[0], False, wanted)]
    for number, line in enumerate(lines):
        if line.strip(f' \n"{separators}'):
            unquoted = re.sub(r'"[^"]*"', "x", line)
            separator = max(separators, key=unquoted.count)
            found.append(Layout(number, separator, f"{separator} " in unquoted, wanted))
            if wanted & {cell.strip(' \n"').lower() for cell in line.split(separator)}:
                return found[-1]
    return found[:2][-1]  # with none, the first that is not empty


def _lines(file: TextIO, layout: Layout) -> Iterator[str]:
    file.seek(0)
    return islice(file, layout.above, None)


def _read(file: TextIO, layout: Layout) -> Iterator[tuple[int, int, dict[str, str]]]:
    """Each row, after its first and last line."""
    records = _records(file, layout)
    first, last, header = next(records, (0, 0, []))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise csv.Error(f'line {first}: the header has two columns called "{repeated[0]}". Rename one.')
    while names and not names[-1]:
        names.pop()
    known, listed = set(_as_names(names)), ", ".join(names)
    for first, last, cells in records:
        if _is_header(_as_names(cells), known, layout.wanted & known):
            if [*map(_as_name, cells)] == [*map(_as_name, header)]:  # files that were joined repeat it
                continue
            raise csv.Error(
                f"line {first}: {cells!r:.200} looks like a second header, unlike the first, {header!r:.200}. "
                "If files were joined, give them the same columns in the same order, and remove this line. "
                "If it is a row, rename the columns."
            )
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise _bad_row(
                first, last, f"it has {len(cells)} cells, but the header ({listed}) has {len(names)}", layout
            )
        yield first, last, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _records(file: TextIO, layout: Layout) -> Iterator[tuple[int, int, list[str]]]:
    """The cells of each row that is not empty, after its first and last line."""
    reader = csv.reader(
        _lines(file, layout),
        delimiter=layout.separator,
        skipinitialspace=layout.spaced,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    last = layout.above
    try:
        for cells in reader:
            first, last = last + 1, layout.above + reader.line_num
            if any(map(str.strip, cells)):
                yield first, last, cells
    except csv.Error as error:
        raise _bad_row(last + 1, layout.above + reader.line_num, str(error).replace("\t", "\\t"), layout) from None


def _bad_row(first: int, last: int, cause: str, layout: Layout) -> csv.Error:
    reach = f" (a quote there runs on to line {last})" if last > first else ""
    return csv.Error(
        f"line {first}: {cause}{reach}. Remove lines that are not rows, put quotes around a cell that holds "
        f"{layout.separator!r} or a quote, and double the quotes inside it."
    )


def _as_names(cells: list[str]) -> list[str]:
    return list(filter(None, map(_as_name, cells)))


def _as_name(cell: str) -> str:
    return cell.strip().strip('\ufeff" ').lower()


def _is_header(cells: list[str], names: set[str], wanted: set[str]) -> bool:
    """Sharing some names is not enough: under question,A,B,answer a row may well hold A and B."""
    if not (shared := names.intersection(cells)):
        return False
    return len(shared) in (len(cells), len(names)) or (len(shared) > 1 and bool(wanted) and wanted <= shared)


def _is_quoted(file: TextIO, path: Path, layout: Layout) -> bool:
    """Whether the quotes of a TSV file are CSV quoting."""

    def find(pattern: re.Pattern[str]) -> int:
        lines = enumerate(_lines(file, layout), layout.above + 1)
        return next((number for number, line in lines if '"' in line and pattern.search(line)), 0)

    if not (opening := find(OPENING_QUOTE)):
        return True
    fault_as_text, _ = _try(file, replace(layout, quoted=False))
    limit = csv.field_size_limit()
    if not fault_as_text:  # or one open quote would draw the rest of the file into memory
        csv.field_size_limit(RUNAWAY + max(map(len, _lines(file, layout))))
    fault, joined = _try(file, layout)
    csv.field_size_limit(limit)
    if not (fault or joined):
        return True
    if fault_as_text:
        if fault and fault != fault_as_text:
            raise csv.Error(f"{fault} With the quotes read as text, it fails at {fault_as_text.partition(':')[0]}.")
        return True
    written = opening if opening == layout.above + 1 else find(DOUBLED_QUOTE)
    if fault and written:
        raise csv.Error(f"{fault} The quotes cannot all be text, since line {written} has CSV quoting.")
    if fault:
        return False
    if bool(written) != bool(find(BARE_QUOTE)):
        return bool(written)
    if "\t" not in next(_lines(file, layout)):  # in one column, every line break that pandas quotes looks like this
        log(f"{path}: {joined} are in one pair of quotes, so they are read as one row, as are others like them.")
        return True
    raise csv.Error(
        f"{joined} may be one row with a line break in quotes, or a row each with quotes as text. If they are rows, "
        "put quotes around each cell that holds a quote, and double the quotes inside it. If they are one, put quotes "
        "around the header's names too (quoting=csv.QUOTE_ALL in pandas)."
    )


def _try(file: TextIO, layout: Layout) -> tuple[str, str]:
    """Why the file cannot be read this way, if so, and the first lines that are joined into one row, if any."""
    joined = ""
    try:
        for first, last, _ in _read(file, layout):
            if last > first and not joined:
                joined = f"lines {first} to {last}"
    except csv.Error as error:
        return str(error), joined
    return "", joined
