"""A client of the control API, which a sandbox serves on a Unix socket."""

import contextlib
import json
import os
import socket
import struct
import threading
from typing import Any

from ._program import StrPath, Wait, printable
from ._results import CasemateError

Message = dict[str, Any]

LENGTH = struct.Struct("<I")
DESCRIPTOR = struct.Struct("i")
ENDED = "the sandbox has ended (`casemate ps --all` says how)"
# The seconds that a sandbox's command has after its stop signal, and its supervisor after that.
GRACE = 10
SHUTDOWN_LIMIT = 30


class Connection(socket.socket):
    """One call to the sandbox whose run has this directory."""

    def __init__(self, directory: str, method: str, **fields: object) -> None:
        super().__init__(socket.AF_UNIX)
        with contextlib.ExitStack() as stack:
            self.setblocking(True)
            try:
                # The path of a socket must fit in 108 bytes.
                handle = os.open(directory, os.O_PATH)
                stack.callback(os.close, handle)
                self.connect(f"/proc/self/fd/{handle}/control")
            except OSError as error:
                self.close()
                is_gone = isinstance(error, FileNotFoundError | ConnectionError)
                state = "is not running" if is_gone else f"cannot be reached: {error}"
                run = os.path.basename(directory)
                raise CasemateError(f"the sandbox {run} {state}") from error
        self.write({"version": 1, "method": method, **fields})

    def __exit__(self, *_: object) -> None:
        # Closing would not do, since a forked child may have a copy.
        shut_down(self)
        self.close()

    def write(self, message: Message) -> None:
        body = json.dumps(message).encode()
        # If the supervisor has hung up, the next response says why.
        with contextlib.suppress(ConnectionError):
            self.sendall(LENGTH.pack(len(body)) + body, socket.MSG_NOSIGNAL)

    def read(self) -> Message:
        """The next response. It blocks until that comes."""
        try:
            (length,) = LENGTH.unpack(self.recv(LENGTH.size, socket.MSG_WAITALL))
            response: Message = json.loads(self.recv(length, socket.MSG_WAITALL))
        except (ConnectionError, struct.error, ValueError) as error:
            raise CasemateError(ENDED) from error
        if response["type"] == "error":
            raise CasemateError(printable(response["message"]))
        return response

    def read_stream(self) -> socket.socket:
        """One of the sockets that follow `streams`."""
        room = socket.CMSG_LEN(DESCRIPTOR.size)
        data, ancillary, _, _ = self.recvmsg(4, room, socket.MSG_CMSG_CLOEXEC)
        if not ancillary:
            raise CasemateError("cannot take a stream: too many open files" if data else ENDED)
        stream = socket.socket(fileno=DESCRIPTOR.unpack(ancillary[0][2])[0])
        stream.setblocking(True)
        return stream


async def stop(directory: str, wait: Wait) -> None:
    """Returns when the sandbox has ended, or should have."""
    with Connection(directory, "wait") as waiting, Connection(directory, "stop", grace=GRACE):
        timer = threading.Timer(GRACE + SHUTDOWN_LIMIT, shut_down, [waiting])
        timer.start()
        try:
            await wait([waiting.fileno()])
        finally:
            timer.cancel()


def shut_down(stream: socket.socket) -> None:
    """Wakes each thread that waits on it. What has arrived can still be read."""
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


def encode(text: StrPath) -> str | list[int]:
    """An argument, variable or path as the API takes it."""
    data = os.fsencode(text)
    if b"\0" in data:
        raise ValueError("embedded null byte")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
