"""A part of the sweep over architectures. `scripts/sweep` runs all of it."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

WELL_KNOWN = [
    "LlamaForCausalLM",
    "GPT2LMHeadModel",
    "T5ForConditionalGeneration",
    "BertForMaskedLM",
    "MixtralForCausalLM",
    "Gemma3ForConditionalGeneration",
    "WhisperForConditionalGeneration",
    "ViTForImageClassification",
]
SAMPLE = 10


def does_not_apply(reason):
    # Importing these from the sweep would take this process offline.
    return reason.startswith(("transformers fuses no experts", "PEFT cannot adapt it"))


def test_no_job_is_wrong_and_well_known_models_are_right(tmp):
    report = tmp / "sweep.json"
    words = ["--json", report, "--sample", str(SAMPLE), *WELL_KNOWN]
    done = subprocess.run(
        [sys.executable, "-m", "support.sweep", *words],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert report.exists(), done.stderr
    verdicts = {
        name: {it["verdict"] for it in jobs.values() if not does_not_apply(it["reason"])}
        for name, jobs in json.loads(report.read_text()).items()
    }
    assert not [name for name in verdicts if "wrong" in verdicts[name]], done.stdout
    assert not [name for name in WELL_KNOWN if verdicts[name] != {"right"}], done.stdout
    unusable = [name for name in verdicts if verdicts[name] == {"skipped"}]
    assert len(unusable) <= SAMPLE // 4, done.stdout
