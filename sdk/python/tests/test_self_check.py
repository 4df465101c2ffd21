"""Inspect's own checks of a provider, all in one sandbox."""

import os

import pytest
from inspect_ai.util import (
    ComposeConfig,
    ComposeService,
    OutputLimitExceededError,
    SandboxTimeoutError,
    override_sandbox_output_limit,
)
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403


@pytest.fixture(scope="module")
async def sandbox_env():
    provider = registry_find_sandboxenv("casemate")
    image = os.environ["CASEMATE_TEST_IMAGE"]
    # Three checks expect a file's mode to stop the default user, and none stops root.
    service = ComposeService(image=image, pull_policy="never", user="nobody", working_dir="/tmp")
    config = ComposeConfig(services={"default": service})
    environments = await provider.sample_init("checks", config, {})
    try:
        yield environments["default"]
    finally:
        await provider.sample_cleanup("checks", config, environments, False)


def test_there_are_fifty_checks():
    assert len(self_check.__all__) == 50


async def test_the_image_has_what_the_checks_need(sandbox_env):
    assert (await sandbox_env.exec(["which", "adduser", "userdel", "ps"])).success
    # Without this, the checks that a timeout leaves nothing would pass whatever it left.
    assert "a-marker" in (await sandbox_env.exec(["sh", "-c", "ps aux; : a-marker"])).stdout


async def test_a_command_cannot_fake_a_permission_error(sandbox_env):
    words = 'casemate: cannot run "sh": Permission denied (os error 13)'
    result = await sandbox_env.exec(["sh", "-c", 'echo "$0" >&2; exit 126', words])
    assert (result.returncode, result.stderr) == (126, words + "\n")


async def test_a_missing_program_is_a_result(sandbox_env):
    assert (await sandbox_env.exec(["no-such-program"])).returncode == 127


async def test_long_output_keeps_its_end(sandbox_env):
    with override_sandbox_output_limit(7):
        assert (await sandbox_env.exec(["seq", "100000"])).stdout == "100000\n"
        with pytest.raises(OutputLimitExceededError):
            await sandbox_env.read_file("/dev/zero")


async def test_a_timeout_is_the_commands(sandbox_env):
    with pytest.raises(SandboxTimeoutError) as caught:
        await sandbox_env.exec(["sleep", "600"], timeout=1)
    assert caught.value.reason == "command"


async def test_text_keeps_its_line_ends_and_must_be_utf8(sandbox_env):
    await sandbox_env.write_file("text", "a\r\nb\r")
    assert await sandbox_env.read_file("text") == "a\r\nb\r"
    await sandbox_env.write_file("text", b"\xff")
    with pytest.raises(UnicodeDecodeError):
        await sandbox_env.read_file("text")


async def test_a_connection_is_a_command_for_a_shell(sandbox_env):
    assert " exec -it --user=root " in (await sandbox_env.connection(user="root")).command
