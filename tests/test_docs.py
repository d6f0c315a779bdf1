"""The transcripts in the docs, run as printed."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    EXAMPLE,
    GPT2,
    ROOT,
    build,
    contents,
    metadata_of,
    python,
    real_model,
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def recipes(page):
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(r"^### ([^\n]*)\n[^#]*?```sh\n(.*?)```", text, re.S | re.M))


TINY = contents(EXAMPLE)
ONES = ("F32", [2, 8], np.ones(16, np.float32).tobytes())
RESULTS = {
    "Change some bytes": TINY
    | {"embed.weight": ("F32", [16, 8], bytes(32) + TINY["embed.weight"][2][32:])},
    "Edit metadata in place": TINY,
    "Add a tensor": TINY | {"head.weight": ONES},
    "Add the tensors of another file": TINY | {"extra": ONES},
    "Edit the config with the weights": {n: t for n, t in TINY.items() if "layers.0" not in n},
    "Build from raw files": {"zeros": ("BF16", [2, 3], bytes(12))},
}


@pytest.mark.parametrize("title", RESULTS)
def test_recipe(tmp, title):
    assert list(recipes("staging.md")) == list(RESULTS)
    shutil.copy(EXAMPLE, tmp / "model.safetensors")
    write(tmp / "classifier.safetensors", build({"extra": ONES}))
    shell(recipes("staging.md")[title], cwd=tmp)
    out = next(tmp.glob("out*"), tmp / "model.safetensors")
    assert contents(out) == RESULTS[title]
    if "config" in title:
        assert json.loads((out / "config.json").read_text()) == {"num_layers": 0}
    if "metadata" in title:
        assert metadata_of(out) == {"format": "pt", "license": "mit"}


# What each makes of a name and a tensor; None to leave it out.
IN_TORCH = {
    "Rename by pattern": lambda name, tensor: (
        name.replace("h.", "layers.").replace(".ln_", ".norm"),
        tensor,
    ),
    "Add or remove a prefix": lambda name, tensor: (name, tensor),
    "Keep some layers": lambda name, tensor: (
        (name, tensor)
        if name.startswith(("h.0.", "h.1.", "h.2.", "wpe")) and not name.endswith(".attn.bias")
        else None
    ),
    "Cast all but the norms": lambda name, t: (name, t if "ln_" in name else t.bfloat16()),
    "Reshard, and merge again": lambda name, tensor: (name, tensor),
    "Edit in place": lambda name, t: None if name.endswith(".attn.bias") else (name, t),
    "Load an edited model without writing it": lambda name, tensor: (name, tensor.half()),
}


@pytest.mark.parametrize("title", IN_TORCH)
def test_recipe_on_a_real_model(tmp, title):
    assert list(recipes("edits.md")) == list(IN_TORCH)
    (tmp / "gpt2").symlink_to(real_model(GPT2))
    shell(recipes("edits.md")[title], cwd=tmp)
    out = next(tmp.glob("out*"))
    found = load_file(out / "model.safetensors" if out.is_dir() else out)
    edited = itertools.starmap(IN_TORCH[title], load_file(tmp / "gpt2/model.safetensors").items())
    expected = dict(filter(None, edited))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, torch.equal(found[name], tensor)) == (tensor.dtype, True), name
    assert not out.is_dir() or (out / "tokenizer.json").exists()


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
