"""Calls FUNCTION(SIZE) for each argument FUNCTION:SIZE, and prints its seconds and its outcome.

The functions come from the script that is put after this one. Those that only wait, whose names
start with `wait_`, run at the same time.
"""

import errno
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def attempt(call):
    name, size = call.split(":")
    began = time.monotonic()
    try:
        outcome = globals()[name](int(size))
    except OSError as error:
        outcome = errno.errorcode.get(error.errno, repr(error))
    return f"{time.monotonic() - began:.3f} {outcome}"


def main():
    calls = sys.argv[1:]
    with ThreadPoolExecutor(len(calls)) as pool:
        waits = {call: pool.submit(attempt, call) for call in calls if call.startswith("wait_")}
        for call in calls:
            print(waits[call].result() if call in waits else attempt(call))
