"""Runs `safetfs convert` on a tiny model of each architecture, and has transformers judge it.

`jobs` has what is run, `judge` the verdicts, `surgery` the oracle of `--layers`, and `__main__` the
command line and the worker processes.
"""

import os

# The libraries read these when they are imported.
os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "HF_DEACTIVATE_ASYNC_LOAD": "1"}
