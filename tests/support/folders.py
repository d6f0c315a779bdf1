"""Model folders, built from a description, changed and converted. It needs no torch."""

import json

from . import build, run, write

UNET = "unet/diffusion_pytorch_model.safetensors"
PIPELINE = {"_class_name": "P", "unet": ["diffusers", "U"], "text": ["transformers", "T"]}


def folder_of(folder, files):
    """A string stands for a checkpoint with one tensor of that name, a dict or a list for JSON."""
    for name, value in files.items():
        if isinstance(value, str):
            value = build({value: value.encode()})
        write(folder / name, value if isinstance(value, bytes) else json.dumps(value).encode())
    return folder


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def change_config(folder, without=(), name="config.json", **settings):
    config = {key: it for key, it in config_of(folder, name).items() if key not in without}
    (folder / name).write_text(json.dumps(config | settings))
    return folder


def converted(source, *edits):
    out = source.with_name("out")
    run("convert", source, out, *edits)
    return out


def refused(source, *edits, out="refused"):
    """What `convert` says as it fails, having changed nothing."""
    folder = source.parent

    def files():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = files()
    said = run("convert", source, folder / out, *edits, code=1).stderr
    assert files() == before
    return said.replace(str(folder), "")
