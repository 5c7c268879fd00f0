"""Read the rows of JSON, JSON Lines, CSV and TSV files as people save them, without changing any value's spelling.

Every cell of a CSV file stays text: 007, 1.50 and NA are answers, not numbers or gaps. A TSV file's quotes are CSV
quoting if pandas or Excel wrote it, and text if a person or `"\\t".join` did. The file as a whole decides which, and is
refused if it cannot.
"""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

from flatgrpo.errors import UserError, log

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
TITLE_LINES = 20  # how far down a CSV file's header may be
RUNAWAY = 2**22  # characters after which a quote that is still open counts as text, if every line is a row
OPENING_QUOTE = r'(?:^|\t) *"'
DOUBLED_QUOTE = r'(?:^|\t) *"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)'  # "a ""b"" c", which only a CSV writer makes
BARE_QUOTE = r'[^\s"] *"[^\t\n"]'  # a "b" c, which no CSV writer makes
NEXT_JSON_ROW = re.compile(r"[^\s,]")
JsonRow = tuple[Iterable[str], str]  # a row's column names, and its JSON text


class SpelledFloat(float):
    """A number such as 1.50, which computes as a float and prints as it was written."""

    spelling: str

    def __repr__(self) -> str:
        return self.spelling


def _parse_float(text: str) -> float:
    if repr(float(text)) == text:
        return float(text)
    number = SpelledFloat(text)
    number.spelling = text
    return number


JSON = json.JSONDecoder(parse_float=_parse_float, strict=False)


def read(path: Path, expected: Sequence[str]) -> Iterator[JsonRow]:
    """The file's rows, one at a time. The `expected` columns tell a CSV file's header from a title above it."""
    with open(path, encoding="utf-8-sig") as file:
        try:
            if path.suffix.lower() in (".csv", ".tsv"):
                for _, _, row in CsvFile(file, path, expected).rows():
                    yield row, json.dumps(row)
            else:
                yield from _json_lines(file, path)
        except csv.Error as error:
            raise UserError(f"{path}, {error}") from None
        except UnicodeDecodeError:
            raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).') from None


def _json_lines(file: TextIO, path: Path) -> Iterator[JsonRow]:
    """One object a line. From the first line that is something else, the rest of the file is read whole."""
    for lines_above, text in enumerate(file):
        try:
            row = JSON.decode(text)
        except json.JSONDecodeError:
            row = None
        if isinstance(row, dict):
            yield row, text
        elif text.strip():  # the line breaks keep the line numbers of errors right
            yield from _json_objects("\n" * lines_above + text + file.read(), path)


def _json_objects(text: str, path: Path) -> Iterator[JsonRow]:
    """A list of objects, or objects one after another."""
    text, end = text.rstrip(), 0
    if opening := re.match(r"\s*\[", text):
        if not text.endswith("]"):
            raise UserError(f'{path} opens a list with "[" and does not end with "]". Is the file complete?')
        text, end = text[:-1], opening.end()
    while found := NEXT_JSON_ROW.search(text, end):
        start = found.start()
        try:
            row, end = JSON.raw_decode(text, start)
            if not isinstance(row, dict):
                raise json.JSONDecodeError("Expecting an object", text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: {error.msg}, at {text[error.pos :][:30]!r}. "
                'Write each row as a JSON object, such as {"prompt": "..."}, without comments.'
            ) from None
        yield row, text[start:end]


class CsvFile:
    """A CSV or TSV file. It finds the header, the separator and what quotes mean, or raises `csv.Error`."""

    def __init__(self, file: TextIO, path: Path, expected: Sequence[str]) -> None:
        csv.field_size_limit(2**31 - 1)
        self.file = file
        self.expected = set(map(str.lower, expected))
        separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|"

        # The header is the first line to name an expected column, or else the first that is not empty.
        candidates = []
        for lines_above, line in enumerate(islice(file, TITLE_LINES)):
            if line.strip(f' \n"{separators}'):
                unquoted = re.sub(r'"[^"]*"', "x", line)
                separator = max(separators, key=unquoted.count)
                is_header = not self.expected.isdisjoint(map(_as_name, line.split(separator)))
                candidates.append((not is_header, lines_above, separator, f"{separator} " in unquoted))
        # If `spaced`, a space belongs to the separator, as in "prompt, answer".
        _, self.lines_above, self.separator, self.spaced = min(candidates, default=(True, 0, ",", False))

        self.quoted = self.separator != "\t" or self._is_quoted(path)  # or else quotes are text

    def rows(self) -> Iterator[tuple[int, int, dict[str, str]]]:
        """The first and the last line of each row, and the row."""
        records = self._records()
        first, last, header = next(records, (0, 0, []))
        names = [name.strip() for name in header]
        for name in names:
            if name and names.count(name) > 1:
                raise csv.Error(f'line {first}: the header has two columns called "{name}". Rename one.')
        while names and not names[-1]:
            names.pop()
        known = set(filter(None, map(_as_name, names)))
        for first, last, cells in records:
            if not known.isdisjoint(map(_as_name, cells)) and self._is_header(cells, known):
                if list(map(_as_name, cells)) == list(map(_as_name, header)):  # files that were joined repeat it
                    continue
                raise csv.Error(
                    f"line {first}: {cells!r:.200} looks like a second header, unlike the first, {header!r:.200}. "
                    "If files were joined, give them the same columns in the same order, and remove this line. "
                    "If it is a row, rename the columns."
                )
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                cause = f"it has {len(cells)} cells, but the header ({', '.join(names)}) has {len(names)}"
                raise self._bad_row(first, last, cause)
            yield first, last, {name: cell for name, cell in zip(names, cells, strict=False) if name}

    def _is_header(self, cells: list[str], known: set[str]) -> bool:
        """Sharing some names is not enough: under question,A,B,answer a row may well hold A and B."""
        names = list(filter(None, map(_as_name, cells)))
        shared, expected = known.intersection(names), known & self.expected
        return len(shared) in (len(names), len(known)) or (len(shared) > 1 and bool(expected) and expected <= shared)

    def _lines(self) -> Iterator[str]:
        self.file.seek(0)
        return islice(self.file, self.lines_above, None)

    def _records(self) -> Iterator[tuple[int, int, list[str]]]:
        """The first and the last line of each record that is not empty, and its cells."""
        reader = csv.reader(
            self._lines(),
            delimiter=self.separator,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        last = self.lines_above
        try:
            for cells in reader:
                first, last = last + 1, self.lines_above + reader.line_num
                if any(map(str.strip, cells)):
                    yield first, last, cells
        except csv.Error as error:
            raise self._bad_row(last + 1, self.lines_above + reader.line_num, str(error).replace("\t", "\\t")) from None

    def _bad_row(self, first: int, last: int, cause: str) -> csv.Error:
        reach = f" (a quote there runs on to line {last})" if last > first else ""
        return csv.Error(
            f"line {first}: {cause}{reach}. Remove lines that are not rows, put quotes around a cell that holds "
            f"{self.separator!r} or a quote, and double the quotes inside it."
        )

    def _is_quoted(self, path: Path) -> bool:
        """Whether the quotes of a TSV file are CSV quoting. We read it both ways, and then look for telltale quotes."""
        opening = self._first_line_with(OPENING_QUOTE)
        if not opening:
            return True
        error_as_text, _ = self._try(quoted=False)
        limit = csv.field_size_limit()
        if not error_as_text:  # or one open quote would draw the rest of the file into memory
            csv.field_size_limit(RUNAWAY + max(map(len, self._lines())))
        error, joined = self._try(quoted=True)
        csv.field_size_limit(limit)
        if not (error or joined):
            return True
        if error_as_text:
            if error and error != error_as_text:
                raise csv.Error(f"{error} With the quotes read as text, it fails at {error_as_text.partition(':')[0]}.")
            return True

        # It can be read with quotes as text. With quoting, it fails or has fewer rows.
        quoted_line = opening if opening == self.lines_above + 1 else self._first_line_with(DOUBLED_QUOTE)
        if error and quoted_line:
            raise csv.Error(f"{error} The quotes cannot all be text, since line {quoted_line} has CSV quoting.")
        if error:
            return False
        if bool(quoted_line) != bool(self._first_line_with(BARE_QUOTE)):
            return bool(quoted_line)
        if "\t" not in next(self._lines()):  # in one column, every line break that pandas quotes looks like this
            log(f"{path}: {joined} are in one pair of quotes, so they are read as one row, as are others like them.")
            return True
        raise csv.Error(
            f"{joined} may be one row with a line break in quotes, or a row each with quotes as text. If they are "
            "rows, put quotes around each cell that holds a quote, and double the quotes inside it. If they are one, "
            "put quotes around the header's names too (quoting=csv.QUOTE_ALL in pandas)."
        )

    def _first_line_with(self, quote: str) -> int:
        """Its number, or 0."""
        lines = enumerate(self._lines(), self.lines_above + 1)
        return next((number for number, line in lines if '"' in line and re.search(quote, line)), 0)

    def _try(self, quoted: bool) -> tuple[str, str]:
        """Why the file cannot be read this way, if so, and the first lines that are joined into one row, if any."""
        self.quoted, joined = quoted, ""
        try:
            for first, last, _ in self.rows():
                if last > first and not joined:
                    joined = f"lines {first} to {last}"
        except csv.Error as error:
            return str(error), joined
        return "", joined


def _as_name(cell: str) -> str:
    return cell.strip().strip('\ufeff" ').lower()
