"""Importing a module when it is first needed, without danger to a `fork`."""

import os
import threading

#: Held around each such import, so that a fork waits for it to end. The child would otherwise find
#: the module half made, and locked by a thread that it does not have.
importing = threading.RLock()

os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)
