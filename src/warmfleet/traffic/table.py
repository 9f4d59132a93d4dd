"""A file's columns as arrays, and errors that point at the cell."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np
from duckdb import DuckDBPyRelation
from numpy.typing import NDArray

from warmfleet.errors import InputError
from warmfleet.traffic.columns import Field, key
from warmfleet.traffic.formats import Csv, Source, open_source, quoted

# 1.000 is a thousand to some and one to others.
GROUPED_DIGITS = r"[1-9]\d{0,2}[.,]\d{3}"


class Table:
    """Cells are read through SQL expressions over `cell`, which is trimmed and never NULL."""

    def __init__(self, path: Path, source: Source) -> None:
        self.path = path
        self.names = source.names
        self.delimiter = source.delimiter if isinstance(source, Csv) else None
        self.notes: list[str] = []
        self._source = source
        self._columns: dict[Field, int] = {}
        for note in source.notes:
            self.note(note)
        for field in Field:
            if positions := field.positions(self.names):
                self._choose(field, positions)

    def __contains__(self, field: Field) -> bool:
        return field in self._columns

    def name(self, field: Field) -> str:
        """What the file calls the field."""
        return self.names[self._columns[field]]

    def note(self, assumption: str) -> None:
        self.notes.append(f"{self.path.name}: {assumption}.")

    def require(self, *fields: Field) -> None:
        """Check that the columns are there, with rows under them."""
        for field in fields:
            if field not in self:
                self.refuse_missing(field)
        if not self._cells(fields[0]).limit(1).fetchall():
            raise InputError(f"{self.path}: there are column names but no rows. Export it again.")

    def refuse_missing(self, field: Field) -> NoReturn:
        found = ", ".join(map(quoted, self.names[:12])) + (", ..." if self.names[12:] else "")
        lookalike = field.lookalike(self.names)
        fix = (
            f"Did you mean {quoted(lookalike)}? Rename it to {field}."
            if lookalike
            else "A request log has time_s, prompt_tokens and output_tokens; "
            "a demand series has time_s and requests."
        )
        raise InputError(f"{self.path}: there is no {field} column among {found}. {fix}")

    def text(self, field: Field, row: int) -> str:
        [(cell,)] = self._cells(field).limit(1, row).fetchall()
        return str(cell)

    def holds(self, field: Field, aggregate: str) -> bool:
        """Whether a condition on the whole column is true."""
        [(verdict,)] = self._cells(field).aggregate(aggregate).fetchall()
        return bool(verdict)

    def values(self, field: Field, expression: str) -> NDArray[np.float64]:
        """The expression for each row, with NaN for NULL."""
        values = self._cells(field).project(f"coalesce(({expression})::DOUBLE, 'NaN') AS value")
        return np.asarray(values.fetchnumpy()["value"], dtype=np.float64)

    def counts(self, field: Field, *, may_be_blank: bool = False) -> NDArray[np.float64]:
        """Whole numbers from zero up, with NaN for a blank cell."""
        number = "cell"
        if self.delimiter:
            number = f"""CASE WHEN NOT regexp_full_match(cell, '{GROUPED_DIGITS}')
                THEN replace(cell, ',', '.') END"""
        counts = self.values(
            field,
            f"""CASE WHEN cell = '' THEN NULL
                WHEN isfinite(try_cast({number} AS DOUBLE)) THEN try_cast({number} AS DOUBLE)
                ELSE -1 END""",
        )
        blank = np.isnan(counts)
        self.refuse(
            field,
            (blank & (not may_be_blank)) | (counts < 0) | (~blank & (counts != np.floor(counts))),
            "is not a count. Write a whole number from 0 up, without thousands separators"
            + (", or leave the cell blank if it is unknown" if may_be_blank else ""),
        )
        return counts

    def refuse(self, field: Field, bad: NDArray[np.bool_], complaint: str) -> None:
        """Raise for the first bad row, if there is one."""
        if bad.any():
            more = int(bad.sum()) - 1
            self.refuse_row(
                field, int(bad.argmax()), complaint + (f" ({more:,} more like it)" if more else "")
            )

    def refuse_row(self, field: Field, row: int, complaint: str) -> NoReturn:
        text = self.text(field, row)
        raise InputError(
            f"{self.path}, {self.place(row)}, column {quoted(self.name(field))}: "
            f"{quoted(text) if text else 'a blank cell'} {complaint}."
        )

    def place(self, row: int) -> str:
        return self._source.place(row)

    def _cells(self, field: Field) -> DuckDBPyRelation:
        cells = self._source.cells(self._columns[field])
        return cells.project("coalesce(trim(cell), '') AS cell")

    def _choose(self, field: Field, positions: list[int]) -> None:
        chosen, *others = (self.names[at] for at in positions)
        for other in others:
            if key(other) == key(chosen):
                raise InputError(
                    f"{self.path}: the columns {quoted(chosen)} and {quoted(other)} are both "
                    f"{field}. Keep one, and rename or remove the other."
                )
            self.note(f"the column {quoted(chosen)} is read, not {quoted(other)}")
        self._columns[field] = positions[0]


@contextmanager
def open_table(path: Path) -> Iterator[Table]:
    with open_source(path) as source:
        yield Table(path, source)
