"""`sandbox="casemate"`: one microVM for each sample."""

import contextlib
import errno
import os
import shlex
from collections.abc import Iterator
from typing import Literal, overload

import anyio
from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandboxenv,
    store,
)

from .. import AsyncSandbox, CasemateError, CommandTimeout, Exit, OutputLimitError
from .. import _arguments as arguments
from .compose import Service

# The key in a sample's store, and the source of its event.
KEY = "casemate"
# The seconds for reading or writing a file, which may be a FIFO that nobody opens.
FILE_TIMEOUT = 600
PROBE_TIMEOUT = 60
# Exits 3 if there is no program by this name that the user may run. It uses only builtins.
PROBE = """
case $1 in */*) [ -f "$1" ] && [ -x "$1" ] && exit; exit 3; esac
set -f; IFS=:
for directory in $PATH; do [ -f "${directory:-.}/$1" ] && [ -x "${directory:-.}/$1" ] && exit; done
exit 3
"""


@sandboxenv(name="casemate")
class CasemateSandboxEnvironment(SandboxEnvironment):
    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self._sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        # A Dockerfile is found so that it is refused, and not passed over for the default image.
        names = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
        return [*names, "Dockerfile"]

    @classmethod
    def default_concurrency(cls) -> int:
        return len(os.sched_getaffinity(0))

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        Service.load(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sandbox = await AsyncSandbox(**Service.load(config).options(metadata)).__aenter__()
        # Now, so that a sample which is never cleaned up still names its record.
        store().set(KEY, unknown(sandbox, "The sandbox had not ended."))
        return {"default": cls(sandbox)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                sandbox = environment.as_type(CasemateSandboxEnvironment)._sandbox
                await sandbox.__aexit__()
                entry = await claim(sandbox)
                store().set(KEY, entry)
                transcript().info({"run": entry["run"], "claim": entry["claim"]}, source=KEY)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        cwd, limit = cwd or None, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        tails, code = {"stdout": bytearray(), "stderr": bytearray()}, 0
        items = self._sandbox.stream(cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout)
        with translated(tails):
            async with contextlib.aclosing(items):
                async for item in items:
                    if isinstance(item, Exit):
                        code = item.exit_code
                    else:
                        tails[item.stream] += item.data
                        del tails[item.stream][:-limit]
            stdout, stderr = (tail.decode(errors="replace") for tail in tails.values())
            # A command that did run can print the same, so the words alone are not believed.
            is_said = stderr.startswith("casemate: cannot run") and "Permission denied" in stderr
            if code == 126 and is_said and not stdout:
                probe = ["/bin/sh", "-c", PROBE, "sh", cmd[0]]
                answer = await self._sandbox.exec(
                    probe, cwd=cwd, env=env, user=user, timeout=PROBE_TIMEOUT
                )
                if answer.exit_code == 3:
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(success=code == 0, returncode=code, stdout=stdout, stderr=stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with translated():
            await self._sandbox.write_file(file or ".", contents, user=user, timeout=FILE_TIMEOUT)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = SandboxEnvironmentLimits
        with translated():
            try:
                data = await self._sandbox.read_file(
                    file or ".", user=user, timeout=FILE_TIMEOUT, limit=limits.MAX_READ_FILE_SIZE
                )
            except OutputLimitError:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        sandbox = self._sandbox
        flags = arguments.flags(user=arguments.user(user))
        command = [sandbox._program.path, "exec", "-it", *flags, sandbox.id, "--", "sh"]
        return SandboxConnection(type=KEY, command=shlex.join(command))


async def claim(sandbox: AsyncSandbox) -> dict[str, str]:
    try:
        report = await sandbox.report()
    except CasemateError as error:
        # Raising would fail the sample, which is for the evaluation's owner to decide.
        return unknown(sandbox, f"There is no report: {error}")
    return {"run": sandbox.id, "claim": report["claim"], "statement": report["statement"]}


def unknown(sandbox: AsyncSandbox, statement: str) -> dict[str, str]:
    return {"run": sandbox.id, "claim": "unknown", "statement": statement}


@contextlib.contextmanager
def translated(tails: dict[str, bytearray] | None = None) -> Iterator[None]:
    """Raises what Inspect expects in place of this package's errors."""
    try:
        yield
    except CommandTimeout as error:
        output = b"".join(tails.values()).decode(errors="replace") if tails else None
        raise SandboxTimeoutError(str(error), output, reason="command") from error
    except CasemateError as error:
        raise SandboxUnavailableError(str(error)) from error
