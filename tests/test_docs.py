"""The transcripts, examples and links in the docs."""

import json
import re
import shutil

import pytest
from support import (
    EXAMPLE,
    ROOT,
    contents,
    python,
    run,
    shell,
    status,
    write,
)

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))
TRANSCRIPTS = [
    pytest.param(block, id=f"{page.stem}-{number}", marks=[pytest.mark.slow] * ("hf://" in block))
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
        assert said.replace(f"{tmp}/", "…/").split() == expected.split(), command


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_a_user_of_convert_needs_no_words_of_ours():
    pages = [
        "recipes",
        "edits",
        "outputs",
        "merging",
        "quantized",
        "quantizing",
        "sources",
        "formats",
        "models",
    ]
    texts = {page: (ROOT / f"docs/{page}.md").read_text() for page in pages}
    texts["README"] = (ROOT / "README.md").read_text()
    texts["commands"] = (ROOT / "docs/commands.md").read_text().split("## Mounting")[0]
    texts["--help"] = run("convert", "--help").stdout
    assert "`convert SOURCE... OUT`" in texts["commands"]
    for name, text in texts.items():
        assert re.findall("spool|sidecar|daemon", text, re.I) == [], name


@pytest.mark.slow
def test_python_examples(tmp):
    write(tmp / "examples/tiny.safetensors", EXAMPLE.read_bytes())
    blocks = [
        block
        for page in PAGES
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    ]
    python(" import safetfs\n" + "".join(blocks), cwd=tmp)
    assert contents(tmp / "rows.safetensors")["rows"][1] == [4, 8]


def test_json_keys_are_documented(tmp, mount):
    table = (ROOT / "docs/commands.md").read_text().split("## JSON reports")[1].split("\n## ")[0]
    point = mount(EXAMPLE, "--output", tmp / "out.safetensors")
    pending = status(point)["pending"]
    commands = [("info", EXAMPLE), ("check", "--values", EXAMPLE), ("diff", EXAMPLE, EXAMPLE)]
    commands += [("ls", EXAMPLE), ("commit", point), ("mount", EXAMPLE, tmp / "other")]
    commands += [("convert", EXAMPLE, tmp / "converted")]
    reports = [json.loads(run(*command, "--json").stdout) for command in commands]
    keys = {key for report in [*reports, status(point), pending] for key in report}
    assert keys - set(re.findall(r"`(\w+)`", table)) == set()
