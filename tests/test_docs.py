"""The transcripts in the docs, run as printed."""

import re
import shutil

import pytest
from support import EXAMPLE, ROOT, run, shell

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRANSCRIPTS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"```console\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("block", TRANSCRIPTS)
def test_transcript(tmp, block):
    (tmp / "examples").mkdir()
    shutil.copy(EXAMPLE, tmp / "examples")
    if "$ safetfs mount" not in block:
        run("mount", EXAMPLE, tmp / "mnt")
    for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
        command, expected = step.split("\n", 1)
        said = shell(f"exec 2>&1; set +o pipefail; export LC_ALL=C; {command}", cwd=tmp)
        assert said.replace(f"{tmp}/", "").split() == expected.split(), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
