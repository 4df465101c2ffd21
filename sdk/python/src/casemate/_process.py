"""Runs one process in the guest. Threads keep it going while the caller is busy elsewhere."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
from typing import IO

from ._control import Connection, Message, shut_down
from ._program import PIECE, Stdin, Streams, Wait, printable
from ._results import CasemateError, Output

# The seconds to wait for a thread, which may be stuck in a read of the caller's file.
JOIN_LIMIT = 1


class Process(contextlib.ExitStack):
    """Leaving its `with` block kills it, with all that it started."""

    def __init__(self, wait: Wait) -> None:
        super().__init__()
        self._wait = wait
        self._status: Message = {}
        self._error: CasemateError | None = None

    async def start(self, directory: str, spec: Message, stdin: Stdin) -> Streams:
        """Gives its output, in which Casemate's notes are more of stderr."""
        source = None if stdin is None else self._open(stdin)
        spec = {**spec, "stdin": source is not None}
        self._control = self.enter_context(Connection(directory, "exec", process=spec))
        notes, self._notes = map(self.enter_context, socket.socketpair())
        self._notes.setblocking(False)
        response = None
        while response is None:
            await self._wait([self._control.fileno()])
            response = self._response()
        if response["type"] == "exited":
            self._status = response["status"]
            shut_down(self._notes)
            return {notes.fileno(): "stderr"}
        if source is not None:
            sink = self.enter_context(self._control.read_stream())
            self._spawn(lambda: self._feed(source, sink), waits_on=sink)
        stdout = self.enter_context(self._control.read_stream())
        stderr = self.enter_context(self._control.read_stream())
        self._spawn(lambda: self._watch(stdout, stderr), waits_on=self._control)
        return {notes.fileno(): "stderr", stdout.fileno(): "stdout", stderr.fileno(): "stderr"}

    def status(self) -> Message:
        """For after its output has ended."""
        if self._error:
            raise self._error
        return self._status

    def _open(self, stdin: bytes | str | IO[bytes]) -> int:
        """A descriptor of our own, since the caller may close theirs."""
        if not isinstance(stdin, str | bytes):
            return self.enter_context(open(os.dup(stdin.fileno()), "rb", buffering=0)).fileno()
        file = self.enter_context(open(os.memfd_create("stdin"), "w+b"))
        file.write(stdin.encode() if isinstance(stdin, str) else stdin)
        file.seek(0)
        return file.fileno()

    def _spawn(self, work: Callable[[], None], waits_on: socket.socket) -> None:
        thread = threading.Thread(target=work, name="casemate", daemon=True)
        thread.start()

        @self.callback
        def end() -> None:
            shut_down(waits_on)
            # The garbage collector may close a stream from any thread, even this one.
            if thread is not threading.current_thread():
                thread.join(JOIN_LIMIT)

    def _response(self) -> Message | None:
        """The next response, or None if that was a note."""
        response = self._control.read()
        if response["type"] != "note":
            return response
        # Notes that nobody reads must not hold up the supervisor.
        with contextlib.suppress(OSError):
            self._notes.send(note(response["text"]).data, socket.MSG_NOSIGNAL)
        return None

    def _feed(self, source: int, sink: socket.socket) -> None:
        poll = select.poll()
        poll.register(source, select.POLLIN)
        poll.register(sink, select.POLLHUP)
        try:
            while dict(poll.poll()).keys() == {source} and (data := os.read(source, PIECE)):
                sink.sendall(data, socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass  # The process need not read it all.
        except OSError as error:
            self._error = CasemateError(f"cannot read stdin: {error}")
            shut_down(self._control)
        shut_down(sink)

    def _watch(self, *outputs: socket.socket) -> None:
        """Reads the responses, and says when all of the output has arrived."""
        unfinished = {output.fileno() for output in outputs}
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        for descriptor in unfinished:
            poll.register(descriptor, select.POLLRDHUP)
        try:
            while not self._status:
                descriptor, _ = poll.poll()[-1]
                if descriptor in unfinished:
                    poll.unregister(descriptor)
                    unfinished.remove(descriptor)
                    if not unfinished:
                        self._control.write({"type": "drained"})
                elif response := self._response():
                    self._status = response["status"]
        except CasemateError as error:
            self._error = self._error or error
        finally:
            for stream in (*outputs, self._notes):
                shut_down(stream)


def note(text: str) -> Output:
    """A line of stderr, as the `casemate` command would print it."""
    return Output("stderr", f"casemate: {printable(text)}\n".encode())
