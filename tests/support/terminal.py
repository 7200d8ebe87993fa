import os
import select
import subprocess
import termios
import time


class Terminal(subprocess.Popen):
    """A program whose controlling terminal is a real PTY."""

    def __init__(self, argv, rows=24, columns=80, env=None):
        self.master, slave = os.openpty()
        self.resize(rows, columns)
        self.screen = b""
        self._seen = 0
        super().__init__(["setsid", "-c", *argv], stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def type(self, keys):
        os.write(self.master, keys)

    def shows(self, text, timeout):
        """Whether `text` appears in time, after whatever was matched last."""
        deadline = time.monotonic() + timeout
        while (at := self.screen.find(text, self._seen)) < 0:
            if not self._read(deadline):
                return False
        self._seen = at + len(text)
        return True

    def expect(self, text, timeout=30):
        assert self.shows(text, timeout), f"{text!r} did not appear in {self.screen!r}"

    def finish(self, timeout=30):
        """Read to the end, and return the exit code."""
        deadline = time.monotonic() + timeout
        while self._read(deadline):
            pass
        return self.wait(5)

    def _read(self, deadline):
        if not select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        try:
            self.screen += os.read(self.master, 65536)
        except OSError:
            return False
        return True

    def __exit__(self, *details):
        super().__exit__(*details)
        if self.master is not None:
            os.close(self.master)
            self.master = None
