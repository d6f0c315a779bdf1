"""The transcripts in the docs, run as printed."""

import json
import re
import shutil

import numpy as np
import pytest
from support import EXAMPLE, ROOT, build, contents, metadata_of, python, run, shell, status, write

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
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
        assert said.replace(f"{tmp}/", "…/").split() == expected.split(), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


RECIPES = re.findall(
    r"^### (.*?)\n[^#]*?```sh\n(.*?)```", (ROOT / "docs/staging.md").read_text(), re.S | re.M
)
TINY = contents(EXAMPLE)
ONES = ("F32", [2, 8], np.ones(16, np.float32).tobytes())
RESULTS = {
    "Rename by prefix": {name.replace("layers.", "blocks."): t for name, t in TINY.items()},
    "Drop tensors": {name: t for name, t in TINY.items() if not name.endswith(".bias")},
    "Edit metadata in place": TINY,
    "Add a tensor": TINY | {"head.weight": ONES},
    "Add the tensors of another file": TINY | {"extra": ONES},
    "Edit the config with the weights": {n: t for n, t in TINY.items() if "layers.0" not in n},
    "Reshard": TINY,
    "Build from raw files": {"zeros": ("BF16", [2, 3], bytes(12))},
}


@pytest.mark.parametrize("title", RESULTS)
def test_recipe(tmp, title):
    assert [name for name, _ in RECIPES] == list(RESULTS)
    shutil.copy(EXAMPLE, tmp / "model.safetensors")
    write(tmp / "classifier.safetensors", build({"extra": ONES}))
    shell(dict(RECIPES)[title], cwd=tmp)
    out = next(tmp.glob("out*"), tmp / "model.safetensors")
    assert contents(out) == RESULTS[title]
    if "config" in title:
        assert json.loads((out / "config.json").read_text()) == {"num_layers": 0}
    if "metadata" in title:
        assert metadata_of(out) == {"format": "pt", "license": "mit"}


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
    reports = [json.loads(run(*command, "--json").stdout) for command in commands]
    keys = {key for report in [*reports, status(point), pending] for key in report}
    assert keys - set(re.findall(r"`(\w+)`", table)) == set()
