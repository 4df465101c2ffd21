"""Ends a sandbox whatever becomes of the Python process that started it."""

import os
import secrets
import subprocess

from ._program import Program, failure

# Waits for a line, or for every writer to have gone.
WATCH = 'read -r line; exec "$0" rm --force "$1"'


class Lifeline:
    """A process that removes the sandbox with this name once it is told to, or Python has gone.

    `casemate run` is to hold `descriptor` too. Then a sandbox that is still starting when Python
    dies is removed once it is there.
    """

    def __init__(self, program: Program) -> None:
        self.name = f"python-{secrets.token_hex(8)}"
        reader, self.descriptor = os.pipe()
        try:
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", WATCH, program.path, self.name],
                stdin=reader,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=program.environ,
                cwd="/",
                start_new_session=True,
            )
        except BaseException:
            os.close(reader)
            os.close(self.descriptor)
            raise
        # Kept, so that writing cannot raise SIGPIPE.
        self._reader = reader

    def cut(self) -> None:
        """Returns when the sandbox has gone. It does not await, so it cannot be cancelled."""
        # Closing would not do, since a forked child may have a copy.
        os.write(self.descriptor, b"\n")
        os.close(self.descriptor)
        os.close(self._reader)
        _, stderr = self._watcher.communicate()
        if self._watcher.returncode != 0:
            raise failure(self._watcher.returncode, stderr)
