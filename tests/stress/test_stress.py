import sys

import pytest
from support import BINARY, ROOT, shell

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("part", ["scale", "limits", "indexing", "concurrency"])
def test_quick_stress(tmp, part):
    variables = f"SAFETFS={BINARY} TMPDIR={tmp} PYTHONPATH=tests${{PYTHONPATH:+:$PYTHONPATH}}"
    said = shell(f"{variables} {sys.executable} -m stress --quick {part}", ROOT)
    assert said.endswith("all passed\n")
