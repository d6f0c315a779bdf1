"""The `safetfs` command, with its arguments as JSON on standard input.

An argument can be a URL with a password, which a command line would show to every user.
"""

import json
import sys

from .__main__ import main

if __name__ == "__main__":
    sys.argv[1:] = json.load(sys.stdin)
    sys.exit(main())
