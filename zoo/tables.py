"""Reading and writing CSV files that spreadsheets open, and formatting tables for a terminal."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError
from zoo_core.files import atomic

CSV_DELIMITERS = ",;\t|"
MAX_LINES_BEFORE_HEADER = 100

HeaderScorer = Callable[[list[str]], int]


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Write `rows` atomically as UTF-8, with `columns` first and then every other key of any row.

    A missing key or a value of None is an empty cell. Formulas are escaped. A table with non-ASCII
    text starts with a byte-order mark, without which Excel would not decode it as UTF-8.
    """
    columns = list(dict.fromkeys([*columns, *(column for row in rows for column in row)]))
    buffer = io.StringIO(newline="")
    writer = csv.writer(buffer)
    writer.writerow(columns)
    writer.writerows([escape_formula(row.get(column)) for column in columns] for row in rows)
    text = buffer.getvalue()
    encoding = "utf-8" if text.isascii() else "utf-8-sig"
    with atomic(path) as temporary_path:
        # In an ASCII locale, Python decodes the non-ASCII bytes of a file name as surrogates.
        temporary_path.write_bytes(text.encode(encoding, errors="surrogateescape"))


def read_csv_rows(
    path: Path, score_header: HeaderScorer
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Read a UTF-8 CSV file whose delimiter and header line are unknown.

    Args:
        path: The file, with or without a byte-order mark.
        score_header: Scores the cells of a line. The header is the first of the lines with the
            highest score, among the first `MAX_LINES_BEFORE_HEADER`.

    Returns:
        The header cells, and the line number and cells of each data row. Both are empty if no
        line scores above 0. Cells are stripped and unescaped, and row lengths are not checked.
        Empty rows, `#` comments and repeated headers are dropped.

    Raises:
        ZooError: If the file cannot be read, or is not UTF-8 CSV.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(file)
        line_number, delimiter, header = _find_header(lines, score_header)
        if not header:
            return [], []
        reader = _make_reader(lines[line_number:], delimiter=delimiter, strict=True)
        rows = [(line_number + reader.line_num, list(map(_unescape_cell, row))) for row in reader]
    except (UnicodeError, csv.Error) as error:
        raise ZooError(f"{path} is not a UTF-8 CSV ({error}). Save it as CSV UTF-8.") from None
    except OSError as error:
        raise ZooError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    return header, [(number, cells) for number, cells in rows if _is_data_row(cells, header)]


def read_csv(path: Path, required_columns: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Return the line number and cells of each data row, keyed by lower-case column name.

    Raises:
        ZooError: If no line has all `required_columns`, a column name is duplicated, a row is
            longer than the header, or `read_csv_rows` fails.
    """
    header, rows = read_csv_rows(
        path, lambda cells: set(required_columns) <= set(map(str.casefold, cells))
    )
    if not header:
        names = " and ".join(required_columns)
        raise ZooError(f"{path} has no line with the headings {names}. Add one.")
    columns = [cell.casefold() for cell in header]
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise ZooError(f"{path} has two columns called {column}. Keep one.")
    for line_number, cells in rows:
        if any(cells[len(columns) :]):
            raise ZooError(
                f"Line {line_number} of {path} has more cells than there are headings. "
                "Put quotes around text with commas."
            )
    return [
        (line_number, dict(zip_longest(columns, cells[: len(columns)], fillvalue="")))
        for line_number, cells in rows
    ]


_make_reader = partial(csv.reader, skipinitialspace=True)


def _find_header(lines: list[str], score_header: HeaderScorer) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and cells. The cells are empty if none scores."""
    best_score = 0
    best: tuple[int, str, list[str]] = (0, ",", [])
    for line_number, line in enumerate(lines[:MAX_LINES_BEFORE_HEADER], start=1):
        for delimiter in CSV_DELIMITERS:
            cells = [cell.strip() for cell in next(_make_reader([line], delimiter=delimiter), [])]
            if (score := score_header(cells)) > best_score:
                best_score, best = score, (line_number, delimiter, cells)
    return best


def _is_data_row(cells: list[str], header: list[str]) -> bool:
    if not any(cells):
        return False
    is_comment = cells[0].startswith("#") and not any(cells[1:])
    is_header = list(map(str.casefold, cells)) == list(map(str.casefold, header))
    return not is_comment and not is_header


def _unescape_cell(cell: str) -> str:
    """Strip `cell`, and undo `escape_formula`."""
    cell = cell.strip()
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def escape_formula(cell: Any) -> Any:
    """Prefix a quote to text that a spreadsheet would run as a formula. Other values pass."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def format_text_table(rows: Sequence[Sequence[str]], *, left: int = 1) -> str:
    """Align `rows` in columns: the first `left` columns to the left, and the rest to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    for column in table.columns[left:]:
        column.justify = "right"
    buffer = io.StringIO()
    # The console is wide enough that no cell is wrapped or truncated.
    Console(file=buffer, width=100_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
