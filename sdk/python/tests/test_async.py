"""The asyncio interface, in one sandbox of the built-in image."""

import asyncio
import contextlib

import pytest
from casemate import AsyncSandbox, CommandTimeout, Exit, Output, Result


@pytest.fixture(scope="module")
async def sandbox():
    async with AsyncSandbox(cwd="/work") as sandbox:
        yield sandbox


async def test_commands_overlap_and_each_gets_its_own_ending(sandbox):
    command = ["sh", "-c", "read word; [ $word = wait ] && sleep 600; exit $word"]
    limits = {"wait": 2, "124": 60, "125": 60, "0": 60}
    calls = [sandbox.exec(command, stdin=word, timeout=limit) for word, limit in limits.items()]
    late, *results = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(late, CommandTimeout)
    assert results == [Result(code, b"", b"") for code in (124, 125, 0)]


async def test_a_stream_ends_with_its_exit(sandbox):
    items = [item async for item in sandbox.stream(["sh", "-c", "pwd >&2; exit 7"])]
    assert items == [Output("stderr", b"/work\n"), Exit(7)]


async def test_cancelling_a_command_kills_it(sandbox):
    async with asyncio.timeout(120), contextlib.aclosing(sandbox.events(follow=True)) as events:

        async def until(key, value):
            async for event in events:
                if event.get(key) == value:
                    return event

        task = asyncio.create_task(sandbox.exec(["sleep", "601"]))
        started = await until("command", "sleep 601")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await until("reason", "abandoned"))["process"] == started["process"]


async def test_files_go_in_and_out(sandbox, tmp_path):
    await sandbox.write_file("a/b", "é")
    await sandbox.copy_out("a/b", tmp_path)
    await sandbox.copy_in(tmp_path / "b", "c")
    assert await sandbox.read_file("/work/c") == "é".encode()
    with pytest.raises(FileNotFoundError):
        await sandbox.read_file("d", limit=1)
    assert (await sandbox.report())["run"] == sandbox.id
