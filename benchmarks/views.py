"""Statistics and diff."""

import shutil
from functools import partial
from pathlib import Path

from . import harness
from .harness import BINARY, TENSOR, heading, race, ratios, run


def main(scratch: Path) -> None:
    source, other = harness.model(), scratch / "rounded.safetensors"
    copy = Path(shutil.copy(source, scratch / "copy.safetensors"))
    run(BINARY, "convert", source, other, "--cast", "bf16", "--cast", "f32")
    run("sh", "-c", f"{BINARY} cat {source} tensors/{TENSOR} >{scratch / 'tensor'}; sync")

    def bare(*paths: Path) -> float:
        return sum(run("dd", f"if={path}", "of=/dev/null", "bs=1M") for path in paths)

    heading("Going through values, warm", "Job", "`dd bs=1M` of the same bytes", "safetfs")
    for label, paths, words in [
        (
            "`.stats.json` of 206 MB",
            [scratch / "tensor"],
            f"cat {source} slices/{TENSOR}/all.stats.json",
        ),
        ("`check --values`", [source], f"check --values {source}"),
        ("`diff`, all the same", [source, copy], f"diff {source} {copy}"),
        ("`diff`, all changed", [source, other], f"diff {source} {other}; [ $? = 1 ]"),
    ]:
        ratios(
            label,
            race(
                {
                    "bare": partial(bare, *paths),
                    "ours": partial(run, "sh", "-c", f"{BINARY} {words}"),
                }
            ),
        )
