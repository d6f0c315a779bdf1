"""The jobs. Each writes what it needs in the subject's folder, and returns a `Plan`."""

from copy import deepcopy

import torch

from support.sweep import surgery
from support.sweep.judge import Plan, describe
from support.tiny_models import Unusable

JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


@job
def copy(subject):
    return Plan("base", [], subject.model)


@job
def cast(subject):
    return Plan("base", ["--cast", "bf16"], subject.load("base", dtype=torch.bfloat16))


@job
def blend(subject):
    subject.other.save_pretrained(subject.folder / "other")
    ours, theirs = subject.model.state_dict(), subject.other.state_dict()
    mean = {name: (t + theirs[name]) / 2 for name, t in ours.items() if t.is_floating_point()}
    oracle = deepcopy(subject.model)
    oracle.load_state_dict(ours | mean)
    return Plan("base", ["--blend", "other"], oracle)


@job
def layers(subject):
    options = ["--layers", surgery.KEPT_AS_OPTION]
    try:
        stack = surgery.main_stack(subject.model)
        if surgery.has_other_stacks(subject.model, stack):
            options += [
                "--only",
                surgery.stored_glob(subject.model, stack, subject.folder / "base"),
            ]
        oracle = surgery.with_kept_layers(subject.model, stack)
    except Exception as error:
        oracle = Unusable(f"no oracle: {describe(error)}")
    return Plan("base", options, oracle)


@job
def like(subject):
    """A checkpoint as PyTorch Lightning saves it."""
    trained = subject.other
    moments = {"step": torch.tensor(9.0), "exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}
    checkpoint = {
        "state_dict": {f"model.{name}": tensor for name, tensor in trained.state_dict().items()},
        "optimizer_states": [{"state": {0: moments}, "param_groups": [{"params": [0], "lr": 0.1}]}],
        "hyper_parameters": {"lr": 0.1, "architecture": subject.name},
        "epoch": 1,
    }
    torch.save(checkpoint, subject.folder / "last.ckpt")
    return Plan("last.ckpt", ["--like", "base"], trained)
