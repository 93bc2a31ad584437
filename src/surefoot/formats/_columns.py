"""Decides which of a table's columns make the vector and which one names the rows."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from surefoot._errors import BadValueError
from surefoot.formats import _coordinates
from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._vectors import Vectors

_IDENTIFIER = re.compile(
    r"(?i:id|index|unnamed: [\d.]+|__index_level_\d+__|__null_dask_index__|.*[_ .-]id"
    r"|row[_ .]?(?:nr|num|number|idx?|index|names?))|.*[a-z]I[Dd]"
)
_VECTOR = re.compile(r"(?i)(?!(?:has|is)[_ ])(?:.*embeddings?|(?:.*[_ .-])?(?:emb|vec|vectors?))")
_POSITIONS = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


class NoSuchColumnError(BadValueError):
    """A column that was asked for is not in the table."""


class Kind(Enum):
    """What a column holds. The value is the reason for leaving such a column out."""

    NUMBER = "not chosen"
    LIST = "a list"
    VECTOR_LIKE = "perhaps vectors"
    FRAGMENT = "the ends of lists"
    TEXT = "not numbers"
    MIXED = "more text than numbers"
    EMPTY = "empty"
    IDENTIFIER = "an id or index"


_NUMERIC = (Kind.NUMBER, Kind.MIXED)
VECTOR_KINDS = (Kind.LIST, Kind.VECTOR_LIKE)


class Choice(NamedTuple):
    positions: list[int]
    id_position: int | None
    names: tuple[str, ...] | None
    notes: list[str]
    by_kind: bool  # Whether the columns were chosen for what they hold, and not by name.
    longitude_first: bool  # Within one column that holds both coordinates.

    def in_order(self, vectors: Vectors) -> Vectors:
        return replace(vectors, rows=vectors.rows[:, ::-1]) if self.longitude_first else vectors

    @property
    def wanted(self) -> list[int]:
        """Every column that has to be read."""
        return sorted({at for at in (*self.positions, self.id_position) if at is not None})


def simplify(name: str) -> str:
    """A column name without what people vary freely: case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def is_named_vector(name: str) -> bool:
    return bool(_VECTOR.fullmatch(name))


class Columns:
    """A table's columns: `width` of them, with `names` if it has a header."""

    def __init__(
        self, source: Source, options: Options, names: Sequence[str] | None, width: int
    ) -> None:
        self.source = source
        self.options = options
        self.names = names
        self.width = width

    def describe(self, position: int) -> str:
        named = self.names and self.names[position]
        return f"column {named!r}" if named else f"column {position} (counting from 0)"

    def choose(self, kinds_of: Callable[[Sequence[int]], Sequence[Kind]]) -> Choice:
        """Choose. `kinds_of(positions)` may be costly, so it is called once, with few of them."""
        positions = self._requested()
        id_position = self._id_position(positions)
        by_kind = positions is None
        reasons = dict.fromkeys(range(self.width), Kind.NUMBER)
        if positions is None:
            candidates = [position for position in reasons if position != id_position]
            reasons.update(zip(candidates, kinds_of(candidates), strict=True))
            positions = self._by_kind(candidates, reasons)
        elif positions:
            kinds_of(positions)
        if self.options.coordinates and self.names and len(positions) == 2:
            positions = self._latitude_first(positions, by_kind)
        names = tuple(self.names[position] for position in positions) if self.names else None
        notes = self._notes(positions, id_position, reasons)
        longitude_first = False
        if self.options.coordinates and self.names and names:
            if self.options.columns is None:
                self._check_no_hemisphere()
            if len(names) == 1:
                longitude_first = _coordinates.is_longitude_first(names[0], self.names)
            named = longitude_first or any(_coordinates.axis_of(it) is not None for it in names)
            if len(names) <= 2 and not (named or self._coordinates(positions)):
                notes.append("took the latitude to come first, as the names do not say")
        return Choice(positions, id_position, names, notes, by_kind, longitude_first)

    def mixed(self, example: str) -> BadValueError:
        return self.source.error(
            f"{example}, and that column has some numbers but more text. Say what it is with "
            f"{self.options.spell('columns')} or {self.options.spell('id_column')}"
        )

    def _id_position(self, positions: list[int] | None) -> int | None:
        wanted, data = self.options.id_column, self.options.inherits("id_column")
        if wanted is None:
            return None
        try:
            found = self._find(wanted)
        except NoSuchColumnError:
            if data is None:
                raise
            return None
        if len(found) != 1:
            raise self.source.error(f"{self.options.spell('id_column')} takes a single column")
        if data is None or self._named(wanted):
            return found[0]
        # The data's id position means nothing in queries that are laid out differently.
        if positions is None:
            needed = len(data.columns) if data.columns else data.rows.shape[1]
            alike = self.options.columns is None and self.width > needed
        else:
            alike = found[0] not in positions
        return found[0] if alike else None

    def _requested(self) -> list[int] | None:
        """The columns that the options or the data name, or None if their kinds must decide."""
        wanted, data = self.options.columns, self.options.inherits("columns")
        if data is not None and data.columns and all(data.columns) and self.names:
            lone_list = len(data.columns) == 1 and data.rows.shape[1] > 1
            if lone_list and not self._named(data.columns[0]):
                return None
            if tuple(self.names) == data.columns:
                return list(range(self.width))
            if self.options.coordinates and self._coordinates(range(self.width)):
                return self._coordinates(range(self.width))
            return [self._find(name, by_position=False)[0] for name in data.columns]
        if wanted is None:
            return self._coordinates(range(self.width)) or None
        try:
            positions = [position for item in wanted for position in self._find(item)]
        except NoSuchColumnError:
            if data is None:
                raise
            return self._coordinates(range(self.width)) or None
        if len(set(positions)) < len(positions):
            raise self.source.error(f"{self.options.spell('columns')} names a column twice")
        return positions

    def _by_kind(self, candidates: list[int], kinds: dict[int, Kind]) -> list[int]:
        for position in candidates:
            if kinds[position] in _NUMERIC and self._is_identifier(position):
                kinds[position] = Kind.IDENTIFIER
        option = self.options.spell("columns")
        lists = [position for position in candidates if kinds[position] is Kind.LIST]
        if len(lists) > 1:
            raise self.source.error(
                f"several columns hold lists of numbers: {self._list(lists)}. "
                f"Choose one with {option}"
            )
        numbers = lists or [position for position in candidates if kinds[position] in _NUMERIC]
        if not lists and (ends := [it for it in candidates if kinds[it] is Kind.FRAGMENT]):
            raise self.source.error(
                f"{self.describe(ends[0])} holds the first or last value of vectors that the "
                f"delimiter has split. Put each vector in quotes, or check "
                f"{self.options.spell('delimiter')}; or name the columns with {option}"
            )
        numbers = self._among_suspects(candidates, kinds, numbers)
        if not numbers:
            found = self._with_reasons(candidates, kinds) or "only the id column"
            raise self.source.error(
                f"there is no column of numbers to search; found {found}. "
                f"Name the columns with {option}, or check {self.options.spell('delimiter')}"
            )
        return numbers

    def _among_suspects(
        self, candidates: list[int], kinds: dict[int, Kind], chosen: list[int]
    ) -> list[int]:
        """A column that may hold the vectors is never passed over, unless a name settles it."""
        names = self.names or [""] * self.width
        suspects = [
            position
            for position in candidates
            if kinds[position] is Kind.VECTOR_LIKE
            or (kinds[position] in (Kind.TEXT, Kind.EMPTY) and is_named_vector(names[position]))
        ]
        if not suspects:
            return chosen
        rivals = [position for position in candidates if kinds[position] is Kind.LIST] + suspects
        named = [position for position in rivals if is_named_vector(names[position])]
        likely = named or (suspects if not chosen else [])
        if len(likely) == 1 and kinds[likely[0]] in VECTOR_KINDS:
            return likely
        doubtful = next((position for position in named if position in suspects), suspects[0])
        held = "may hold the vectors"
        if kinds[doubtful] is not Kind.VECTOR_LIKE:
            held = f"is named like the vectors, but is {kinds[doubtful].value}"
        others = self._list([it for it in chosen + suspects if it != doubtful])
        raise self.source.error(
            f"{self.describe(doubtful)} {held}{f'; the other choice is {others}' * bool(others)}. "
            f"Name the columns to search with {self.options.spell('columns')}"
        )

    def _is_identifier(self, position: int) -> bool:
        if not self.names:
            return False
        # A blank name marks an index only where pandas and R put one: first.
        name = self.names[position]
        if name == "level_0":  # pandas' name for an index, once `index` is taken.
            return "index" in self.names and "level_1" not in self.names
        return bool(_IDENTIFIER.fullmatch(name)) if name else position == 0

    def _coordinates(self, among: Sequence[int]) -> list[int]:
        """The latitude and the longitude, where they are wanted and the names leave no doubt."""
        if not (self.options.coordinates and self.names):
            return []
        return _coordinates.find_pair({position: self.names[position] for position in among})

    def _check_no_hemisphere(self) -> None:
        for position, name in enumerate(self.names or ()):
            if _coordinates.is_hemisphere(name):
                raise self.source.error(
                    f"{self.describe(position)} seems to give the hemisphere, which is not read. "
                    "Make south and west negative; once they are, name the columns, latitude "
                    f"first, with {self.options.spell('columns')}"
                )

    def _latitude_first(self, pair: list[int], by_kind: bool) -> list[int]:
        if ordered := self._coordinates(pair):
            return ordered
        first, second = ((self.names or ())[position] for position in pair)
        axes = _coordinates.axis_of(first), _coordinates.axis_of(second)
        if axes[0] is not None and axes[0] == axes[1]:
            raise self.source.error(
                f"columns {first!r} and {second!r} are both {('latitudes', 'longitudes')[axes[0]]}"
            )
        if axes[0] == _coordinates.LONGITUDE or axes[1] == _coordinates.LATITUDE:
            return pair[::-1]
        if by_kind and axes == (None, None) and _coordinates.may_be_longitude_first(first, second):
            raise self.source.error(
                f"either of {first!r} and {second!r} may be the latitude. Name them, latitude "
                f"first: on a map that is {self.options.spell('columns')} {second},{first}"
            )
        return pair

    @cached_property
    def _lookup(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        exact: dict[str, list[int]] = {}
        loose: dict[str, list[int]] = {}
        for position, name in enumerate(self.names or ()):
            exact.setdefault(name, []).append(position)
            loose.setdefault(simplify(name), []).append(position)
        return exact, loose

    def _named(self, item: str | int) -> list[int]:
        if not isinstance(item, str):
            return []
        exact, loose = self._lookup
        # Simplified, the range 1-2 would be the name 12.
        return exact.get(item) or (
            [] if _POSITIONS.fullmatch(item) else loose.get(simplify(item), [])
        )

    def _find(self, item: str | int, by_position: bool = True) -> list[int]:
        """The column of that name or else, counting from 0, of that position or range."""
        named = self._named(item)
        if len(named) > 1:
            raise self.source.error(
                f"columns {named[0]} and {named[1]} are both named {item!r}; give "
                f"{self.options.spell('columns')} by position, counting from 0"
            )
        if named:
            return named
        if by_position and isinstance(item, str) and "," in item:
            return [position for part in item.split(",") for position in self._find(part.strip())]
        span = _POSITIONS.fullmatch(str(item).strip()) if by_position else None
        if span and int(span[1]) <= int(span[2] or span[1]) < self.width:
            return list(range(int(span[1]), int(span[2] or span[1]) + 1))
        there = (
            f"The columns are {self._list(range(self.width))}"
            if self.names
            else f"The columns have no names, so give positions from 0 to {self.width - 1}"
        )
        if not by_position:
            there += f". Name those that match the data's with {self.options.spell('columns')}"
        raise NoSuchColumnError(f"{self.source.name}: there is no column {item!r}. {there}")

    def _notes(
        self, positions: list[int], id_position: int | None, reasons: dict[int, Kind]
    ) -> list[str]:
        counting = "" if self.names else " (counting from 0)"
        notes = [f"using columns {self._list(positions)}{counting}"] if positions else []
        if id_position is not None:
            notes.append(f"ids from {self.describe(id_position)}")
        used = {*positions, id_position}
        others = [position for position in range(self.width) if position not in used]
        if positions and others:
            notes.append(f"left out {self._with_reasons(others, reasons)}")
        return notes

    def _with_reasons(self, positions: Sequence[int], reasons: dict[int, Kind]) -> str:
        groups = {kind: [it for it in positions if reasons[it] is kind] for kind in Kind}
        return "; ".join(f"{self._list(it)} ({kind.value})" for kind, it in groups.items() if it)

    def _list(self, positions: Sequence[int]) -> str:
        def title(position: int) -> str:
            if not self.names:
                return str(position)
            return self.names[position] or f"unnamed column {position}"

        if len(positions) <= 32:
            return ", ".join(map(title, positions))
        first = ", ".join(map(title, positions[:4]))
        return f"{first}, ..., {title(positions[-1])} ({len(positions):,} in all)"
