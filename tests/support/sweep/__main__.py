"""Convert a tiny model of each architecture in transformers, and check what loads."""

import argparse
import gc
import json
import logging
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter, deque
from multiprocessing.connection import wait
from pathlib import Path

import torch
import transformers

from support.sweep.jobs import JOBS
from support.sweep.judge import NOT_FUSED, Subject, describe, judge
from support.tiny_models import NAMES, widen

VERDICTS = ["right", "refused", "wrong", "skipped"]
LEAST_SHARE_RIGHT = 0.95
# transformers itself cannot load some architectures in some schemes.
LEAST_SHARE_QUANTIZED = 0.8
SECONDS_PER_STEP = 60
MOST_MEMORY = 6 << 30
#: These need wider models and another environment, so they run only by themselves.
QUANTIZING = [name for name in JOBS if name.startswith("quantize")]
USUAL_JOBS = [name for name in JOBS if name not in QUANTIZING]


def forbid_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("the sweep does not use the network")


def work(connection, jobs, scratch):
    """For each name that it receives, sends why it is unusable, or None and then each verdict."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    gc.freeze()  # Otherwise each full collection scans all that was imported.
    while True:
        # The signal ends the process, even inside a kernel, and even if the parent is gone.
        signal.alarm(SECONDS_PER_STEP)
        name = connection.recv()
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            try:
                subject = Subject(name, Path(folder))
            except Exception as error:
                connection.send(describe(error))
                continue
            connection.send(None)
            for job in jobs:
                signal.alarm(SECONDS_PER_STEP)
                connection.send(judge(subject, JOBS[job]))


class Worker:
    """A process that takes one class at a time. One that dies costs only that class."""

    def __init__(self, jobs, scratch):
        self.jobs = jobs
        self.connection, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=work, args=(theirs, jobs, scratch), daemon=True)
        self.process.start()
        theirs.close()

    def fileno(self):
        return self.connection.fileno()

    def begin(self, name):
        self.name, self.pending, self.usable = name, list(self.jobs), False
        self.connection.send(name)

    def receive(self):
        """The verdicts that the next message settles, by job."""
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            hung = self.process.exitcode == -signal.SIGALRM
            reason = "it hung" if hung else f"the worker ended with {self.process.exitcode}"
            return self.settle(len(self.pending), "wrong" if self.usable else "skipped", reason)
        if self.usable:
            return self.settle(1, *message)
        self.usable = message is None
        return {} if self.usable else self.settle(len(self.pending), "skipped", message)

    def settle(self, count, verdict, reason):
        jobs, self.pending = self.pending[:count], self.pending[count:]
        return {job: {"verdict": verdict, "reason": reason} for job in jobs}

    def stop(self):
        self.process.kill()
        self.process.join()


def sweep(names, jobs, processes, scratch):
    """Yields a class's name and some of its verdicts, as they come."""
    waiting, busy = deque(names), []
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                busy.append(Worker(jobs, scratch))
                busy[-1].begin(waiting.popleft())
            for worker in wait(busy):
                if verdicts := worker.receive():
                    yield worker.name, verdicts
                if worker.pending:
                    continue
                if waiting and worker.process.is_alive():
                    worker.begin(waiting.popleft())
                else:
                    worker.stop()
                    busy.remove(worker)
    finally:
        for worker in busy:
            worker.stop()


def summarize(results, jobs):
    """Prints the counts, and returns whether they are good enough."""
    total = Counter()
    print(f"\n{'job':15}" + "".join(f"{verdict:>9}" for verdict in VERDICTS))
    for job in jobs:
        counts = Counter(verdicts[job]["verdict"] for verdicts in results.values())
        print(f"{job:15}" + "".join(f"{counts[verdict]:9}" for verdict in VERDICTS))
        total += counts
    share = total["right"] / max(1, total.total() - total["skipped"])
    print(f"{share:.1%} of the jobs that were not skipped are right")
    return not total["wrong"] and share >= (
        LEAST_SHARE_QUANTIZED if set(jobs) & set(QUANTIZING) else LEAST_SHARE_RIGHT
    )


def arguments():
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    add = parser.add_argument
    add("classes", nargs="*", metavar="CLASS", help="such as LlamaForCausalLM (default: all)")
    add("--sample", type=int, default=0, metavar="N", help="also N others, always the same ones")
    add(
        "--jobs",
        type=lambda text: text.split(","),
        default=USUAL_JOBS,
        help=f"{','.join(JOBS)}; or quantize",
    )
    add("--processes", type=int, default=1, metavar="N", help="check N classes at once")
    add("--json", type=Path, metavar="FILE", help="write every verdict to this file")
    args = parser.parse_args()
    args.jobs = QUANTIZING if args.jobs == ["quantize"] else args.jobs
    if unknown := (set(args.classes) - set(NAMES)) | (set(args.jobs) - set(JOBS)):
        parser.error(f"no such class or job: {', '.join(sorted(unknown))}")
    others = [name for name in NAMES if name not in args.classes]
    if args.processes < 1 or not 0 <= args.sample <= len(others):
        parser.error(f"--processes must be positive, and --sample from 0 to {len(others)}")
    args.classes = args.classes + random.Random(0).sample(others, args.sample) or NAMES
    return args


def main():
    args = arguments()
    if set(args.jobs) & set(QUANTIZING):
        widen()
    sys.addaudithook(forbid_network)
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    start, results = time.monotonic(), {name: {} for name in args.classes}
    with tempfile.TemporaryDirectory(prefix="safetfs-sweep-") as scratch:
        for name, verdicts in sweep(list(results), args.jobs, args.processes, scratch):
            results[name] |= verdicts
            verdict, reason = next(iter(verdicts.values())).values()
            if verdict != "right" and reason != NOT_FUSED:
                print(f"{verdict:8}{name} {','.join(verdicts)}: {reason}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    passed = summarize(results, args.jobs)
    print(f"{len(results)} classes in {time.monotonic() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
