"""The `safetfs` command."""

import signal
import sys

from ._native import run_command_line


def main() -> int:
    # Python's handler only sets a flag, which Rust would never look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command_line(["safetfs", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
