"""Stopping a process for a while."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from . import eventually

#: After this many seconds it is continued, whatever the test does.
RESCUE = 90


@contextmanager
def stopped(pid):
    """Waits until every thread has stopped. One that took a request first would hold its caller."""
    # The test itself can get stuck, as by closing a file, and then has to be freed to fail.
    script = f"import os, time; time.sleep({RESCUE}); os.kill({pid}, {signal.SIGCONT:d})"
    rescuer = subprocess.Popen([sys.executable, "-S", "-c", script])
    os.kill(pid, signal.SIGSTOP)
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
        eventually(lambda: all(") T " in (thread / "stat").read_text() for thread in threads))
        yield
        assert rescuer.poll() is None
    finally:
        os.kill(pid, signal.SIGCONT)
        rescuer.kill()
        rescuer.wait()
