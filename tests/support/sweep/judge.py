"""Prepares a class, runs a job on it, and decides whether safetfs was right."""

import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property

import torch
from safetensors.torch import load_file

from support import BINARY
from support.tiny_models import Unusable, build, outputs

# The largest error in the outputs, as a share of their standard deviation.
TOLERANCE = 1e-3
# The same, if buffers that transformers leaves in F32 were rounded to BF16.
ROUNDED_TOLERANCE = 5e-2
CONVERT_SECONDS = 30
NOT_ADAPTED = "PEFT cannot adapt it"
NOT_FUSED = "transformers fuses no experts of it"


class Mismatch(Exception):
    """A saved model is not the one that was expected."""


@dataclass
class Plan:
    """The run `safetfs convert SOURCE out OPTIONS`, and the model that it should give."""

    source: str
    options: list[str]
    # The model, or only its outputs. If it cannot be made, this is the reason.
    oracle: torch.nn.Module | torch.Tensor | Unusable
    # A folder that transformers saved, whose names and shapes the experts must have.
    stored_as: str | None = None


class Subject:
    """A model that is saved in `folder/base`. It raises unless transformers can load that again."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.model = build(name)
        self.outputs = outputs(self.model)
        if not self.outputs.isfinite().all() or not self.outputs.std() > 0:
            raise Unusable("its outputs are constant or not finite")
        self.model.save_pretrained(folder / "base")
        try:
            loaded = self.load("base")
            compare_tensors(loaded, self.model)
            compare_outputs(outputs(loaded), self.outputs, TOLERANCE / 10)
        except Mismatch as mismatch:
            raise Unusable(f"transformers does not load what it saved: {mismatch}") from None

    @cached_property
    def other(self):
        """The same class with other weights."""
        return build(self.name, seed=1)

    def load(self, name, **options):
        """The model in one of the folders, which must have exactly the tensors that it needs."""
        try:
            model, report = type(self.model).from_pretrained(
                self.folder / name,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                local_files_only=True,
                **options,
            )
        except Exception as error:
            raise Mismatch(f"it does not load: {describe(error)}") from error
        kinds = ["missing_keys", "unexpected_keys", "mismatched_keys"]
        if problems := [f"{kind}: {some(report[kind])}" for kind in kinds if report[kind]]:
            raise Mismatch("; ".join(problems))
        return model


def describe(error):
    text = " ".join(str(error).split())[:240]
    return text if isinstance(error, Unusable | Mismatch) else f"{type(error).__name__}: {text}"


def some(names):
    first, *rest = sorted(map(str, names))
    return f"{first} and {len(rest)} more" if rest else first


def compare_tensors(model, oracle):
    """Raises unless they are equal. Returns whether any buffer is equal only once it is rounded."""
    found, expected = model.state_dict(), oracle.state_dict()
    if odd := found.keys() ^ expected.keys():
        raise Mismatch(f"only one of the model and the oracle has {some(odd)}")

    def equal(a, b):
        return a.dtype == b.dtype and torch.equal(a, b)

    unequal = {name for name in expected if not equal(found[name], expected[name])}
    rounded = set()
    if unequal and oracle.config.dtype == torch.bfloat16:
        buffers = unequal & dict(oracle.named_buffers(remove_duplicate=False)).keys()
        floats = {name for name in buffers if expected[name].dtype == torch.float32}
        rounded = {n for n in floats if equal(found[n].float(), expected[n].bfloat16().float())}
    if unequal - rounded:
        raise Mismatch(f"tensors differ: {some(unequal - rounded)}")
    return bool(rounded)


def compare_outputs(found, expected, tolerance):
    if found.shape != expected.shape:
        raise Mismatch(f"outputs have shape {list(found.shape)}, not {list(expected.shape)}")
    error = (found - expected).abs().max() / expected.std()
    if not error <= tolerance:
        raise Mismatch(f"outputs differ by {error:.2g} standard deviations")


def compare_experts(folder, oracle):
    found, expected = (
        {(name, it.shape) for name, it in load_file(each / "model.safetensors").items()}
        for each in (folder, oracle)
    )
    if odd := {each for each in found ^ expected if "experts." in each[0]}:
        raise Mismatch(f"only one of it and what transformers saves has {some(odd)}")


def check(subject, oracle):
    """Raises unless the folder `out` loads as the oracle."""
    model = subject.load("out")
    checked = subprocess.run([BINARY, "check", subject.folder / "out"], capture_output=True)
    if checked.returncode:
        raise Mismatch(f"`safetfs check` finds fault with it: {checked.stderr.decode()[:240]}")
    if isinstance(oracle, Unusable):
        raise oracle
    if isinstance(oracle, torch.Tensor):
        return compare_outputs(outputs(model), oracle, TOLERANCE)
    dtype = torch.bfloat16 if oracle.config.dtype == torch.bfloat16 else torch.float32
    if model.config.dtype != dtype:
        raise Mismatch(f"it loads as {model.config.dtype}, not {dtype}")
    tolerance = ROUNDED_TOLERANCE if compare_tensors(model, oracle) else TOLERANCE
    # On a CPU, the kernels for BF16 are slow or missing.
    expected = subject.outputs if oracle is subject.model else outputs(oracle.float())
    try:
        found = outputs(model.float())
    except Exception as error:
        raise Mismatch(f"it does not run: {describe(error)}") from error
    compare_outputs(found, expected, tolerance)


def convert(subject, plan):
    command = [BINARY.absolute(), "convert", plan.source, "out", *plan.options]
    return subprocess.run(
        command, cwd=subject.folder, capture_output=True, text=True, timeout=CONVERT_SECONDS
    )


def judge(subject, job):
    """The verdict on a job, and the reason for it."""
    shutil.rmtree(subject.folder / "out", ignore_errors=True)
    try:
        plan = job(subject)
        before = set(subject.folder.iterdir())
        done = convert(subject, plan)
        if done.returncode == 0:
            check(subject, plan.oracle)
            if plan.stored_as:
                compare_experts(subject.folder / "out", subject.folder / plan.stored_as)
            return "right", ""
    except Unusable as reason:
        return "skipped", describe(reason)
    except Exception as error:
        return "wrong", describe(error)

    lines = done.stderr.strip().splitlines() or [""]
    message = next((line for line in lines if line.startswith("error")), lines[0])
    crashed = "panicked" in done.stderr or "internal error" in done.stderr
    if done.returncode != 1 or crashed or not message:
        return "wrong", f"exit {done.returncode}: {message}"
    if left := set(subject.folder.iterdir()) - before:
        return "wrong", f"it failed, but wrote {some(path.name for path in left)}: {message}"
    return "refused", message
