"""Runs the `casemate` command. All waiting for its output goes through one `Wait`."""

import asyncio
import contextlib
import os
import pathlib
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import IO, Literal

from ._results import CasemateError, Output, Result

StrPath = str | os.PathLike[str]
Stdin = bytes | str | IO[bytes] | None
# Gives one of the descriptors, once it can be read.
Wait = Callable[[Collection[int]], Awaitable[int]]
Sleep = Callable[[float], Awaitable[None]]
# Which stream each descriptor is.
Streams = dict[int, Literal["stdout", "stderr"]]

# The seconds that `run` and `cp` have to tidy up when they are abandoned.
TIDY_LIMIT = 10
# What a pipe holds.
PIECE = 64 << 10


class Program:
    """The command, with the environment that it had when it was found."""

    def __init__(self, given: StrPath | None, wait: Wait) -> None:
        name = os.fspath(given or os.environ.get("CASEMATE_PROGRAM") or "casemate")
        path = shutil.which(name)
        if path is None:
            raise CasemateError(
                f"cannot find the program {name!r}: "
                "put casemate on PATH, or give its path in CASEMATE_PROGRAM or program="
            )
        self.path = os.path.abspath(path)
        self.wait = wait
        self.environ = dict(os.environ)
        home = os.environ.get("CASEMATE_HOME") or os.path.join(
            os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "casemate"
        )
        # The sandbox must still be found after a change of directory.
        self.home = self.environ["CASEMATE_HOME"] = str(pathlib.Path(home).absolute())

    async def run(
        self, *args: str, env: Mapping[str, str] | None = None, keep_open: Sequence[int] = ()
    ) -> Result:
        """Runs the command to its end. Cancelling this ends it."""
        try:
            # In a session of its own, so that Ctrl-C reaches Python and not the guest.
            process = subprocess.Popen(
                [self.path, *args],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**self.environ, **(env or {})},
                pass_fds=keep_open,
                start_new_session=True,
            )
        except OSError as error:
            raise CasemateError(f"cannot run casemate {args[0]}: {error}") from error
        assert process.stdout and process.stderr
        pipes: Streams = {process.stdout.fileno(): "stdout", process.stderr.fileno(): "stderr"}
        streams = {"stdout": bytearray(), "stderr": bytearray()}
        with process:
            try:
                while output := await read(pipes, self.wait):
                    streams[output.stream] += output.data
                # Its streams end only as it exits.
                return Result(process.wait(), bytes(streams["stdout"]), bytes(streams["stderr"]))
            finally:
                # This does not await, so no cancellation can cut it short.
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGTERM)
                    try:
                        process.communicate(timeout=TIDY_LIMIT)
                    except subprocess.TimeoutExpired:
                        os.killpg(process.pid, signal.SIGKILL)


async def read(streams: Streams, wait: Wait) -> Output | None:
    """The next piece of any stream, or None once all have ended."""
    while streams:
        descriptor = await wait(streams)
        stream = streams.pop(descriptor)
        with contextlib.suppress(ConnectionResetError):
            if data := os.read(descriptor, PIECE):
                # It goes to the back, so that one busy stream does not starve another.
                streams[descriptor] = stream
                return Output(stream, data)
    return None


def checked(result: Result) -> Result:
    if result.exit_code != 0:
        raise failure(result.exit_code, result.stderr)
    return result


def failure(exit_code: int, stderr: bytes) -> CasemateError:
    return CasemateError(message(stderr) or f"casemate ended with status {exit_code}")


def message(stderr: bytes) -> str:
    return printable(stderr.decode(errors="replace").strip().removeprefix("casemate: "))


def printable(text: str) -> str:
    """Text that is safe to print, since a guest may have written some of it."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


async def wait_in_loop(descriptors: Collection[int]) -> int:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[int] = loop.create_future()

    def wake(descriptor: int) -> None:
        if not ready.done():
            ready.set_result(descriptor)

    try:
        for descriptor in descriptors:
            loop.add_reader(descriptor, wake, descriptor)
        return await ready
    finally:
        for descriptor in descriptors:
            loop.remove_reader(descriptor)


async def wait_in_thread(descriptors: Collection[int]) -> int:
    """Blocks, and so never suspends the coroutine that awaits it."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return poll.poll()[0][0]


async def sleep_in_thread(seconds: float) -> None:
    time.sleep(seconds)
