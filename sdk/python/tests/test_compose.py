"""Values in a compose file. What is expected is what `docker compose config` 5.5 prints."""

from pathlib import Path
from typing import Any

import pytest
from casemate._inspect.compose import Service


def options(directory: Path, *lines: str) -> dict[str, Any]:
    path = directory / "compose.yaml"
    path.write_text("services:\n  a:\n" + "".join(f"    {line}\n" for line in lines))
    return Service.load(str(path)).options({})


@pytest.mark.parametrize(
    ("written", "read"),
    [
        *((word, word) for word in ("NO", "yes", "off", "22:22", "1:30.5", "=", "5$")),
        ("True", "true"),
        ("0777", "511"),
        ("0o17", "15"),
        ("0x1F", "31"),
        ("08", "8"),
        ("1_000", "1000"),
        ("1.10", "1.1"),
        ("1e3", "1000"),
        ("123456789.5", "1.234567895e+08"),
        ("0.00001", "1e-05"),
        ("${NOT_SET:-${SAVED}x} ${SAVED:+y}${NOT_SET+z}", "filex y"),
        ("${SHADOWED}", "host"),
    ],
)
def test_a_value_is_read_as_compose_reads_it(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, written: str, read: str
) -> None:
    (tmp_path / ".env").write_text("SAVED=file\nSHADOWED=file\n")
    monkeypatch.setenv("SHADOWED", "host")
    assert options(tmp_path, "environment:", f"  NO: {written}")["env"] == {"NO": read}


@pytest.mark.parametrize(
    ("written", "is_on"),
    [("${X:-false}", False), ("${X:-True}", True), ("'false'", False), ("no", False), ("on", True)],
)
def test_each_switch_takes_a_word_or_a_variable(tmp_path: Path, written: str, is_on: bool) -> None:
    switches = (f"{key}: {written}" for key in ("tty", "stdin_open", "x-local"))
    volume = ("volumes:", "- type: bind", "  source: /a", "  target: /b", f"  read_only: {written}")
    read = options(tmp_path, "command: [echo, NO]", *switches, *volume)
    assert read["command"] == ["echo", "NO"]
    protected = [f"--protect={tmp_path / name}" for name in ("compose.yaml", ".env")]
    assert read["flags"] == ["--interactive", "--tty"] * is_on + protected
    assert read["pull"] == ("never" if is_on else "missing")
    assert read["shares"] == ["/a:/b:ro" if is_on else "/a:/b"]


def test_a_merged_key_may_be_overridden(tmp_path: Path) -> None:
    read = options(tmp_path, "x-base: &base {user: a, image: b}", "<<: *base", "user: c")
    assert (read["user"], read["image"]) == ("c", "b")
