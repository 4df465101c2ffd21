"""Copies through CUDA's driver.

It speaks as the workload does, and a step answers with the MiB that arrived.
"""

import ctypes
import os
import signal
import sys
import time

BLOCK_MIB = 64
SIZE = ctypes.c_size_t(BLOCK_MIB << 20)


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with {code}")


def upload():
    call("cuMemcpyHtoD_v2", remote, pinned, SIZE)


def download():
    call("cuMemcpyDtoH_v2", pinned, remote, SIZE)


cuda = ctypes.CDLL("libcuda.so.1")
device, context, pinned, remote = (
    ctypes.c_int(),
    ctypes.c_void_p(),
    ctypes.c_void_p(),
    ctypes.c_uint64(),
)
call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuCtxCreate_v2", ctypes.byref(context), 0, device)
call("cuMemAllocHost_v2", ctypes.byref(pinned), SIZE)
call("cuMemAlloc_v2", ctypes.byref(remote), SIZE)
print("@up")
for step in sys.argv[1:]:
    name, mib, _ = step.split(":")
    copies, noise = int(mib) // BLOCK_MIB, os.urandom(SIZE.value)
    ctypes.memmove(pinned, noise, SIZE.value)
    if name == "download":
        upload()
        ctypes.memset(pinned, 0, SIZE.value)
    start = time.perf_counter_ns()
    for _ in range(copies):
        {"upload": upload, "download": download}[name]()
    took = time.perf_counter_ns() - start
    if name == "upload":
        ctypes.memset(pinned, 0, SIZE.value)
        download()
    is_right = ctypes.string_at(pinned, SIZE.value) == noise
    print(f"@{name} {took} {copies * BLOCK_MIB if is_right else 0}")
signal.pause()
