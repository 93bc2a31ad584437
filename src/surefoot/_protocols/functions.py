"""What `DataParallel` needs from a `Compiler`: plans that pass arrays to each other on the device.

An `ArrayLibrary` needs nothing more, as the interpreter does this with its arrays.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from surefoot._protocols.loop import Compiler, Plan
from surefoot._util.arrays import Array, HostArray


class Function(Protocol):
    """A plan without state. It is used by one thread at a time."""

    def start(self, inputs: Sequence[Array]) -> list[Array]:
        """Returns the outputs without waiting for them.

        They last until the next call, and may be among its inputs.
        """

    def finish(self) -> None:
        """Wait for the last call, and raise if the device did not complete it."""


class Transfers(Protocol):
    """Both are given at least one array."""

    def upload(self, arrays: Sequence[HostArray]) -> list[Array]: ...

    def download(self, arrays: Sequence[Array]) -> list[HostArray]: ...


@runtime_checkable
class FunctionCompiler(Compiler, Transfers, Protocol):
    def function(self, plan: Plan) -> Function: ...
