"""The table of architectures is what the installed transformers gives."""

import json
import random

import pytest
import transformers
from support.architectures import table
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

pytestmark = pytest.mark.slow

CURE = "the table is out of date: run scripts/architectures"
TABLE = json.loads(table.PATH.read_text())
SAMPLE = random.Random(0).sample(sorted(set(CONFIG_MAPPING_NAMES) & set(TABLE)), 6)


def test_it_is_of_this_release_and_sorted():
    assert TABLE[table.VERSION] == transformers.__version__, CURE
    assert table.text_of([TABLE]) == table.PATH.read_text()


@pytest.mark.parametrize("model_type", ["gemma3_text", "llava", "mixtral", "t5", *SAMPLE])
def test_its_entries_are_made_again(model_type):
    entries, _ = table.entries_of(model_type)
    assert model_type in entries
    assert entries == {name: TABLE.get(name) for name in entries}, CURE
