"""Messages on a stream socket: a small tuple of plain data, and an optional payload."""

import array
import os
import pickle
import select
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

from surefoot._devices.worker.messages import MESSAGES
from surefoot._devices.worker.payload import MOST_REGIONS, Payload
from surefoot._devices.worker.regions import Region

NO_PAYLOAD = Payload(b"", ())

_HEADER, _CHUNK = 8, 1 << 16
_PASSES_DESCRIPTORS = hasattr(socket, "SCM_RIGHTS")
# A program may have restored SIGPIPE's default action, and a dead peer must not end it.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(4 * MOST_REGIONS) if _PASSES_DESCRIPTORS else 0


class Channel:
    """A closed peer raises EOFError or OSError; a stalled one, TimeoutError.

    A small message takes one system call to send, and one to read once it has come.
    """

    def __init__(self, connection: socket.socket, blocking: bool) -> None:
        """If not `blocking`, `timeout` bounds each stall within a message."""
        self.socket = connection
        self.timeout = 0.0
        connection.setblocking(blocking)
        if connection.family in (socket.AF_INET, socket.AF_INET6):  # Windows' socket pairs
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = bytearray()
        self._regions: deque[Region] = deque()

    def wait(self, seconds: float) -> bool:
        """Whether something has arrived. It reads nothing, so it is safe to interrupt."""
        return bool(self._unread) or _is_ready(self.socket, False, seconds)

    def send(self, message: Any, payload: Payload = NO_PAYLOAD) -> None:
        regions = [(each.size, each.is_file, each.two_way, each.name) for each in payload.regions]
        fields = (MESSAGES.index(type(message)), tuple(message), regions, payload.pickled)
        body = pickle.dumps(fields, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(len(body).to_bytes(_HEADER, "little") + body)
        attached = payload.regions if _PASSES_DESCRIPTORS else ()
        while rest:
            try:
                rest, attached = rest[self._send_some(rest, attached) :], ()
            except BlockingIOError:
                self._wait_ready(writing=True)

    def receive(self) -> tuple[Any, Payload]:
        size = int.from_bytes(self._read(_HEADER), "little")
        kind, fields, described, pickled = pickle.loads(self._read(size))
        if not _PASSES_DESCRIPTORS:
            self._regions.extend(Region(0, False, None) for _ in described)
        if len(self._regions) < len(described):
            raise OSError("too many open files to receive shared memory")
        regions = []
        for description in described:
            region = self._regions.popleft()
            region.size, region.is_file, region.two_way, region.name = description
            regions.append(region)
        return MESSAGES[kind](*fields), Payload(pickled, regions)

    def _send_some(self, data: memoryview, regions: Sequence[Region]) -> int:
        if not regions:
            return self.socket.send(data, _NO_SIGNAL)
        descriptors = array.array("i", [region.descriptor or 0 for region in regions])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)]
        return self.socket.sendmsg([data[:1]], rights, _NO_SIGNAL)

    def _read(self, size: int) -> bytearray:
        while len(self._unread) < size:
            try:
                self._unread += self._receive_some()
            except BlockingIOError:
                self._wait_ready(writing=False)
        data = self._unread[:size]
        del self._unread[:size]
        return data

    def _receive_some(self) -> bytes:
        if _PASSES_DESCRIPTORS:
            data, extras, _, _ = self.socket.recvmsg(_CHUNK, _ROOM_FOR_DESCRIPTORS)
            for _, _, descriptors in extras:
                for descriptor in array.array("i", descriptors):
                    self._regions.append(Region(0, False, descriptor))
                    os.set_inheritable(descriptor, False)
        else:
            data = self.socket.recv(_CHUNK)
        if not data:
            raise EOFError
        return data

    def _wait_ready(self, writing: bool) -> None:
        if not _is_ready(self.socket, writing, min(self.timeout, 1e6)):
            raise TimeoutError


def _is_ready(connection: socket.socket, writing: bool, seconds: float) -> bool:
    if not hasattr(select, "poll"):  # Windows, whose select takes any socket
        sides = ([], [connection]) if writing else ([connection], [])
        return any(select.select(*sides, [], seconds))
    poll = select.poll()
    poll.register(connection, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(1e3 * seconds))
