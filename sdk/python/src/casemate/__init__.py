"""Runs untrusted agents in microVMs."""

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
