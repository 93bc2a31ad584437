"""Messages on a stream socket: a short note of plain data, and perhaps a parcel."""

import array
import os
import pickle
import selectors
import socket
import struct
from typing import Any

from surefoot._devices.worker.parcel import MOST_REGIONS, Parcel
from surefoot._devices.worker.regions import Region

NOTHING = Parcel(b"", ())

_HEADER = struct.Struct("<QQ")
_PASSES_DESCRIPTORS = hasattr(socket, "SCM_RIGHTS")
# A program may have restored SIGPIPE's default action, and a dead peer must not end it.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
# Neither holds state in the kernel, which a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Channel:
    """A closed peer raises EOFError or OSError; a stalled one, TimeoutError."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        if connection.family in (socket.AF_INET, socket.AF_INET6):  # Windows' socket pairs
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector = _Selector()
        self._selector.register(connection, selectors.EVENT_READ)

    def wait(self, seconds: float) -> bool:
        """Whether something has arrived. It reads nothing, so it is safe to interrupt."""
        return bool(self._selector.select(seconds))

    def send(self, note: Any, parcel: Parcel = NOTHING) -> None:
        regions = [(region.size, region.is_file, region.name) for region in parcel.regions]
        label = pickle.dumps((note, regions), pickle.HIGHEST_PROTOCOL)
        data = _HEADER.pack(len(label), len(parcel.payload)) + label + parcel.payload
        if parcel.regions and _PASSES_DESCRIPTORS:
            descriptors = array.array("i", [region.descriptor or 0 for region in parcel.regions])
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)]
            self.socket.sendmsg([data[:1]], rights, _NO_SIGNAL)
            data = data[1:]
        self.socket.sendall(data, _NO_SIGNAL)

    def receive(self) -> tuple[Any, Parcel]:
        start = b""
        descriptors: list[int] = []
        if _PASSES_DESCRIPTORS:
            start, descriptors, _, _ = socket.recv_fds(self.socket, _HEADER.size, MOST_REGIONS)
        arrived = [Region(0, False, descriptor) for descriptor in descriptors]
        label_size, payload_size = _HEADER.unpack(start + self._read(_HEADER.size - len(start)))
        body = memoryview(self._read(label_size + payload_size))
        note, regions = pickle.loads(body[:label_size])
        if not _PASSES_DESCRIPTORS:
            arrived = [Region(0, False, None) for _ in regions]
        if len(arrived) != len(regions):
            raise OSError("too many open files to receive shared memory")
        for region, description in zip(arrived, regions, strict=True):
            region.size, region.is_file, region.name = description
            if region.descriptor is not None:
                os.set_inheritable(region.descriptor, False)
        return note, Parcel(bytes(body[label_size:]), arrived)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self.socket.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data
