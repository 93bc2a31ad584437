"""One worker process, as its parent sees it."""

import contextlib
import enum
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any

from surefoot._devices.worker.channel import Channel
from surefoot._devices.worker.messages import Call, Cancel, Reply
from surefoot._devices.worker.payload import Payload
from surefoot._devices.worker.regions import anonymous_file
from surefoot._errors import DeviceLostError
from surefoot._util import progress

# Not multiprocessing, which would import the user's main module.
_PROGRAM = (
    "import sys; parent, socket, *sys.path[:] = sys.argv[1:]; "
    "from surefoot._devices.worker.serve import main; main(int(parent), int(socket))"
)
# The deadline is counted down in steps, so that time with both processes suspended does not count.
_STEP_SECONDS = 0.25
# For an interrupted call to stop, and for a killed process to go.
_GRACE_SECONDS = 2.0
_OUTPUT_TAIL = 600
# Exit codes from here on are NTSTATUS errors, which are known by their hexadecimal form.
_WINDOWS_CRASHES = 0xC0000000


class _State(enum.Enum):
    READY = enum.auto()
    WAITING = enum.auto()
    """A reply is pending, and no message is half read."""
    MID_MESSAGE = enum.auto()
    """If an exception leaves it in this state, the channel is unusable."""


def search_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


class Process:
    """Not thread-safe. On Linux the child dies with the thread that made this object."""

    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self.name = name
        self._state = _State.WAITING  # for the handshake
        self._ended = False
        self._output = anonymous_file()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours, blocking=False)
        with theirs:
            try:
                self._child = self._spawn(theirs, {**os.environ, **environment})
            except BaseException:
                ours.close()
                self._output.close()
                raise
        self.pid = self._child.pid
        _processes.add(self)

    def _spawn(self, theirs: socket.socket, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to start")
        program = sys.executable
        options: dict[str, Any]
        if sys.platform == "win32":
            # A virtual environment's python.exe is only a launcher, with another process id.
            environment["__PYVENV_LAUNCHER__"], program = program, sys._base_executable
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
            options = {"creationflags": flags}
        else:
            # Its own process group shields it from Ctrl-C, and lets killpg reach its compilers.
            options = {"pass_fds": [theirs.fileno()], "process_group": 0}
        child = subprocess.Popen(
            [program, "-c", _PROGRAM, str(os.getpid()), str(theirs.fileno()), *search_path()],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            env=environment,
            **options,
        )
        if sys.platform == "win32":
            with child.stdin:
                child.stdin.write(theirs.share(child.pid))
        return child

    @property
    def ready(self) -> bool:
        if self._state is not _State.READY or self._ended:
            return False
        # Death closes the socket, but on Windows the close may arrive later.
        quiet = sys.platform != "win32" and not self._channel.wait(0)
        return quiet or self._child.poll() is None

    def exchange(
        self, call: Call | None, payload: Payload, deadline: float
    ) -> tuple[Reply, Payload]:
        """With no call, wait for the handshake. A DeviceLostError leaves the process ended."""
        try:
            self._channel.timeout = deadline
            if call is not None:
                self._state = _State.MID_MESSAGE
                self._channel.send(call, payload)
            return self._await_reply(deadline)
        except (EOFError, OSError) as error:
            if self._state is not _State.MID_MESSAGE:
                raise  # from a signal handler or a progress listener
            if not isinstance(error, TimeoutError):
                raise DeviceLostError(self._describe_exit(error)) from None
            self.end()
            raise DeviceLostError(
                f"the worker of {self.name} was silent for {deadline:g} s, so it was ended; "
                "if the device is only slow, raise the deadline (SUREFOOT_DEADLINE)"
            ) from None

    def _await_reply(self, deadline: float) -> tuple[Reply, Payload]:
        left = deadline
        while True:
            self._state = _State.WAITING
            arrived = self._channel.wait(min(left, _STEP_SECONDS))
            self._state = _State.MID_MESSAGE
            if not arrived:
                left -= _STEP_SECONDS
                if self._child.poll() is not None and not self._channel.wait(0):
                    raise EOFError  # a child of its own still holds the socket
                if left <= 0:
                    raise TimeoutError
                continue
            message, payload = self._channel.receive()
            if isinstance(message, Reply):
                self._state = _State.READY
                return message, payload
            left = deadline
            if message.progress:
                self._state = _State.WAITING
                progress.advance(*message.progress)

    def cancel_pending(self) -> bool:
        """Cancel an interrupted call, if any. Returns whether the process can take another."""
        if self._state is _State.WAITING and not self._ended:
            stop = time.monotonic() + _GRACE_SECONDS
            with contextlib.suppress(EOFError, OSError):
                self._state = _State.MID_MESSAGE
                self._channel.timeout = _GRACE_SECONDS
                self._channel.send(Cancel())
                while (left := stop - time.monotonic()) > 0 and self._channel.wait(left):
                    if isinstance(self._channel.receive()[0], Reply):
                        self._state = _State.READY
                        break
        return self.ready

    def _describe_exit(self, error: Exception) -> str:
        """End it, and describe how it failed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_STEP_SECONDS)
        code = self._child.returncode
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_TAIL))
        output = " ".join(self._output.read().decode(errors="replace").split())
        self.end()
        if code is None:
            status = f"stopped answering ({str(error) or 'it closed its socket'})"
        elif code >= _WINDOWS_CRASHES:
            status = f"crashed with the status 0x{code:08X}"
        elif code >= 0:
            status = f"exited with code {code}"
        elif code == -signal.SIGKILL:
            status = "was killed (SIGKILL), as happens when memory runs out"
        else:
            status = f"died of signal {-code} ({signal.strsignal(-code)})"
        tail = f"; its last output: {output}" if output else ""
        return f"the worker of {self.name} {status}{tail}"

    def end(self) -> None:
        """Kill it. There is nothing to save, and a driver's own clean-up may hang."""
        if self._ended:
            return
        self._state = _State.MID_MESSAGE
        if self._child.poll() is None:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel
                self._child.wait(_GRACE_SECONDS)
        self._close()

    def _close(self) -> None:
        self._ended = True
        self._channel.socket.close()
        self._output.close()
        if self._child.stdin is not None:
            self._child.stdin.close()


def _disown_all() -> None:
    """A forked child must not talk to its parent's workers, nor keep them alive."""
    for process in _processes:
        process._close()
        process._child.returncode = 0


_processes: weakref.WeakSet[Process] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
