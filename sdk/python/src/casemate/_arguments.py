"""Turns a caller's values into arguments, none of which can be taken for a flag."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._program import StrPath

# Variables that would steer `casemate run`, its loader, its use of the network, or the programs
# that it starts to fetch a kernel or an image.
STEERS_RUN = (
    r"(CASEMATE|XDG|LD|GLIBC|GCONV|MALLOC|RUST)_.*|PATH|HOME|TMPDIR|LOCPATH|NLSPATH"
    r"|(?i:(HTTPS?|ALL|NO)_PROXY)|HOSTALIASES|LOCALDOMAIN|RES_OPTIONS"
    r"|(SSL_CERT_|OPENSSL_|DPKG_|MKE2FS_|E2FSPROGS_|BASH_|PYTHON|PERL).*"
    r"|DOCKER_CONFIG|APT_CONFIG|ENV|SHELLOPTS|NODE_OPTIONS|TAR_OPTIONS"
)
# A credential's source may be any variable, or a program of the host that reads any.
STEERS_CREDENTIALS = r".*"


def flags(**values: object) -> list[str]:
    """`--name=value` for each value that is not None."""
    return [
        f"--{name.replace('_', '-')}={os.fspath(v) if isinstance(v, os.PathLike) else v}"
        for name, v in values.items()
        if v is not None
    ]


def words(name: str, given: Sequence[str]) -> list[str]:
    if isinstance(given, str | bytes):
        raise TypeError(f"{name} is a list of strings, not one string")
    return [os.fspath(word) for word in given]


def user(name: str | None) -> str | None:
    if name == "":
        raise ValueError("user is empty, which would mean root: give a name, or None")
    return None if name is None else str(name)


def seconds(timeout: float | None) -> float | None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is {timeout}: give more than 0 seconds, or None")
    return timeout


def beneath(directory: str, path: StrPath) -> str:
    """A path from `directory`. It is not normalised, as `..` and a last `/.` have meanings."""
    if not os.fspath(path):
        raise ValueError("a path is empty")
    return os.path.join(directory, path)


def environment(env: Mapping[str, str] | None) -> Iterator[tuple[str, str]]:
    for name, value in (env or {}).items():
        if not name or "=" in name:
            raise ValueError(f"{name!r} cannot name a variable")
        if not isinstance(value, str):
            raise TypeError(f"the value of {name} is not a string")
        yield name, value


def variables(
    env: Mapping[str, str] | None, host: Mapping[str, str], steering: str
) -> tuple[list[str], dict[str, str]]:
    """The flags that set `env` in the guest, and what the command's own environment must add.

    Other users can read arguments, so a value goes there only if it would steer the host.
    """
    arguments, added = [], {}
    for name, value in environment(env):
        if host.get(name) != value and re.fullmatch(steering, name, re.DOTALL):
            arguments.append(f"--env={name}={value}")
        else:
            arguments.append(f"--env={name}")
            added[name] = value
    return arguments, added


def policy_has(policy: StrPath | None, *keys: str) -> bool:
    """Whether a policy may use one of these keys. Its faults are for Casemate to name."""
    if policy is None:
        return False
    # Reading a pipe would leave nothing for Casemate.
    if not os.path.isfile(policy):
        return True
    try:
        with open(policy, "rb") as file:
            table: dict[str, Any] = tomllib.load(file)
    except (OSError, ValueError):
        return True
    return any(table.get(key) for key in keys)
