"""Reads a run's events from its record, as they are written."""

import fcntl
import itertools
import json
import os
from collections.abc import AsyncGenerator
from typing import Any

from ._program import Sleep
from ._results import CasemateError

POLL = 0.05
# How many events are read before other tasks get a turn.
BATCH = 1000


async def read_events(
    directory: str, after: str | None, follow: bool, sleep: Sleep
) -> AsyncGenerator[dict[str, Any], None]:
    # With no cursor to keep a promise to, a log that lacks an event is given as it is.
    is_strict = follow or after is not None
    with open(os.path.join(directory, "events.jsonl"), "rb") as log:
        for seq in itertools.count():
            if seq % BATCH == 0:
                await sleep(0)
            line = log.readline()
            while not line.endswith(b"\n"):
                if after is not None:
                    raise CasemateError(f"no event here has the cursor {after!r}")
                if not follow:
                    return
                await sleep(POLL)
                # Asked first, so that all that a dead supervisor wrote is then read.
                may_grow = is_running(directory)
                line += log.readline()
                if not may_grow and not line.endswith(b"\n"):
                    raise CasemateError("the log stops with no end: no supervisor is writing it")
            event = parse(line)
            if event is None or (is_strict and event.get("seq") != seq):
                raise CasemateError(f"event {seq} is missing or damaged")
            if after is None:
                yield event
            elif event.get("cursor") == after:
                after = None
            follow = follow and event.get("kind") != "run.end"


def parse(line: bytes) -> dict[str, Any] | None:
    try:
        event = json.loads(line)
    except ValueError:
        return None
    return event if isinstance(event, dict) else None


def is_running(directory: str) -> bool:
    """A supervisor holds a lock on its run's directory."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        # Closing would not do, since a forked child may have a copy.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
