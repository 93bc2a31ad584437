"""What a reader is asked to do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from surefoot._errors import BadTypeError, BadValueError
from surefoot.formats._cells import MARKS
from surefoot.formats._source import Source
from surefoot.formats._spool import Spool
from surefoot.formats._vectors import Vectors

Role = Literal["data", "queries", "answers"]

# The usual names of each role's array in a file that holds several, likeliest first.
_ARRAY_NAMES: dict[Role, tuple[str, ...]] = {
    "data": ("train", "base", "data", "embeddings", "vectors"),
    "queries": ("test", "queries", "query"),
    "answers": ("neighbors", "neighbours", "ids", "indices"),
}
_MOST_LISTED = 40


@dataclass(frozen=True)
class Options:
    """The arguments of `read`, followed by those that only the command line sets."""

    columns: Sequence[str | int] | None = None
    id_column: str | int | None = None
    skip_incomplete: bool = False
    array: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None

    role: Role = "data"
    # The data that these queries go with.
    data: Vectors | None = None
    # Which of `columns` and `id_column` were given for the data, and so apply to the queries only
    # as far as they fit.
    inherited: Collection[str] = ()
    # Whether the vectors are a latitude and a longitude.
    coordinates: bool = False
    # Whether the search will use the metric that the file names.
    needs_metric: bool = False
    # How much of what is decoded may stay in memory, where that is less than usual.
    memory_bytes: int | None = None
    command_line: bool = False
    # Filled in by each shard of text whose numbers have a decimal comma (True) or an unsettled
    # mark (False), with a cell that shows it.
    marks: dict[str, tuple[bool, str] | None] | None = None

    def check(self) -> None:
        """Raise if an option has a value that could suit no file."""
        for option in ("array", "encoding", "delimiter", "decimal"):
            if not isinstance(value := getattr(self, option), str | None):
                raise BadTypeError(f"{self.spell(option)} must be a string, not {value!r}")
        if not isinstance(self.header, Real | None):
            raise BadTypeError(f"{self.spell('header')} must be a line number, not {self.header!r}")
        if self.decimal not in (None, *MARKS):
            raise BadValueError(f"{self.spell('decimal')} is '.' or ',', not {self.decimal!r}")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise BadValueError(
                f"{self.spell('delimiter')} is one character other than a quote or a line end, "
                f"not {self.delimiter!r}"
            )
        if self.header is not None and self.header < 0:
            raise BadValueError(f"{self.spell('header')} is a line number from 1, or 0 for none")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except LookupError:
                raise BadValueError(f"there is no text encoding {self.encoding!r}") from None

    def inherits(self, option: str) -> Vectors | None:
        """The data from which these queries take `option`, if they do."""
        return self.data if option in self.inherited else None

    def spell(self, option: str) -> str:
        """How this caller writes `option`, for a message that suggests it."""
        if not self.command_line:
            return f"`{option}`"
        prefix = "query-" if self.role == "queries" and "column" in option else ""
        return f"--{prefix}{option.replace('_', '-')}"

    def spell_array(self, source: Source, name: str) -> str:
        return f"{source.name}:{name}" if self.command_line else f"array={name!r}"

    def spool(self) -> Spool:
        return Spool(self.memory_bytes)

    def choose_array(self, source: Source, shapes: dict[str, tuple[int, ...]]) -> str:
        """Which of a file's numeric arrays to read."""
        if self.array in shapes:
            return self.array
        if not shapes:
            raise source.error("the file holds no array of numbers")
        matrices = [name for name, shape in shapes.items() if len(shape) == 2] or list(shapes)
        if self.array is None:
            usual = [name for name in _ARRAY_NAMES[self.role] if name in matrices]
            if usual or len(matrices) == 1:
                return (usual or matrices)[0]
            alike = {shapes[name] for name in matrices}
            if len(alike) == 1 and len(shape := alike.pop()) == 1 and self.role == "data":
                raise source.error(
                    f"the file holds no matrix, but {len(matrices):,} arrays of {shape[0]:,} "
                    f"values, such as {matrices[0]!r}. Stack them into one, as numpy.stack or "
                    "torch.stack does, and save that"
                    + "; --labels takes their names from a text file"
                    * self.command_line
                )
        listed = ", ".join(f"{name} {shapes[name]}" for name in list(shapes)[:_MOST_LISTED])
        listed += f", ... ({len(shapes):,} in all)" if len(shapes) > _MOST_LISTED else ""
        way = self.spell_array(source, matrices[0])
        problem = (
            "the file holds several arrays"
            if self.array is None
            else f"there is no array of numbers named {self.array!r}"
        )
        raise source.error(f"{problem}. It has {listed}; choose one, as in {way}")
