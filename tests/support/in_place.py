"""A model of four shards to change in place, and checks on what became of it."""

import json

from safetensors import deserialize

from . import build, index_of, run, shell, status, write
from .strace import STEPS, tracing

INDEX, SPOOL = "model.safetensors.index.json", ".safetfs.spool"
ONE, TWO, THREE, FOUR = (f"model-0000{number}-of-00004.safetensors" for number in "1234")
HOMES = {"a": ONE, "b": ONE, "c": TWO, "d": TWO, "e": THREE, "f": FOUR}
OLD = {name: name.encode() * 4 for name in HOMES}
# Swaps two tensors between shards, writes one, and empties a shard.
EDITS = "mv a t; mv c a; mv t c; printf X | dd of=b conv=notrunc; rm e; sync b ."
NEW = {"a": b"cccc", "b": b"Xbbb", "c": b"aaaa", "d": b"dddd", "f": b"ffff"}


def model(folder, tensors=OLD, has_index=True):
    for shard in set(HOMES.values()):
        own = {name: data for name, data in tensors.items() if HOMES[name] == shard}
        write(folder / shard, build(own, {"format": "pt"}))
    if has_index:
        write(folder / INDEX, index_of(**HOMES))
    write(folder / "config.json", b"{}")
    write(folder / ".git/HEAD", b"ref")
    return folder


def pipeline(folder):
    model(folder / "unet")
    write(folder / "vae/diffusion_pytorch_model.safetensors", build({"w": b"wwww"}))
    parts = {name: ["diffusers", "Model"] for name in ("unet", "vae", "linked")}
    return write(folder / "model_index.json", json.dumps(parts).encode()).parent


def loaded(folder):
    """Every tensor of every shard that the index names, which must agree with it."""
    homes = None
    if (folder / INDEX).exists():
        homes = json.loads((folder / INDEX).read_text())["weight_map"]
    files = set(homes.values()) if homes else {path.name for path in folder.glob("*.safetensors")}
    found = [(file, *each) for file in files for each in deserialize((folder / file).read_bytes())]
    assert homes in (None, {name: file for file, name, _ in found})
    return {name: bytes(tensor["data"]) for _, name, tensor in found}


def identities(folder):
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: (path.lstat().st_ino, path.lstat().st_ctime_ns) for name, path in files.items()}


def edit(folder, script, point=None):
    point = point or folder.with_name("mnt")
    run("mount", folder, point, "--output", folder)
    shell(script, cwd=point / "staging")
    return point


def traced(point, *options):
    return tracing(status(point)["pid"], point.with_name("trace"), f"{STEPS},linkat", *options)
