"""Changes all of /file through a shared mapping, and then outstays any polite request to end."""

import mmap
import os
import signal
import time

for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: os.write(1, b"no\n"))
pages = mmap.mmap(os.open("/file", os.O_RDWR), 0)
pages[:] = b"m" * len(pages)
os.write(1, b"written\n")
while True:
    time.sleep(0.1)
