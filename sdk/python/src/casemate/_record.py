"""Reads a run's record, and learns from it how a command ended."""

import contextlib
import hashlib
import itertools
import json
import os
import threading
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ._arguments import flags
from ._program import Child, Program, failure
from ._results import Report

Event = dict[str, Any]
Ending = Literal["exited", "timeout", "failed"]

# What `casemate exec` gives for a timeout, for its own failure, and for a sandbox that was ended.
# A command can exit with each of them too, and can print whatever Casemate would.
AMBIGUOUS = (124, 125, 137)


@dataclass(frozen=True)
class Ticket:
    """What finds one `exec` in the record, since Casemate does not give out its number.

    Commands that overlap spell their directories with different numbers of leading slashes, which
    mean the same to Linux. So a ticket's command is the last that was recorded with its spelling.
    """

    slashes: int
    after: str | None

    def spell(self, directory: str) -> str:
        return "/" * self.slashes + directory.lstrip("/")

    def fits(self, directory: str) -> bool:
        return directory == self.spell(directory)


class Record:
    def __init__(self, program: Program, run: str) -> None:
        self.run = run
        self._program = program
        self._lock = threading.Lock()
        self._taken: set[int] = set()
        # The `seq` and cursor of the newest event that has been searched.
        self._searched: tuple[int, str | None] = (-1, None)

    async def events(self, after: str | None, follow: bool) -> AsyncGenerator[Event, None]:
        args = ["events", "--json", *flags(after=after), *["--follow"] * follow, self.run]
        unfinished = stderr = b""
        with Child(self._program, args) as child:
            while output := await child.read():
                if output.stream == "stderr":
                    stderr += output.data
                    continue
                *lines, unfinished = (unfinished + output.data).split(b"\n")
                for line in lines:
                    yield json.loads(line)
            if code := child.exit_code():
                raise failure(code, stderr)

    async def report(self) -> Report:
        with Child(self._program, ["report", "--json", self.run]) as child:
            result = await child.collect()
        # The exit code is the claim's, unless nothing was printed.
        if result.exit_code < 0 or not result.stdout:
            raise failure(result.exit_code, result.stderr)
        report: Report = json.loads(result.stdout)
        return report

    async def workdir(self) -> str:
        """The directory of the sandbox's own command."""
        started, _ = await self._search(None)
        return str(started[0]["workdir"])

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        with self._lock:
            slashes = next(n for n in itertools.count(1) if n not in self._taken)
            self._taken.add(slashes)
        try:
            yield Ticket(slashes, self._searched[1])
        finally:
            self._taken.discard(slashes)

    async def ending(self, ticket: Ticket, command: Sequence[str], code: int) -> Ending:
        """Whether `code`, which `casemate exec` exited with, is the command's own."""
        if code not in AMBIGUOUS:
            return "exited" if code >= 0 else "failed"
        started, ends = await self._search(ticket.after)
        started = [event for event in started if ticket.fits(event["workdir"])]
        # The arguments tell ours from an operator's, unless a secret in them was replaced.
        digest = hashlib.sha256(b"".join(os.fsencode(word) + b"\0" for word in command)).hexdigest()
        started = [event for event in started if event["args"].endswith(digest)] or started
        own = [event for event in ends if started and event["process"] == started[-1]["process"]]
        if code == 124 and any(event.get("reason") == "timeout" for event in own):
            return "timeout"
        return "exited" if any(event.get("exit_code") == code for event in own) else "failed"

    async def _search(self, after: str | None) -> tuple[list[Event], list[Event]]:
        """The starts of processes, and their kills and exits."""
        started, ends = [], []
        async with contextlib.aclosing(self.events(after, follow=False)) as events:
            async for event in events:
                if event["kind"] == "process.start":
                    started.append(event)
                elif event["kind"] in ("process.kill", "process.exit"):
                    ends.append(event)
                with self._lock:
                    if event["seq"] > self._searched[0]:
                        self._searched = (event["seq"], event["cursor"])
        return started, ends
