"""Excel and OpenDocument workbooks. A sheet is a table as people lay one out, just as CSV is."""

import re
import zipfile
from collections.abc import Iterator
from typing import Any

from surefoot.formats import _cells
from surefoot.formats._optional import require
from surefoot.formats._options import Options
from surefoot.formats._records import Record
from surefoot.formats._source import Source
from surefoot.formats._spool import block_rows
from surefoot.formats._table import read_cells
from surefoot.formats._vectors import Vectors

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_FORMULA_WITHOUT_VALUE = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_SAMPLE_ROWS = 200


def read_workbook(source: Source, options: Options) -> Vectors:
    calamine = require("python_calamine", "Excel")
    source.file.seek(0)
    try:
        book = calamine.CalamineWorkbook.from_filelike(source.file)
        shown = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and sheet.visible == calamine.SheetVisibleEnum.Visible
        ]
        named = [name for name in book.sheet_names if name == options.array] or shown
        sheets = {name: _Sheet(book.get_sheet_by_name(name), options) for name in named}
    except calamine.CalamineError as error:
        raise source.error(f"the workbook is cut short, damaged or locked ({error})") from error
    sheet = _choose(source, options, sheets)
    if options.columns is None and sheet.has_empty_column() and _has_bare_formula(source):
        raise source.error(
            "a column is empty, and the workbook has formulas that were never calculated. Save it "
            f"from a spreadsheet program, or name the columns with {options.spell('columns')}"
        )
    # As between semicolons, nothing says whether the text 1,234 has a decimal comma.
    return read_cells(source, options, sheet, ";", list(sheet.records(0, _SAMPLE_ROWS)))


def _choose(source: Source, options: Options, sheets: dict[str, "_Sheet"]) -> "_Sheet":
    if options.array in sheets:
        return sheets[options.array]
    if not (filled := [name for name, sheet in sheets.items() if sheet.rows]):
        raise source.error("the workbook is empty")
    likely = [name for name in filled if sheets[name].has_numbers()] or filled
    if options.array is None and len(likely) == 1:
        return sheets[likely[0]]
    problem = "several sheets" if options.array is None else f"no sheet {options.array!r}"
    raise source.error(
        f"the workbook has {problem}. It has {', '.join(filled)}; choose one, as in "
        f"{options.spell_array(source, likely[0])}"
    )


def _has_bare_formula(source: Source) -> bool:
    """The reader gives such a cell as empty."""
    if not zipfile.is_zipfile(source.file):
        return False
    with zipfile.ZipFile(source.file) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(_FORMULA_WITHOUT_VALUE.search(archive.read(name)) for name in sheets)


class _Sheet:
    """The `Cells` of one sheet. A record's line is its row number."""

    def __init__(self, sheet: Any, options: Options) -> None:
        self.rows: list[list[Any]] = sheet.to_python()
        self.notes = [f"using sheet {sheet.name}"]
        self._first = sheet.start[0] + 1 if self.rows else 1
        self._mark = options.decimal or "."

    def has_numbers(self) -> bool:
        cells = (cell for _, cells in self.records(0, _SAMPLE_ROWS) for cell in cells)
        others = (_cells.Cell.TEXT, _cells.Cell.MISSING)
        return any(_cells.classify(cell) not in others for cell in cells)

    def has_empty_column(self) -> bool:
        later = self.rows[len(self.rows) // 2 :]
        return any(set(column) == {""} for column in zip(*later, strict=True))

    def records(self, start: int, stop: int) -> Iterator[Record]:
        for line, row in enumerate(self.rows[start:stop], self._first + start):
            cells = list(map(self._text, row))
            yield line, cells if any(cells) else []

    def pieces(self, delimiter: str, width: int, first_line: int) -> Iterator[list[Record]]:
        step = block_rows(16 * width)
        for start in range(first_line - self._first, len(self.rows), step):
            yield list(self.records(start, start + step))

    def _text(self, value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        text = repr(value).removesuffix(".0")
        # A fourth decimal keeps the number 1.234 from being taken for thousands.
        return (text + "0" * (text[-4:-3] == "." and "e" not in text)).replace(".", self._mark)
