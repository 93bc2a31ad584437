"""The blocks of an index's rows that stay on one device, within its memory limit.

They are only a cache. The rows themselves are on the host or in a file, so any block can be
dropped, or built on another device.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from surefoot._devices import hotplug
from surefoot._devices.device import Device
from surefoot._errors import BadValueError
from surefoot._protocols.backend import DeviceInfo
from surefoot._search.budget import TILE, UNLIMITED, MemoryBudget, budget_for, natural_limit
from surefoot._search.searcher import MaskSlice, Searcher
from surefoot._search.source import Source
from surefoot._util.arrays import is_mapped
from surefoot._util.locks import Lock
from surefoot._util.timing import Backoff

_SHARE_FOR_COPIES = 0.75
# A large map is read a block at a time, of this share of the limit.
_SHARE_FOR_PAGES = 0.25


class Block(NamedTuple):
    span: range
    segment: Searcher
    mask: MaskSlice
    size: int
    """The bytes that it holds between calls; 0 if it is streamed."""


class BlockCache:
    """Calls hold `lock`, so that the limit holds however many threads search."""

    def __init__(self, device: Device, limit: int | None) -> None:
        self.device = device
        self.lock = Lock()
        self.streaming = False
        """Whether room is kept for rows to pass through."""
        self.spare = 0
        self._asked = limit
        self.limit = self._full_limit()
        self._backoff = Backoff()
        self._halved = False
        self._blocks: weakref.WeakKeyDictionary[object, list[Block]] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakSet[Source] = weakref.WeakSet()
        hotplug.holders.add(self)

    def budget(self, source: Source) -> MemoryBudget:
        budget = budget_for(self.device, source.rows, source.measure, self.limit)
        if self._asked is not None and self._asked < budget.least_limit:
            raise BadValueError(
                f"memory_limit is {self._asked:,} bytes, but {self.device.name} needs at least "
                f"{budget.least_limit:,} for rows like these"
            )
        if self._asked and self.pages_through(source):
            rows = int(_SHARE_FOR_PAGES * self._asked / source.rows[0].nbytes) // TILE * TILE
            budget = replace(budget, most_rows=min(budget.most_rows, max(TILE, rows)))
        return replace(budget, spare=self.spare, streaming=self.streaming)

    def pages_through(self, source: Source) -> bool:
        """Whether the rows are a map whose pages would take over half of the limit."""
        limit = self._asked if self.device.info.kind == "cpu" else None
        return limit is not None and is_mapped(source.rows) and 2 * source.rows.nbytes > limit

    def blocks(self, owner: object) -> Sequence[Block]:
        """They cover the owner's first rows, in order, and go when it does."""
        return self._blocks.get(owner, ())

    def keep(self, owner: object, block: Block) -> None:
        self._blocks[owner] = [*self.blocks(owner), block]

    def room(self, source: Source, replacing: Iterable[object] = ()) -> int:
        """How many more rows like these could stay, if the blocks of those owners went."""
        budget = self.budget(source)
        freed = sum(block.size for owner in replacing for block in self.blocks(owner))
        return budget.rows_in(budget.resident() - self._held() + freed)

    def start_streaming(self, source: Source) -> None:
        with self.lock:
            self.streaming = True
            self._evict(source)

    def has_room_for_copy(self, source: Source) -> bool:
        """Whether a copy of host rows would leave enough of the limit for searching."""
        room = _SHARE_FOR_COPIES * self.budget(source).resident()
        return bool(source.rows.nbytes + self._copied() <= room)

    def count_copy(self, source: Source) -> None:
        """Count the rows themselves against the limit, for as long as they last."""
        with self.lock:
            self._copies.add(source)
            self._evict(source)

    def drop(self, owner: object, source: Source) -> None:
        """Drop the owner's blocks, and any others that the budget no longer covers."""
        self._blocks.pop(owner, None)
        self._evict(source)
        self.device.release()

    def halve(self, owner: object, source: Source) -> bool:
        """The device has less memory than was thought. False if no less can be asked of it."""
        budget = self.budget(source)
        missing = len(source.rows) - sum(len(block.span) for block in self.blocks(owner))
        wanted = self._held() + budget.size(missing) + budget.footprint.ample_workspace
        limit = min(self.limit, wanted) // 2
        if not self._halved:
            self._backoff.fail()
        self._halved = limit >= budget.least_limit
        self.limit = limit if self._halved else self._full_limit()
        self.drop(owner, source)
        return self._halved

    def recover(self) -> None:
        """Before a call: try the whole limit again, once the back-off is over."""
        if self._backoff.failures and self._backoff.is_over():
            if self._halved:
                self.limit, self._halved, self.streaming = self._full_limit(), False, False
            else:  # the last call had all of it
                self._backoff = Backoff()

    def vacate(self, device: DeviceInfo) -> None:
        if device == self.device.info:
            with self.lock:
                self._blocks.clear()
            self.device.release()

    def _full_limit(self) -> int:
        return min(self._asked or UNLIMITED, natural_limit(self.device.info))

    def _held(self) -> int:
        # This copies the references in one step, so another thread may add rows meanwhile.
        owners = filter(None, (reference() for reference in self._blocks.keyrefs()))
        return sum(block.size for owner in owners for block in self.blocks(owner)) + self._copied()

    def _copied(self) -> int:
        return sum(source.rows.nbytes for source in self._copies) if self._copies else 0

    def _evict(self, source: Source) -> None:
        resident = self.budget(source).resident()
        while self._held() > resident and (owners := [o for o, b in self._blocks.items() if b]):
            self._blocks[owners[-1]] = self._blocks[owners[-1]][:-1]
