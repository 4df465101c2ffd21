"""Trials of a share's limits. One that uses its share up has /NAME/SIZE to itself."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

handles = {"/plain": [], "/handles": []}


def written_bytes(length):
    with open(f"/written/{length}/file", "wb", buffering=0) as file:
        while length:
            length -= file.write(bytes(min(length, 1 << 16)))
    return "written"


def reserved_bytes(length):
    os.posix_fallocate(os.open(f"/reserved/{length}/file", os.O_CREAT | os.O_WRONLY), 0, length)
    return "reserved"


def repeat(count, act, threads=1):
    """How often `act` worked, and the errors of the other times."""
    errors = []

    def take_turns(first):
        for number in range(first, count, threads):
            try:
                act(number)
            except OSError as error:
                errors.append(error.strerror)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(take_turns, range(threads)))
    return f"{count - len(errors)} done, errors: {', '.join(set(errors)) or 'none'}"


def files(count):
    return repeat(count, lambda number: os.mkdir(f"/files/{count}/{number}"))


def open_handles(count, share="/plain", threads=16):
    """Adds handles until `count` have been asked for in all."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (20_000, 20_000))
    held = handles[share]
    outcome = repeat(count - len(held), lambda _: held.append(os.open(f"{share}/file", 0)), threads)
    return f"{len(held)} open; {outcome}"


def lowered_open_handles(count):
    return open_handles(count, "/handles", 1)


def path_bytes(length):
    os.chdir("/plain")
    name = str(length).ljust(199, "a")
    while length > 200:
        os.mkdir(name)
        os.chdir(name)
        length -= 200
    os.mkdir("a" * length)
    return "made"


def moved_files(count):
    os.rename(f"/moved/{count}/a", f"/moved/{count}/b")
    return "moved"
