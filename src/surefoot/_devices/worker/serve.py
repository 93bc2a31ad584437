"""The worker's side: runs one call after another, and ends when its parent does."""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

from surefoot._devices.worker.channel import NO_PAYLOAD, Channel
from surefoot._devices.worker.messages import Call, Heartbeat, Reply
from surefoot._devices.worker.payload import Payload, pack, unpack
from surefoot._errors import DeviceLostError, OutOfMemoryError, SurefootError
from surefoot._util import heartbeat, progress, settings

_SECONDS_BETWEEN_BEATS = 0.05
# These never wait for a driver, and one call of the native core can legitimately take minutes.
_HOST_CODE = (
    "surefoot._backends.host",
    "surefoot._backends.host_tree",
    "surefoot._backends.cpu.assigner",
    "surefoot._backends.cpu.bits",
    "surefoot._cluster.sums",
    "surefoot._util.copying",
)
_PR_SET_PDEATHSIG = 1


def main(parent: int, descriptor: int) -> None:
    if sys.platform == "win32":
        connection = socket.fromshare(sys.stdin.buffer.read())
    else:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
    _exit_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # when memory runs out, Linux should kill this one first
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(Channel(connection, blocking=True)).run()
    os._exit(0)  # a driver may hang in its own clean-up


def _exit_with(parent: int) -> None:
    if sys.platform == "linux":  # this works even while the process is stopped, or holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def watch() -> None:
        try:
            if sys.platform == "win32":
                import psutil

                psutil.Process(parent).wait()
            else:
                os.read(0, 1)  # the parent holds the other end, and never writes
        finally:
            os._exit(0)

    threading.Thread(target=watch, name="surefoot-parent-watch", daemon=True).start()


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._objects: dict[int, Any] = {}
        self._thread = threading.get_ident()
        self._sending = threading.Lock()
        self._busy = threading.Event()
        self._last_beat = 0.0
        self._cancelled = False
        self._warnings: list[tuple[str, type[Warning]]] = []

    def run(self) -> None:
        heartbeat.send_beats_to(self._beat)
        warnings.showwarning = self._note_warning
        warnings.filterwarnings("always", module="surefoot")  # the parent's filters decide
        threading.Thread(target=self._beat_in_host_code, name="surefoot-beat", daemon=True).start()
        self._send(Reply(False, []))
        with progress.listening(lambda done, total: self._send(Heartbeat((done, total)))):
            while True:
                _unread = self._serve_one()

    def _serve_one(self) -> Payload | None:
        """Returns what must stay open until the parent has read it."""
        call, payload = self._channel.receive()
        if not isinstance(call, Call):  # a Cancel, which has done its work or came too late
            return None
        self._last_beat, self._cancelled = time.monotonic(), False
        self._busy.set()
        try:
            failed, result = False, pack(self._run(call, payload), files=False)
        except (Exception, KeyboardInterrupt) as error:
            failed, result = True, pack(_picklable(error), files=False)
        self._busy.clear()
        raised, self._warnings = self._warnings, []
        self._send(Reply(failed, raised), result)
        return result if sys.platform == "win32" else None

    def _run(self, call: Call, payload: Payload) -> Any:
        for handle in call.drop:
            self._objects.pop(handle, None)
        if call.path is not None:
            sys.path[:] = call.path
        settings.adopt(call.settings)
        function, arguments = unpack(payload, self._objects)
        result = function(*arguments)
        if call.keep is None:
            return result
        self._objects[call.keep] = result
        return None

    def _send(self, message: Any, payload: Payload = NO_PAYLOAD) -> None:
        with self._sending:
            self._channel.send(message, payload)

    def _beat(self) -> None:
        now = time.monotonic()
        if now - self._last_beat < _SECONDS_BETWEEN_BEATS or not self._busy.is_set():
            return
        self._last_beat = now
        self._send(Heartbeat())
        if threading.get_ident() == self._thread and not self._cancelled and self._channel.wait(0):
            self._cancelled = True
            raise KeyboardInterrupt

    def _beat_in_host_code(self) -> None:
        """Send heartbeats for the serving thread while it runs host code, which sends none."""
        while self._busy.wait():
            time.sleep(_SECONDS_BETWEEN_BEATS)
            backend = next(iter(self._objects.copy().values()), None)
            frame = sys._current_frames().get(self._thread)
            if _in_host_code(frame, getattr(backend, "driverless", False)):
                self._beat()

    def _note_warning(self, message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        self._warnings.append((str(message), category if _is_ours(category) else RuntimeWarning))


def _in_host_code(frame: FrameType | None, driverless: bool) -> bool:
    """With a `driverless` backend, all of surefoot's code is host code."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package != "numpy" and package not in sys.stdlib_module_names:
            ours = package == "surefoot" and module != __name__
            return module in _HOST_CODE or (driverless and ours)
        frame = frame.f_back
    return False


def _is_ours(kind: type) -> bool:
    """Whether the parent can unpickle it without importing a driver."""
    return kind.__module__.partition(".")[0] in ("builtins", "numpy", "surefoot")


def _picklable(error: BaseException) -> BaseException:
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, MemoryError) and not isinstance(error, SurefootError):
        error = OutOfMemoryError(f"the device's worker ran out of memory. {error}".strip())
    elif not _is_ours(type(error)):
        error = DeviceLostError(f"the driver raised {type(error).__name__}: {error}")
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, ValueError | TypeError) or not isinstance(error, SurefootError):
        error.add_note(f"In the worker:\n{trace}")
    return error
