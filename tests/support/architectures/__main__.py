"""Writes the table. With model types as arguments, it replaces only their entries."""

import json
import multiprocessing
import sys

from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from . import table

if __name__ == "__main__":
    wanted = sys.argv[1:]
    parts = [json.loads(table.PATH.read_text())] if wanted else []
    with multiprocessing.Pool() as pool:
        for entries, failures in pool.imap(table.entries_of, wanted or CONFIG_MAPPING_NAMES):
            parts.append(entries)
            for name, reason in failures.items():
                print(f"left out {name}: {' '.join(reason.split())[:120]}", flush=True)
    table.PATH.write_text(table.text_of(parts))
