"""Model folders, built from a description."""

import json

from . import build, write

UNET = "unet/diffusion_pytorch_model.safetensors"
PIPELINE = {"_class_name": "P", "unet": ["diffusers", "U"], "text": ["transformers", "T"]}


def folder_of(folder, files):
    """A string stands for a checkpoint with one tensor of that name, a dict or a list for JSON."""
    for name, value in files.items():
        if isinstance(value, str):
            value = build({value: value.encode()})
        write(folder / name, value if isinstance(value, bytes) else json.dumps(value).encode())
    return folder
