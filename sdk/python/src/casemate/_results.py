"""What a sandbox gives back, and what it raises."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict


@dataclass(frozen=True)
class Result:
    """A command that has ended. As in a shell, one that could not start has 126 or 127."""

    exit_code: int
    stdout: bytes
    stderr: bytes


@dataclass(frozen=True)
class Output:
    """A piece of what a command wrote. It may end within a line or a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class Exit:
    """The last item of a command's stream."""

    exit_code: int


class Report(TypedDict):
    """What `casemate report --json` prints."""

    run: str | None
    claim: Literal["held", "narrowed", "unknown", "breached"]
    statement: str
    faults: list[dict[str, Any]]
    assumptions: list[dict[str, Any]]
    record: Literal["whole", "broken", "unsealed", "unknown_key"]
    witness: Any
    allowed: int
    denied: int
    findings: list[dict[str, Any]]
    findings_count: int
    files: list[dict[str, Any]]
    files_complete: bool
    policy_changes: list[dict[str, Any]]
    verdict: Literal["ALLOW", "BLOCK", "NEEDS_EVIDENCE"] | None
    judgment: dict[str, Any] | None


class CasemateError(Exception):
    """Casemate could not do what was asked. A command's own failure is a `Result`."""


class CommandTimeout(CasemateError, TimeoutError):
    """A command's time ran out. From `exec`, it holds what the command had written."""

    stdout: bytes = b""
    stderr: bytes = b""


class OutputLimitError(CasemateError):
    """The guest sent more than `limit` bytes, and the command was killed."""
