"""Parses a CSV or JSON Lines file that pairs the judge's verdicts with human labels."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import Final
from unicodedata import normalize

from msgspec import Struct

from afterword.errors import AfterwordError

_VERDICT_COLUMNS: Final = ("judge", "human")
_VERDICT_BY_KEYWORD: Final[dict[str, bool | None]] = {
    **dict.fromkeys(("pass", "passed", "true", "yes", "y"), True),
    **dict.fromkeys(("fail", "failed", "false", "no", "n"), False),
    **dict.fromkeys(("", "-", "null", "none", "nan", "na", "n/a", "#n/a"), None),
}
_JSON_START_PATTERN: Final = re.compile(r"[\s\[]*\{")
_NUMBER_PATTERN: Final = re.compile(r"-?\d*[.,]?\d+")

type _Row = tuple[int, dict[str, str]]
"""A line number, and that line's cells by normalized column name."""


class LabelPair(Struct, frozen=True, kw_only=True):
    """The judge's verdict and the human label for one turn. Either is None if its cell is blank."""

    judge_passed: bool | None
    human_passed: bool | None
    slice: str
    judge_version: str


def read_label_pairs(path: Path, pass_mark: float | None = None) -> list[LabelPair]:
    """Return the label pairs in the file `path`, detecting its format, encoding and delimiter.

    `pass_mark` is the lowest score that passes, and is required if a column has scores other than 0 and 1.
    Raises `AfterwordError` if the content is invalid or ambiguous.
    """
    data = path.read_bytes()
    # Verdicts are ASCII, so a legacy encoding affects only how the name of a slice is printed.
    text = data.decode(json.detect_encoding(data), "backslashreplace")
    try:
        rows = list(_parse_json_lines(text) if _JSON_START_PATTERN.match(text) else _parse_csv(text))
        verdicts, labels = (_parse_verdict_column(rows, column, pass_mark) for column in _VERDICT_COLUMNS)
    except ValueError as error:
        raise AfterwordError(f"{path}: {error}") from None
    return [
        LabelPair(
            judge_passed=judge_passed,
            human_passed=human_passed,
            slice=cells.get("slice", ""),
            judge_version=cells.get("judge_version", cells.get("judge_prompt_version", "")),
        )
        for judge_passed, human_passed, (_, cells) in zip(verdicts, labels, rows, strict=True)
    ]


def _parse_json_lines(text: str) -> Iterator[_Row]:
    """Yield a row for each non-blank line of `text`. Raises `ValueError` if one is not a JSON object."""
    for line_number, line in enumerate(StringIO(text, newline=None), 1):
        if line.isspace():
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ValueError(f"line {line_number} is not a JSON object: write one complete object per line")
        cells = ["" if value is None else str(value) for value in fields.values()]
        yield _build_row(line_number, [*map(_normalize_column_name, fields)], cells)


def _parse_csv(text: str) -> Iterator[_Row]:
    """Yield the data rows of the CSV `text`, skipping blank rows and repeated headers.

    The header is the first row that has both verdict columns, which also determines the delimiter. Raises
    `ValueError` if there is no header, or a row is malformed.
    """
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # A cell may contain a whole transcript.
    for delimiter in ",;\t|":
        lines = StringIO(text, newline="")
        header_reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        candidates = ([*map(_normalize_column_name, cells)] for cells in header_reader)
        if header := next((names for names in candidates if {*_VERDICT_COLUMNS} <= {*names}), None):
            break
    else:
        raise ValueError("expected JSON Lines, or CSV with a header that has the columns judge and human")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line_number = header_reader.line_num + reader.line_num
            if any(map(str.strip, cells[len(header) :])):
                raise ValueError(
                    f"line {line_number} has more cells than the header: quote cells that contain {delimiter}"
                )
            if any(map(str.strip, cells)) and [*map(_normalize_column_name, cells)] != header:
                yield _build_row(line_number, header, cells)
    except csv.Error as error:
        line_number = header_reader.line_num + reader.line_num
        raise ValueError(f"line {line_number} has an unbalanced quote: {error}") from None


def _normalize_column_name(name: str) -> str:
    """Return `name` in snake case, without surrounding whitespace or a byte order mark."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip().lstrip("\ufeff")).lower()


def _build_row(line_number: int, columns: Sequence[str], cells: Sequence[str]) -> _Row:
    """Return the row that maps `columns` to `cells`. Raises `ValueError` if a verdict column is repeated."""
    for column in _VERDICT_COLUMNS:
        if columns.count(column) > 1:
            raise ValueError(f"two columns are named {column}: rename one")
    return line_number, {
        column: normalize("NFC", cell.strip()) for column, cell in zip(columns, cells, strict=False)
    }


def _parse_verdict_column(rows: Sequence[_Row], column: str, pass_mark: float | None) -> list[bool | None]:
    """Return the value of `column` in each of `rows`: True for a pass, False for a failure, None if blank.

    Raises `ValueError` if the column is empty, or has a value that is neither a keyword nor a usable score.
    """
    cells = [(line_number, row.get(column, "")) for line_number, row in rows]
    if not any(cell for _, cell in cells):
        raise ValueError(f"no row has a value for {column}")
    scores = {cell: float(cell.replace(",", ".")) for _, cell in cells if _NUMBER_PATTERN.fullmatch(cell)}
    verdict_by_cell = _VERDICT_BY_KEYWORD | _classify_scores(scores, column, pass_mark)
    for line_number, cell in cells:
        if cell.lower() not in verdict_by_cell:
            problem = (
                "is a score: give --pass-mark, the lowest score that passes"
                if cell in scores
                else "is not pass/fail, true/false, yes/no or 1/0: correct it, or leave it blank"
            )
            raise ValueError(f"line {line_number}: {cell[:40]!r} under {column} {problem}")
    return [verdict_by_cell[cell.lower()] for _, cell in cells]


def _classify_scores(scores: Mapping[str, float], column: str, pass_mark: float | None) -> dict[str, bool]:
    """Return whether each numeric cell in `scores` is a pass. Without `pass_mark`, only 0 and 1 are included.

    A column of only 0 and 1 is binary regardless of `pass_mark`, since the other column may be the one with
    scores. Raises `ValueError` if `column` has only the number 1, and `pass_mark` makes that ambiguous.
    """
    values = set(scores.values())
    if pass_mark is None or values == {0, 1}:
        return {cell: bool(score) for cell, score in scores.items() if score in (0, 1)}
    if values == {1} and pass_mark > 1:
        raise ValueError(f"every number under {column} is 1, a pass or the lowest score: write pass or fail")
    return {cell: score >= pass_mark for cell, score in scores.items()}
