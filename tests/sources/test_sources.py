"""Every kind of SOURCE, and each row of the table in docs/sources.md."""

import errno
import fcntl
import gzip
import io
import json
import os
import pickle
import signal
import struct
import zipfile

import pytest
from support import build, contents, entry, frame, index_of, raw_files, run, write

A, B = b"abcdefgh", b"ijkl"
BOTH = {"a": A, "b": B}
ONLY_A = json.dumps({"a": entry("U8", [8], 0, 8)}).encode()
ONE, TWO = "m-00001-of-00002.safetensors", "m-00002-of-00002.safetensors"
INDEX = "m.safetensors.index.json"
SHARDS = {ONE: build({"a": A}), TWO: build({"b": B})}


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def with_field(text):
    return frame(ONLY_A[:-2] + b', "x": ' + text + b"}}", A)


def folder_of(tmp, files):
    for name, data in files.items():
        write(tmp / "in" / name, data)
    return tmp / "in"


def assert_served(tmp, source, tensors, warning=None):
    lines = run("mount", source, tmp / "mnt").stderr.splitlines(keepends=True)
    # Only mounting names these, since they are no fault of the source.
    said = "".join(line for line in lines if "other weights" not in line)
    assert raw_files(tmp / "mnt/tensors") == tensors
    assert warning in said if warning else said == ""
    assert run("check", source, code=int(bool(warning))).stderr == said


def assert_refused(tmp, source, *words):
    said = run("mount", source, tmp / "mnt", code=1).stderr
    assert said.startswith("error: ")
    assert "\nhint: " in said
    assert [word for word in words if word not in said] == []
    assert not (tmp / "mnt").exists()
    assert not json.loads(run("check", source, "--json", code=1).stdout)["ok"]


SERVED = {
    "unaligned": (frame(ONLY_A + b" " * ((3 - len(ONLY_A)) % 8), A), {"a": A}),
    "order": (frame({"b": entry("U8", [4], 8, 12), "a": entry("U8", [8], 0, 8)}, A + B), BOTH),
    "scalar": (build({"s": ("F64", [], A), "e": ("F32", [0, 3], b"")}), {"s": A, "e": b""}),
    "huge and empty": (build({"e": ("F32", [2**40, 2**40, 0], b"")}), {"e": b""}),
    "no tensors": (frame({}), {}),
    "null metadata": (frame({"__metadata__": None}), {}),
    "whitespace": (frame(b"\r\n\t " + ONLY_A + b"\n", A), {"a": A}),
    "unknown fields": (with_field(b'{"y": [1, "]"]}'), {"a": A}),
    "an entry as an array": (frame({"a": ["U8", [8], [0, 8]]}, A), {"a": A}),
    "128 deep": (with_field(b"[" * 126 + b"]" * 126), {"a": A}),
    "64 dimensions": (build({"a": ("U8", [8] + [1] * 63, A)}), {"a": A}),
    # Lengths whose bytes spell the start of JSON and of a pickle.
    "length is a brace": (frame(ONLY_A.ljust(0x7B), A), {"a": A}),
    "length is a pickle": (frame(ONLY_A.ljust(0x0280), A), {"a": A}),
}
WARNED = {
    "5 trailing bytes": frame(ONLY_A, A + b"12345"),
    "3 unused bytes": frame({"a": entry("U8", [8], 3, 11)}, b"..." + A),
    "BOM": frame(b"\xef\xbb\xbf" + ONLY_A, A),
    "NUL": frame(ONLY_A + b" \0\0", A),
    "lower case": build({"a": ("bf16", [4], A)}),
    'not strings, shown as JSON text: "epoch"': build({"a": A}, {"epoch": 3}),
    "repeats metadata": frame(b'{"__metadata__": {"k": "1", "k": "2"},' + ONLY_A[1:], A),
}
REFUSED = {
    "truncated: 3 bytes missing": build(BOTH)[:-3],
    "truncated: at least 20 bytes": frame(ONLY_A)[:-20],
    "truncated: at least 5 bytes": frame(ONLY_A)[:3],
    'overlap: "a" and "b"': frame({"a": entry("U8", [8], 0, 8), "b": entry("U8", [4], 4, 8)}, A),
    'duplicate tensor name: "a"': frame(ONLY_A[:-1] + b"," + ONLY_A[1:], A),
    '"a" has 8 bytes, but F32 [3] needs 12': build({"a": ("F32", [3], A)}),
    "whole number of bytes": build({"a": ("F4", [15], A)}),
    "larger than any file": build({"a": ("U8", [2**63, 2**63], A)}),
    "end before they start": frame({"a": entry("U8", [8], 8, 0)}, A),
    'unknown dtype "Q4_K"': build({"a": ("Q4_K", [8], A)}),
    '"a": missing field `shape`': frame({"a": {"dtype": "U8"}}),
    "integer `-1`": build({"a": ("U8", [-1], A)}),
    "invalid JSON": frame(ONLY_A[:-1], A),
    "not UTF-8": frame(b'{"\xff": 1}'),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML": b"\xef\xbb\xbf\n  <HTML><body>Sign in</body></HTML>",
    "pickle": pickle.dumps({"a": 1}),
    "zip archive": saved(lambda file: zipfile.ZipFile(file, "w").writestr("notes.txt", "")),
    "compressed": gzip.compress(build(BOTH)),
    "is empty": b"",
    "zeros": bytes(4096),
    'it begins "Entry not found"': b"Entry not found",
    'it begins "// edited"': b'// edited\n{"weight_map": {}}',
    "does not begin with a header": b"\1" * 200,
    "not a shard index": b'{"architectures": ["GPT2"]}',
    "over the limit of 100,000,000": struct.pack("<Q", 100_000_001) + b"{",
    "more than 64 dimensions": build({"a": ("U8", [8] + [1] * 64, A)}),
    "nested over 128 deep": with_field(b"[" * 127 + b"]" * 127),
}


@pytest.mark.parametrize("case", SERVED)
def test_served(tmp, case):
    data, tensors = SERVED[case]
    assert_served(tmp, write(tmp / "any name.json", data), tensors)


@pytest.mark.parametrize("warning", WARNED)
def test_served_with_a_warning(tmp, warning):
    assert_served(tmp, write(tmp / "m.safetensors", WARNED[warning]), {"a": A}, warning)


@pytest.mark.parametrize("cause", REFUSED)
def test_refused(tmp, cause):
    assert_refused(tmp, write(tmp / "m.safetensors", REFUSED[cause]), "m.safetensors", cause)


def test_metadata_that_is_not_text_is_shown_as_written(tmp):
    source = write(tmp / "m", frame(b'{"__metadata__": {"z": {"a b": [1.0, 1e400]}, "y": null}}'))
    metadata = json.loads(run("cat", source, "metadata.json").stdout)
    assert list(metadata.items()) == [("z", '{"a b":[1.0,1e400]}'), ("y", "null")]


def test_things_that_are_not_files(tmp):
    os.mkfifo(tmp / "pipe")
    (tmp / "link").symlink_to("gone")
    assert_refused(tmp, tmp / "pipe", "not a regular file")
    assert_refused(tmp, tmp / "link", "symlink")
    assert_refused(tmp, tmp / "absent", "absent", "No such file")
    assert_refused(tmp, "ftp://host/model", "remote", "hf://")
    assert_refused(tmp, "hf:/org/model", "second slash", "pathlib")


OTHER = build({"other": A})
FOLDERS = {
    "before an index": {ONE: OTHER, INDEX: index_of(other=ONE), "model.safetensors": build(BOTH)},
    "model.safetensors": {"model.safetensors": build(BOTH), "x.safetensors": OTHER},
    "the only file": {"x.safetensors": build(BOTH), "._x.safetensors": b"\0\5", "a.bin": b""},
    "the only complete set": {**SHARDS, "n-00001-of-00003.safetensors": OTHER},
    "a set from zero": {ONE.replace("1", "0"): SHARDS[ONE], ONE: SHARDS[TWO]},
    "shards in a subfolder": {
        "s/1": SHARDS[ONE],
        "2": SHARDS[TWO],
        INDEX: index_of(a="./s/1", b="2"),
    },
}


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_means(tmp, case):
    warning = "transformers takes" if case == "before an index" else None
    assert_served(tmp, folder_of(tmp, FOLDERS[case]), BOTH, warning)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "utf-16-le"])
def test_an_index_as_editors_save_it(tmp, encoding):
    text = "\N{BYTE ORDER MARK}" + index_of(a=ONE, b=TWO).decode().replace("\n", "\r\n")
    assert_served(tmp, folder_of(tmp, {**SHARDS, "i": text.encode(encoding)}) / "i", BOTH)


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("blank", ["", "\r\n"])
def test_an_index_in_utf_16_needs_a_bom(tmp, encoding, blank):
    text = blank + index_of(a=ONE, b=TWO).decode()
    index = folder_of(tmp, {**SHARDS, "i": text.encode(encoding)}) / "i"
    assert_refused(tmp, index)


@pytest.mark.parametrize(
    ("warning", "first", "index"),
    [
        ('omits tensors that its shards have, which are served: "b"', BOTH, {"a": ONE}),
        ('the last counts: "b"', {"a": A, "b": b"stale"}, {"a": ONE, "b": TWO}),
        ("wrong shard", {"a": A}, {"a": TWO, "b": ONE}),
    ],
)
def test_an_index_that_disagrees_with_its_shards(tmp, warning, first, index):
    files = {**SHARDS, ONE: build(first), INDEX: index_of(**index)}
    assert_served(tmp, folder_of(tmp, files), BOTH, warning)


def test_a_tensor_that_no_shard_has_blocks_only_the_model(tmp, mount):
    source = folder_of(tmp, {**SHARDS, INDEX: index_of(a=ONE, b=TWO, ghost=ONE)})
    assert 'no shard has: "ghost"' in run("check", source, code=1).stderr
    said = run("mount", source, tmp / "mnt").stderr
    assert all(part in said for part in ['no shard has: "ghost"', "holds only problems.txt"])
    assert raw_files(tmp / "mnt/tensors") == BOTH
    assert os.listdir(tmp / "mnt/model") == ["problems.txt"]
    assert '"ghost"' in (tmp / "mnt/model/problems.txt").read_text()
    for cure in (["--drop", "ghost"], ["--allow", "mismatch"]):
        assert contents(mount(source, *cure) / "model").keys() == BOTH.keys()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({INDEX: index_of(a=ONE, b=TWO)}, ["missing 2 of 2", ONE, TWO]),
        ({TWO: SHARDS[TWO]}, ["missing 1 of 2", ONE]),
        ({**SHARDS, TWO: SHARDS[TWO][:-1]}, [TWO, "truncated"]),
        ({**SHARDS, TWO: SHARDS[ONE]}, ["duplicate", ONE, TWO]),
        ({INDEX: index_of(a="../x")}, [INDEX, "leaves its folder", "../x"]),
        ({INDEX: index_of(a="/x")}, [INDEX, "leaves its folder"]),
        ({INDEX: b'{"weight_map": {"a": "x",}}'}, [INDEX, "trailing comma", "line 1"]),
        ({"a.safetensors": OTHER, **SHARDS}, ["ambiguous", "a.safetensors", ONE]),
        ({"unet/u.safetensors": OTHER, "vae/v.safetensors": OTHER}, ["unet/u.", "vae/v."]),
        ({"model.onnx": b"", "training_args.bin": b"PK"}, ["no .safetensors file"]),
    ],
)
def test_refused_folders(tmp, files, words):
    assert_refused(tmp, folder_of(tmp, files), *words)


@pytest.mark.parametrize("has_index", [False, True])
def test_only_the_first_missing_shards_are_listed(tmp, has_index):
    total = 500 if has_index else 999_999
    names = [f"m-{number:06}-of-{total:06}.safetensors" for number in range(1, 501)]
    index = {INDEX: index_of(**{name: name for name in names})} if has_index else {}
    said = run("check", folder_of(tmp, {names[1]: OTHER, **index}), code=1).stderr.splitlines()
    assert said[0].endswith(f"is missing {total - 1} of {total} shards:")
    assert said[1:21] == [f"  {tmp}/in/{name}" for name in [names[0], *names[2:21]]]
    assert said[21:-1] == [f"  and {total - 21} more"]


def test_a_shard_whose_symlink_is_broken_is_missing(tmp):
    folder = folder_of(tmp, {ONE: SHARDS[ONE]})
    (folder / TWO).symlink_to("gone")
    assert_refused(tmp, folder, "missing 1 of 2", TWO)


@pytest.mark.slow
def test_counts_past_the_limits(tmp):
    entries = b",".join(b'"%x":["U8",[0],[0,0]]' % number for number in range(100_001))
    said = run("check", write(tmp / "m", frame(b"{%b}" % entries)), code=1).stderr
    assert "more than 100,000 tensors as arrays" in said
    entries = b",".join(b'"%x":"%x"' % (number, number) for number in range(1_000_001))
    said = run("check", write(tmp / "i", b'{"weight_map":{%b}}' % entries), code=1).stderr
    assert "more than 1,000,000 shards" in said


@pytest.mark.parametrize(
    "header",
    [
        b" @",
        b'{"a": @}',
        b'{"__metadata__": @}',
        b'{"a": {"shape": @}}',
        b'{"a": {"shape": [@]}}',
        b'{"a": {"data_offsets": @}}',
        b'{"a": {"data_offsets": [@, 0]}}',
        b'{"a": {"data_offsets": [0, @]}}',
    ],
)
def test_a_misplaced_string_is_quoted_in_part(tmp, header):
    source = write(tmp / "m", frame(header.replace(b"@", b'"%b"' % (b"x" * 1000))))
    assert f'string "{"x" * 40}…", expected' in run("check", source, code=1).stderr


@pytest.mark.slow
def test_a_listing_too_long_to_sort_at_once(tmp):
    names = [str(number * 7919 % 270_001) for number in range(270_000)]
    source = write(tmp / "m", build(dict.fromkeys(names, b"")))
    expected = sorted(["__metadata__.json", *names, *(f"{name}.json" for name in names)])
    assert run("ls", source, "tensors").stdout.split() == expected


def test_a_leased_file_opens_once_its_lease_is_given_up(tmp):
    source = write(tmp / "m", build(BOTH))
    with open(source, "r+b") as file:
        usual = signal.signal(
            signal.SIGIO, lambda *_: fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        )
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            assert run("cat", source, "tensors/a").stdout == A.decode()
        finally:
            signal.signal(signal.SIGIO, usual)


def raw_folder(folder, data):
    """A copy of `tensors/`, whose files are opened for each read. Its time is always the same."""
    write(folder / "__metadata__.json", b"{}")
    write(folder / "a.json", b'{"dtype": "U8", "shape": [8]}')
    os.utime(write(folder / "a", data), (0, 0))
    return folder


def test_a_file_that_is_only_renumbered_is_still_read(tmp, mount):
    # A mount is itself a FUSE file system, and numbers its companions in their order.
    raw_folder(folder_of(tmp, SHARDS) / "raw", A)
    run("mount", tmp / "in", tmp / "fuse")
    root, before = mount(tmp / "fuse/model/raw"), (tmp / "fuse/model/raw/a").stat()
    run("unmount", tmp / "fuse")
    write(tmp / "in/earlier", b"")
    run("mount", tmp / "in", tmp / "fuse")
    assert (tmp / "fuse/model/raw/a").stat().st_ino != before.st_ino
    assert (root / "tensors/a").read_bytes() == A


def test_a_twin_at_the_same_path_is_not_taken_for_the_file(tmp, mount):
    first, second = raw_folder(tmp / "1", A), raw_folder(tmp / "2", A.upper())
    root = mount(first)
    first.rename(tmp / "gone")
    second.rename(first)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (root / "tensors/a").read_bytes()


def test_several_files_are_one_namespace(tmp):
    folder = folder_of(tmp, {"1": build({"a": A}, {"x": "1"}), "2": build({"b": B}, {"y": "2"})})
    run("mount", folder / "1", folder / "2", tmp / "mnt")
    assert raw_files(tmp / "mnt/tensors") == BOTH
    assert json.loads((tmp / "mnt/metadata.json").read_text()) == {"x": "1", "y": "2"}


def test_more_shards_than_the_soft_limit_on_open_files(tmp):
    files = {f"m-{n:05}-of-00100.safetensors": build({f"t{n}": A}) for n in range(1, 101)}
    for limit in range(101, 109):
        run("mount", folder_of(tmp, files), tmp / "mnt", prefix=["prlimit", f"--nofile={limit}:"])
        assert len(raw_files(tmp / "mnt/tensors")) == 100
        run("unmount", tmp / "mnt")
