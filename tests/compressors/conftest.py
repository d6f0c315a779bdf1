"""These tests run in the environment that `need_compressors` makes."""

import os

# bitsandbytes would look on the Hub for a kernel.
os.environ["HF_HUB_OFFLINE"] = "1"
