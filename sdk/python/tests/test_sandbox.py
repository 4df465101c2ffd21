"""The blocking interface, in one sandbox of the Debian image."""

import itertools
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from casemate import CasemateError, CommandTimeout, Exit, Output, OutputLimitError, Result, Sandbox

# Says its process id, and waits.
WAITER = ["sh", "-c", "echo $$; exec sleep 600"]


@pytest.fixture(scope="module")
def sandbox():
    image = os.environ["CASEMATE_TEST_IMAGE"]
    env = {"LASTING": "lasting-value", "CASEMATE_ENGINE": "the guest's"}
    with Sandbox(image, pull="never", env=env) as sandbox:
        yield sandbox


def host_arguments(word):
    """The arguments of the processes of the host that have this one."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            args = path.read_bytes().split(b"\0")
        except OSError:
            continue
        found += args if word in args else []
    return b" ".join(found)


def test_a_command_gets_its_input_directory_and_user(sandbox):
    script = "cat; pwd; whoami; echo $FROM_IMAGE >&2; exit 3"
    result = sandbox.exec(["sh", "-c", script], stdin="é\n", cwd="-new", user="nobody")
    assert result == Result(3, "é\n/srv/-new\nnobody\n".encode(), b"yes\n")


def test_arguments_stay_text(sandbox):
    words = ["--", "--help", "-e", "$(id)", "a b", "", "*", "\n"]
    assert sandbox.exec(["printf", "%s|", *words]).stdout.decode() == "|".join(words) + "|"
    assert sandbox.exec(["--help"]).exit_code == 127
    assert sandbox.exec(["true"], user="--detach").exit_code == 126


def test_variables_reach_the_guest_and_do_not_steer_the_host(sandbox):
    env = {"CASEMATE_HOME": "/nowhere", "PATH": "/bin", "-x": "a=b\nc", "EMPTY": ""}
    seen = sandbox.exec(["env", "-0"], env=env).stdout.decode().split("\0")
    env |= {"LASTING": "lasting-value", "CASEMATE_ENGINE": "the guest's"}
    assert {f"{name}={value}" for name, value in env.items()} <= set(seen)
    assert not any(entry.startswith("CASEMATE_PROGRAM=") for entry in seen)


def test_values_stay_out_of_the_hosts_arguments(sandbox):
    items = sandbox.stream(WAITER, env={"TOKEN": "passing-value"})
    next(items)
    seen = host_arguments(os.fsencode(os.environ["CASEMATE_PROGRAM"]))
    items.close()
    assert seen and b"passing-value" not in seen and b"lasting-value" not in seen
    # `casemate run` has exited by now.
    assert [arg for arg in sandbox._args if "LASTING" in arg] == ["--env=LASTING"]


def test_commands_files_and_events_start_no_process(sandbox, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    before = children.read_text()
    sandbox.write_file("plain", "text")
    assert sandbox.read_file("plain") == sandbox.exec(["cat", "plain"]).stdout == b"text"
    assert next(sandbox.events(follow=True))["kind"] == "run.start"
    items = sandbox.stream(WAITER)
    next(items)
    assert children.read_text() == before
    items.close()


def test_bytes_that_are_not_utf8_arrive(sandbox):
    word = os.fsdecode(b"\xff")
    command = ["sh", "-c", 'echo "$0$A$PWD"', word]
    assert sandbox.exec(command, env={"A": word}, cwd=word).stdout == b"\xff\xff/srv/\xff\n"


def test_a_large_input_does_not_block_the_output(sandbox):
    data = os.urandom(4 << 20)
    assert sandbox.exec(["cat"], stdin=data) == Result(0, data, b"")
    assert sandbox.exec(["true"], stdin=data) == Result(0, b"", b"")


def test_a_slow_reader_does_not_use_up_the_timeout(sandbox):
    items = sandbox.stream(["echo", "up"], timeout=3)
    assert next(items) == Output("stdout", b"up\n")
    time.sleep(3.5)
    assert list(items) == [Exit(0)]


def test_casemates_notes_are_printable_lines_of_stderr(sandbox):
    missing = sandbox.exec(["no\x1bsuch"])
    assert missing.exit_code == 127
    assert missing.stderr.startswith(b"casemate: cannot run") and b"\x1b" not in missing.stderr


@pytest.mark.parametrize("code", [124, 125, 126, 127, 137])
def test_a_commands_own_exit_code_is_not_taken_for_casemates(sandbox, code):
    words = "casemate: the time ran out, and the command was killed"
    result = sandbox.exec(["sh", "-c", f'echo "$0" >&2; exit {code}', words], timeout=60)
    assert result == Result(code, b"", f"{words}\n".encode())


def test_casemates_failure_is_not_taken_for_an_earlier_exit_code(sandbox):
    command = ["sh", "-c", "exit 125"]
    assert sandbox.exec(command).exit_code == 125
    with pytest.raises(CasemateError, match="up to a year"):
        sandbox.exec(command, timeout=1e9)


def test_a_timeout_holds_the_output_and_is_told_from_a_twins_exit_code(sandbox):
    command = ["sh", "-c", "echo up; read line; exit 124"]
    reader, writer = os.pipe()
    with open(reader, "rb") as silent, open(writer, "wb"), ThreadPoolExecutor() as threads:
        before = sandbox.stream(command, stdin="\n", timeout=60)
        assert next(before) == Output("stdout", b"up\n")
        waiting = threads.submit(sandbox.exec, command, stdin=silent, timeout=3)
        assert sandbox.exec(command, stdin="\n", timeout=60).exit_code == 124
        with pytest.raises(CommandTimeout) as caught:
            waiting.result()
        assert list(before) == [Exit(124)]
    assert caught.value.stdout == b"up\n"


def test_a_stream_answers_while_its_input_is_open(sandbox):
    reader, writer = os.pipe()
    with open(reader, "rb") as stdin, open(writer, "wb", buffering=0) as feed:
        items = sandbox.stream(["cat"], stdin=stdin)
        for piece in (b"1", b"2"):
            feed.write(piece)
            assert next(items) == Output("stdout", piece)
        feed.close()
        assert list(items) == [Exit(0)]


def test_leaving_a_stream_kills_its_command(sandbox, eventually):
    for item in sandbox.stream(WAITER):
        directory = f"/proc/{int(item.data)}"
        assert sandbox.exec(["test", "-d", directory]).exit_code == 0
        break
    eventually(lambda: sandbox.exec(["test", "-d", directory]).exit_code == 1)


def test_endless_output_meets_the_limit(sandbox):
    with pytest.raises(OutputLimitError):
        sandbox.exec(["yes"], limit=1 << 20)
    with pytest.raises(OutputLimitError):
        sandbox.read_file("/dev/zero", limit=10)


@pytest.mark.parametrize("path", ["-", "-n", "a b/$(id)/'\"\n*", Path("/tmp/a:b")])
def test_a_file_comes_back_as_it_was_written(sandbox, path):
    sandbox.write_file(path, bytes(range(256)))
    assert sandbox.read_file(path, limit=256) == bytes(range(256))


@pytest.mark.parametrize(
    ("path", "user", "reading", "writing"),
    [
        ("/etc", None, IsADirectoryError, IsADirectoryError),
        ("/root/file", "nobody", PermissionError, PermissionError),
        ("/etc/passwd/a/b", None, NotADirectoryError, NotADirectoryError),
        ("/no/Is a directory", "nobody", FileNotFoundError, PermissionError),
        ("/tmp/a", "no-such-user", CasemateError, CasemateError),
    ],
)
def test_the_faults_of_files_are_named(sandbox, path, user, reading, writing):
    with pytest.raises(reading, match=path):
        sandbox.read_file(path, user=user)
    with pytest.raises(writing, match=path):
        sandbox.write_file(path, "", user=user)


def test_directories_are_copied_in_and_out(sandbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("-a:b").mkdir()
    Path("-a:b/file").write_text("hello")
    sandbox.copy_in("-a:b/.", "/tmp")
    assert sandbox.read_file("/tmp/file") == b"hello"
    sandbox.copy_in("-a:b", "-copy")
    sandbox.copy_out("-copy", "-")
    assert Path("-/file").read_text() == "hello"
    with pytest.raises(CasemateError, match="missing"):
        sandbox.copy_in("missing", "/tmp")
    with pytest.raises(CasemateError, match="cannot copy"):
        sandbox.copy_out("/usr/bin/bash", "bash", max_size="1M")


def test_events_are_followed_from_a_cursor(sandbox):
    *_, last = sandbox.events()
    following = sandbox.events(after=last["cursor"], follow=True)
    sandbox.exec(["true", "followed"])
    assert next(following)["seq"] == last["seq"] + 1
    sandbox.exec(["true", "later"])
    assert any(event.get("command") == "true later" for event in following)
    following.close()
    first, second = itertools.islice(sandbox.events(), 2)
    assert next(sandbox.events(after=first["cursor"])) == second
    with pytest.raises(CasemateError, match="cursor"):
        list(sandbox.events(after="--follow"))


def test_a_running_sandbox_has_no_claim_yet(sandbox):
    report = sandbox.report()
    assert (report["run"], report["claim"], report["record"]) == (sandbox.id, "unknown", "unsealed")


@pytest.mark.parametrize(
    ("error", "command", "options"),
    [
        (TypeError, "ls -l", {}),
        (TypeError, ["sleep", 1], {}),
        (TypeError, ["true"], {"env": {"A": 1}}),
        (ValueError, [], {}),
        (ValueError, ["a\0b"], {}),
        (ValueError, ["true"], {"env": {"A=B": ""}}),
        (ValueError, ["true"], {"user": ""}),
        (ValueError, ["true"], {"cwd": ""}),
        (ValueError, ["true"], {"timeout": 0}),
        (ValueError, ["true"], {"timeout": float("nan")}),
        (CasemateError, ["true", "x" * (4 << 20)], {}),
    ],
)
def test_bad_input_is_refused(sandbox, error, command, options):
    with pytest.raises(error):
        sandbox.exec(command, **options)


def test_a_sandbox_cannot_be_entered_twice(sandbox):
    with pytest.raises(CasemateError, match="only once"), sandbox:
        pass
    assert sandbox.exec(["true"]).exit_code == 0


def test_nothing_is_left_open(sandbox):
    def held():
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
        return children, len(os.listdir("/proc/self/fd"))

    before = held()
    sandbox.exec(["cat"], stdin=b"x")
    next(sandbox.stream(WAITER))
    next(sandbox.events(follow=True))
    assert held() == before
