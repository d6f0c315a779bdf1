"""A child works whatever its parent's other threads were doing when it was forked."""

import re

import numpy as np
import pytest
from support import EXAMPLE, ROOT, python

pytestmark = pytest.mark.linux

PRELUDE = """
    import os, signal, sys, threading, traceback
    import safetfs

    def in_a_child(work):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            try:
                work()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    def meanwhile(work):
        threading.Thread(target=work, daemon=True).start()
"""

READING = """
    import numpy as np
    file, expected = safetfs.safe_open(sys.argv[1], "np"), np.load(sys.argv[1])["w"]

    def read():
        assert np.array_equal(file.get_tensor("w"), expected)

    def read_for_ever():
        while True:
            read()

    meanwhile(read_for_ever)
    for _ in range(10):
        in_a_child(read)
    os._exit(0)
"""


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_while_an_archive_is_read(tmp, save):
    save(tmp / "m.npz", w=np.random.default_rng(0).integers(9, size=300_000))
    python(PRELUDE + READING, tmp / "m.npz")


IMPORTING = """
    has_begun = threading.Event()

    class Watcher:
        def find_spec(self, name, path, target=None):
            if name.startswith("numpy."):
                has_begun.set()

    sys.meta_path.insert(0, Watcher())
    read = lambda: safetfs.safe_open(sys.argv[1], "np").get_tensor("step")
    meanwhile(read)
    has_begun.wait()
    in_a_child(read)
"""


def test_while_a_framework_is_imported():
    python(PRELUDE + IMPORTING, EXAMPLE)


WRITING = """
    writer = safetfs.Writer(sys.argv[1])
    # A handler runs in the middle of the call, which then holds the writer.
    has_begun, may_end = threading.Event(), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: (has_begun.set(), may_end.wait(), 1 / 0))
    results = []

    def add():
        try:
            writer.add("b", b"b")
        except safetfs.SafetensorError as error:
            assert "forked" in str(error)
        else:
            raise AssertionError("it was not refused")

    def fork():
        while os.fstat(waiting).st_size == 0:
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        has_begun.wait()
        try:
            results.append(in_a_child(add))
        finally:
            may_end.set()

    folder = os.path.dirname(sys.argv[1])
    numbers = os.listdir("/proc/self/fd")
    links = [(int(it), os.path.realpath(f"/proc/self/fd/{it}")) for it in numbers]
    (waiting,) = [number for number, path in links if path.startswith(folder)]
    import numpy as np
    meanwhile(fork)
    try:
        writer.add("a", np.broadcast_to(np.uint8(1), [1 << 30]))
    except ZeroDivisionError:
        print(results)
"""


def test_while_a_writer_is_in_use(tmp):
    assert python(PRELUDE + WRITING, tmp / "out.safetensors") == "[None]\n"


def test_what_python_keeps_has_no_cell_that_waits():
    """Locks belong in a `PerProcess`, and values that are set once in a `OnceBox`."""
    others = ["cli", "fs", "mount", "staging", "storage"]
    files = [
        file
        for file in (ROOT / "src").rglob("*.rs")
        if not {*file.relative_to(ROOT).parts} & {*others}
    ]
    waiting = re.compile(r"\b(OnceLock|LazyLock|Once|parking_lot)\b(::|<|[,;}])")
    assert len(files) > 100
    assert [file.name for file in files if waiting.search(file.read_text())] == []
