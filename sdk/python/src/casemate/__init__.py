"""Runs untrusted agents in microVMs, by way of the `casemate` command."""

from ._results import CasemateError, CommandTimeout, Exit, Output, OutputLimitError, Report, Result
from ._sandbox import AsyncSandbox, Sandbox

__all__ = [
    "AsyncSandbox",
    "CasemateError",
    "CommandTimeout",
    "Exit",
    "Output",
    "OutputLimitError",
    "Report",
    "Result",
    "Sandbox",
]
