"""What loops need from a backend, whose `graphs()` gives a `Compiler` or an `ArrayLibrary`.

A compiler is handed a `Plan`: the step, already fused into kernels of scalar instructions. An
array library is driven by the interpreter. A backend without `graphs` is the host, and gets NumPy.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from surefoot._protocols.ir import Spec
from surefoot._util.arrays import Array, HostArray


class Slot(NamedTuple):
    """An array in device memory. `number` counts within the graph's list of that kind."""

    kind: Literal["state", "next", "input", "output", "constant", "temporary"]
    number: int


class Let(NamedTuple):
    """name = op(operands), on scalars. Operands are earlier names.

    `op` is an elementwise operation of the IR, whose `detail` is the dtype of its last operand, or:
        literal  the `detail`
        load     a slot at offset + an index, for `detail` = (slot, offset)
        before   whether an index is below `detail`
    These give the dtype "index", a whole number in [0, 2^31):
        linear   offset + the sum of factor * operand, for `detail` = (factors, offset)
        digit    operand // divisor % modulus, for `detail` = (divisor, modulus or None)
        mirror   `detail` - operand
        window   operand - start if that is in [0, length), or else any index in that range
        lookup   an integer, kept within [0, `detail`]
    """

    name: str
    dtype: str
    op: str
    operands: tuple[str, ...] = ()
    detail: Any = None


class Fold(NamedTuple):
    """name = `term` combined by `op`, as the index `counter` runs over [0, extent) in any order."""

    name: str
    dtype: str
    op: str
    counter: str
    extent: int
    body: Sequence[Let]
    term: str
    contiguous: bool
    """Whether the largest array that it reads is adjacent in memory along the counter."""


class Operand(NamedTuple):
    """An element of a product's operand, from the indices "group", "line" and "inner". A line is a
    row of the first operand, or a column of the second."""

    body: Sequence[Let]
    term: str
    contiguous: bool
    """Whether it is adjacent in memory along the inner axis, rather than along the lines."""


class Product(NamedTuple):
    """name = element `i` of a b, in float32, for `shape` = (groups, rows, inner, columns)."""

    name: str
    shape: tuple[int, int, int, int]
    a: Operand
    b: Operand


class Put(NamedTuple):
    slot: Slot
    name: str
    dtype: str
    at: str = "i"


@dataclass(eq=False)
class Kernel:
    """For each index `i` below `size`: run the body, and write an element of some slots.

    No put depends on two products, or on a product and a fold.
    """

    size: int
    body: list[Let | Fold | Product] = field(default_factory=list)
    puts: list[Put] = field(default_factory=list)
    partitions: dict[Slot, int] = field(default_factory=dict)
    """For each temporary that it reads: cut that and the kernel into this many equal ranges, and
    each range of the kernel reads only the same range of the temporary."""


@dataclass
class Stage:
    """Its kernels read only what earlier stages wrote, so they may all run at once."""

    number: int
    """Stages are numbered as they are written, through the bodies of loops too."""
    kernels: list[Kernel]


class Repeat(NamedTuple):
    """Runs its stages for as long as the boolean in `flag` is true."""

    stages: Sequence["Stage | Repeat"]
    flag: Slot
    repeats: int | None
    """How often that is, if the data do not decide it."""


class Temporary(NamedTuple):
    size: int
    written: int
    last_read: int
    """Both are numbers of stages."""


@dataclass(frozen=True)
class Plan:
    stages: Sequence[Stage | Repeat]
    """The last is a stage."""
    state: Sequence[Spec]
    changing: Sequence[int]
    """The arrays of the state that have a "next" slot."""
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    constants: Sequence[HostArray]
    temporaries: Sequence[Temporary]


class Runner(Protocol):
    """One step on one device, with its state. It is used by one thread at a time."""

    method: str
    """How it runs the step, in words."""

    def load(self, state: Sequence[HostArray]) -> None:
        """Replace the whole state."""

    def advance(
        self, steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        """Take at least one step. Inputs and outputs have a leading axis of that length.

        Returns the arrays of the state that change, and the outputs. The caller owns both.
        """


@runtime_checkable
class Compiler(Protocol):
    has_float64: bool

    def suits_product(self, count: int, rows: int, inner: int, columns: int) -> bool:
        """Whether a `Product` of this shape beats a fold."""

    def compile(self, plan: Plan) -> Runner: ...


class ArrayLibrary(Protocol):
    name: str
    has_float64: bool
    xp: Any
    """The array API's functions that the interpreter uses, and erf, fmod, bitcast, windows,
    take_rows and add_rows. Its uint32 may be int64, which the interpreter then wraps."""

    def in_use(self) -> AbstractContextManager[Any]:
        """Surrounds every use of the library's arrays."""

    def upload(self, array: HostArray) -> Array:
        """Nothing is written to the result."""

    def download(self, array: Array) -> HostArray:
        """A copy."""

    def can_record(self) -> bool: ...

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A quicker way to repeat `work`, which only writes to arrays that outlive it.

        Recording may run the work.
        """
