import ipaddress
import json
import os
import subprocess
import sys
import time

import pytest

DEADLINE = 120
reached_for = []


def refuse_all_but_loopback(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    try:
        is_local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = False
    if not is_local:
        reached_for.append(host)
        raise OSError(f"the tests stay on loopback, and {host} is not on it")


@pytest.fixture(scope="session", autouse=True)
def own_directories(tmp_path_factory):
    """Gives Casemate and Inspect directories of their own, and checks that nothing still runs."""
    sys.addaudithook(refuse_all_but_loopback)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CASEMATE_PROGRAM", os.path.abspath(os.environ["CASEMATE_TEST_PROGRAM"]))
        patch.setenv("CASEMATE_BOOT_TIMEOUT", f"{DEADLINE}s")
        patch.setenv("CASEMATE_CACHE", os.path.abspath(os.environ["CASEMATE_CACHE"]))
        for name in ("CASEMATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        # A proxy on loopback would hide a download.
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield
        assert run_json("ps", "--all") == []
    assert reached_for == []


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def run_json(*args):
    command = [os.environ["CASEMATE_PROGRAM"], *args, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="session")
def cli():
    """Runs a command of Casemate that must succeed, and gives its JSON."""
    return run_json


@pytest.fixture(scope="session")
def eventually():
    def wait(condition):
        deadline = time.monotonic() + DEADLINE
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.02)
        return value

    return wait
