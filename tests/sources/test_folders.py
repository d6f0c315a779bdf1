"""Which weights a model's folder means, and how model/ and a folder output lay them out."""

import json
import os
import subprocess

import pytest
import safetfs
import torch
from support import build, contents, index_of, metadata_of, run, shell, write
from support.folders import PIPELINE, UNET, folder_of

INDEX = "model.safetensors.index.json"
ONE, TWO = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def tensors(source, *options):
    return sorted(json.loads(run("cat", source, "index.json", *options).stdout)["tensors"])


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def pipeline(tmp):
    return folder_of(
        tmp / "in",
        {
            "model_index.json": PIPELINE | {"checker": ["x", "C"], "absent": [None, None]},
            UNET: build({"w": b"u"}, {"part": "unet"}),
            "unet/diffusion_pytorch_model.fp16.safetensors": "half",
            f"text/{ONE}": build({"w": b"t"}, {"part": "text"}),
            f"text/{TWO}": "x",
            f"text/{INDEX}": index_of(w=ONE, x=TWO),
            "checker/config.json": {},
        },
    )


@pytest.mark.parametrize(
    ("shard", "index"),
    [
        ("model.fp16-0000{}-of-00002.safetensors", "model.safetensors.index.fp16.json"),
        ("model-0000{}-of-00002.fp16.safetensors", "model.safetensors.fp16.index.json"),
        ("model-0000{}-of-00002.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ("model.fp16-0000{}-of-00002.safetensors", "model.fp16.safetensors.index.json"),
        ("model.fp16-0000{}-of-00002.safetensors", None),
        ("model-0000{}-of-00002.fp16.safetensors", None),
    ],
)
def test_every_spelling_of_a_variant(tmp, mount, shard, index):
    a, b = shard.format(1), shard.format(2)
    source = folder_of(
        tmp / "in", {a: "a", b: "b"} | ({index: index_of(a=a, b=b)} if index else {})
    )
    assert tensors(source) == ["a", "b"]
    folder_of(source, {"model.safetensors": "plain"})
    assert tensors(source) == ["plain"]
    run("check", source)
    assert a in run("mount", source, tmp / "plain").stderr
    point = mount(source, "--variant", "fp16", "--output", tmp / "out")
    assert files_in(point / "model") == ["model.fp16.safetensors"]
    run("unmount", point)
    shards = [f"model.fp16-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert files_in(tmp / "out") == [*shards, "model.safetensors.index.fp16.json"]


def test_every_command_takes_a_variant(tmp, mount):
    source = folder_of(tmp / "in", {"model.safetensors": "a", "model.v2.safetensors": "b"})
    assert "b" in run("ls", source, "tensors", "--variant=v2").stdout.split()
    assert run("cat", source, "tensors/b", "--variant=v2").stdout == "b"
    run("check", source, "--variant=v2")
    run("diff", source, source / "model.v2.safetensors", "--variant=v2")
    assert (mount(source, "-o", "variant=v2") / "tensors/b").exists()
    said = run("export", source, "--device=cuda:0", "--variant=v3", code=1).stderr
    assert 'no variant "v3"' in said
    assert "model.v2.safetensors" in said


def test_python_takes_a_variant(tmp):
    source = folder_of(tmp / "in", {"model.safetensors": "a", "model.v2.safetensors": "b"})
    assert safetfs.safe_open(source, "np", variant="v2").keys() == ["b"]
    assert list(safetfs.load_state_dict(source, "np", variant="v2")) == ["b"]
    with (
        pytest.warns(safetfs.CheckpointWarning, match="left out"),
        safetfs.mount(source, variant="v2") as point,
    ):
        assert (point / "tensors/b").exists()


@pytest.mark.parametrize(
    "files",
    [
        {"diffusion_pytorch_model.safetensors": "w", "other.safetensors": "x"},
        {"lora.safetensors": "w", "lora.fp16.safetensors": "x"},
        {"flux.safetensors": "w", "ae.sft": "x"},
        {"ae.sft": "w"},
        {"adapter_model.safetensors": "w", "ae.sft": "x"},
        {"model.fp16.safetensors": "w", "other.safetensors": "x"},
        {"model.fp16.safetensors": "w", "adapter_model.safetensors": "x"},
        {"adapter_model.safetensors": "w", "value_head.safetensors": "x"},
        {ONE: "x", "model.fp16-00001-of-00001.safetensors": "w"},
        {ONE: "x", "adapter_model-00001-of-00001.safetensors": "w"},
        {
            "half.safetensors": "w",
            "model.fp16.safetensors.index.json": index_of(w="half.safetensors"),
            "model.v2.safetensors": "x",
        },
        {
            "part.safetensors": "w",
            "mine.safetensors.index.json": index_of(w="part.safetensors"),
            "adapter_model.safetensors": "x",
        },
        {"model.safetensors": "w", INDEX: index_of(w="model.safetensors")},
        {
            "model.safetensors": "x",
            "mine.safetensors": "w",
            "config.json": {"transformers_weights": "mine.safetensors"},
        },
    ],
)
def test_the_weights_that_a_folder_means(tmp, files):
    assert tensors(folder_of(tmp / "in", files)) == ["w"]
    run("check", tmp / "in")


def test_a_broken_config_opens_and_fails_the_check(tmp):
    source = folder_of(tmp / "in", {"model.safetensors": "w", "config.json": b"{"})
    assert tensors(source) == ["w"]
    assert "config.json has invalid JSON" in run("check", source, code=1).stderr


def test_a_pipeline_comes_before_the_weights_beside_it(tmp):
    files = {"model.safetensors": "w", "model_index.json": PIPELINE, UNET: "x"}
    source = folder_of(tmp / "in", files)
    assert tensors(source) == ["unet.x"]
    run("check", source)
    assert 'left out: "model.safetensors"' in run("convert", source, tmp / "out").stderr
    assert files_in(tmp / "out") == ["model_index.json", UNET]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"model.fp16.safetensors": "a", "model.bf16.safetensors": "b"}, ["--variant", '"bf16"']),
        ({"llama-3.safetensors": "a", "llama-3.1.safetensors": "b"}, ["ambiguous"]),
        (
            {
                "modules.json": [{"path": ""}, {"path": "2_Dense"}],
                "model.onnx": b"ONNX",
                "2_Dense/model.safetensors": "d",
            },
            ["2_Dense/model.safetensors"],
        ),
        ({"model_index.json": b"{", UNET: "a"}, ["model_index.json", "repair"]),
        ({"model_index.json": {"../in": ["a", "b"]}, UNET: "a"}, ["leaves its folder", "repair"]),
        ({"modules.json": [{"path": "/"}], UNET: "a"}, ["modules.json", "leaves its folder"]),
        ({"modules.json": {}, UNET: "a"}, ["modules.json", "repair"]),
    ],
)
def test_refused_folders(tmp, files, words):
    said = run("info", folder_of(tmp / "in", files), code=1).stderr
    assert all(word in said for word in words), said


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({ONE: "x", INDEX: index_of(x=ONE)}, [f"{INDEX} is ignored", "transformers takes"]),
        ({INDEX: index_of(x=ONE)}, [INDEX, "none of its shards"]),
        ({"modules.json": [{"path": "../x"}]}, ["modules.json", "modules are unknown"]),
    ],
)
def test_folders_that_open_with_a_warning(tmp, files, words):
    source = folder_of(tmp / "in", {"model.safetensors": "w", **files})
    assert tensors(source) == ["w"]
    said = run("info", source).stderr
    assert all(word in said for word in words), said


def test_warnings_name_the_shards(tmp):
    metadata = {"1": {}, "2": {"k": "a"}, "3": {"k": "a"}, "4": {"k": "b"}}
    files = {name: build({f"t{name}": b"x"}, own) for name, own in metadata.items()}
    source = folder_of(tmp / "in", {**files, INDEX: index_of(t1="1", t2="2", t4="4", gone="3")})
    said = run("info", source).stderr
    assert f'"k" (in "{source}/2", "{source}/4")' in said
    assert '"t3" (in "3")' in said
    assert '"gone" (said to be in "3")' in said


@pytest.mark.parametrize(
    "files",
    [
        {
            "model.safetensors": "w",
            "modules.json": '[{"path": ""},\r\n{"path": "2_Dense"}]'.encode("utf-8-sig"),
            "2_Dense/model.safetensors": "d",
            "2_Dense/inner/pytorch_model.bin": b"PK",
        },
        {"model.safetensors": "w", "adapter_config.json": {}, "adapter_model.safetensors": "a"},
        {"model.safetensors": "w", "b/adapter_config.json": {}, "b/adapter_model.bin": b"PK"},
        {"adapter_model.safetensors": "w", "adapter_config.json": {}, "pytorch_model.bin": b"PK"},
        {"model_index.json": PIPELINE, UNET: "u"},
        {"modules.json": [{"path": "0_Model"}], "0_Model/model.safetensors": "w"},
    ],
)
def test_weights_that_a_loader_needs_are_kept(tmp, files):
    source = folder_of(tmp / "in", {**files, "spare/model.safetensors": "s"})
    said = run("mount", source, tmp / "mnt", "--output", tmp / "out").stderr
    assert said.endswith('left out: "spare/model.safetensors"\n')
    run("commit", tmp / "mnt")
    for folder in (tmp / "mnt/model", tmp / "out"):
        assert files_in(folder) == sorted(files)
        for name in files:
            read = contents if name.endswith(".safetensors") else lambda path: path.read_bytes()
            assert read(folder / name) == read(source / name)


def test_a_component_in_torchs_format_is_part_of_its_pipeline(tmp):
    source = pipeline(tmp)
    torch.save({"c": torch.tensor([7], dtype=torch.uint8)}, source / "checker/pytorch_model.bin")
    assert tensors(source) == ["checker.c", "text.w", "text.x", "unet.w"]
    run("convert", source, tmp / "out")
    assert files_in(tmp / "out/checker") == ["config.json", "model.safetensors"]
    assert contents(tmp / "out/checker") == {"c": ("U8", [1], b"\7")}
    before = files_in(source)
    run("convert", source, source, "--drop", "text.x", code=1)
    assert (files_in(source), contents(source / "text").keys()) == (before, {"w", "x"})


def test_a_pipeline_is_one_checkpoint_and_is_split_again(tmp, mount):
    source = pipeline(tmp)
    assert tensors(source, "--variant=fp16") == ["text.w", "text.x", "unet.half"]
    assert 'no variant "fp8"' in run("info", source, "--variant=fp8", code=1).stderr
    run("check", source)
    point = mount(source, "--output", tmp / "out")
    others = ["checker/config.json", "model_index.json"]
    for model in (point / "model", point / "as/f16/model"):
        assert files_in(model) == [*others, "text/model.safetensors", UNET]
        assert contents(model / "text") == contents(source / "text")
    assert (point / "model" / UNET).read_bytes() == (source / UNET).read_bytes()
    shell("mv text.x stray", point / "staging")
    said = run("commit", point, code=1).stderr
    assert all(word in said for word in ['"stray"', "no component", "rename", '"unet."']), said
    shell("mv stray unet.x.y; mv unet.w text.v", point / "staging")
    run("unmount", point)
    assert {name: each[2] for name, each in contents(tmp / "out/text").items()} == {
        "w": b"t",
        "v": b"u",
    }
    assert list(contents(tmp / "out" / UNET)) == ["x.y"]
    assert metadata_of(tmp / "out" / UNET) == {"part": "unet"}
    run("check", tmp / "out")


def test_shards_and_their_index_keep_what_is_their_own(tmp, mount):
    own = {"total_parameters": 5, "total_size": 0, "nested": {"big": 10**30}}
    index = {"metadata": own, "note": [1.5], "weight_map": {"a": ONE, "e": TWO, "b": TWO, "c": TWO}}
    files = {
        ONE: build({"a": b"aaa"}, {"shard": "1", "gone": "x", "both": "old"}),
        TWO: build({"e": b"", "b": b"bb", "c": ("F16", [2], b"cccc")}, {"shard": "2", "two": "y"}),
    }
    point = mount(folder_of(tmp / "in", {**files, INDEX: index}), "--output", tmp / "out")
    edited = {"shard": "1", "both": "new", "two": "y"}
    write(point / "staging/__metadata__.json", json.dumps(edited).encode())
    (point / "staging/c").unlink()
    run("unmount", point)
    assert metadata_of(tmp / "out" / ONE) == {"shard": "1", "both": "new"}
    assert metadata_of(tmp / "out" / TWO) == {"shard": "2", "both": "new", "two": "y"}
    own |= {"total_parameters": 3, "total_size": 5}
    del index["weight_map"]["c"]
    assert json.loads((tmp / "out" / INDEX).read_text()) == index


def test_a_repository_of_the_hub_cache(tmp):
    repository = folder_of(tmp / "models--a--b", {"snapshots/1/model.safetensors": "old"})
    assert tensors(repository) == ["old"]
    folder_of(repository, {"snapshots/2/model.safetensors": "new"})
    assert "snapshots/2" in run("info", repository, code=1).stderr
    write(repository / "refs/main", b"2\r\n")
    assert tensors(repository) == ["new"]
    for broken in (b"", b"3", b"../snapshots/2", b"\xff"):
        write(repository / "refs/main", broken)
        said = run("info", repository, code=1).stderr
        assert "refs/main" in said
        assert "hint:" in said


def test_sft_is_a_file(tmp, mount):
    source = folder_of(tmp, {"ae.sft": "w"}) / "ae.sft"
    point = mount(source, "--output", tmp / "new.sft")
    assert os.listdir(point / "model") == ["ae.sft"]
    assert (point / "model/ae.sft").read_bytes() == source.read_bytes()
    run("unmount", point)
    assert contents(tmp / "new.sft") == contents(source)
    (tmp / "folder.sft").mkdir()
    assert "folder" in run("convert", source, tmp / "folder.sft", "--force", code=1).stderr


def test_files_have_their_source_s_bits(tmp, mount):
    source = folder_of(tmp / "in", {"model.safetensors": "w", "config.json": {}})
    shell("chmod 700 .; chmod 644 model.safetensors; chmod 440 config.json", source)
    point = mount(source, "--output", tmp / "out")
    modes = {"tensors/w": 0o644, "model/model.safetensors": 0o644, "model/config.json": 0o440}
    assert {name: (point / name).stat().st_mode & 0o777 for name in modes} == modes
    with pytest.raises(OSError, match="Read-only"):
        (point / "tensors/w").open("r+b")


def test_those_bits_expose_nothing(tmp, root, mount):
    source = folder_of(tmp / "in", {"model.safetensors": "w", "a": b"a", "private/b": b"b"})
    (source / "c").symlink_to("private/b")
    shell("chmod -R go=rX .; chmod 700 private", source)

    def can_read(path):
        return subprocess.run(["cat", path], user=65534, capture_output=True).returncode == 0

    point = mount(source, "-o", "allow_other")
    names = ["model.safetensors", "a", "private/b", "c"]
    assert [can_read(point / "model" / name) for name in names] == [True, True, False, False]
    source.chmod(0o700)
    point = mount(source, "-o", "allow_other")
    assert not any(can_read(point / "model" / name) for name in names)


@pytest.mark.slow
def test_a_header_over_the_limit_gives_shards(tmp, mount):
    files = {name: build({name: b"x"}, {name: "m" * 51_000_000}) for name in (ONE, TWO)}
    model = mount(folder_of(tmp / "in", files)) / "model"
    assert files_in(model) == [ONE, TWO, INDEX]
    assert json.loads((model / INDEX).read_text())["weight_map"] == {ONE: ONE, TWO: TWO}
    assert contents(model) == contents(tmp / "in")


@pytest.mark.parametrize(
    ("stem", "metadata", "fault"),
    [
        ("model", None, None),
        ("adapter_model", None, "will not look for adapter_model.safetensors.index.json"),
        ("model", {"DCP_SHARDING_INFO": '{"a": {}, "b": {}}'}, 'does not list "c"'),
    ],
)
def test_an_output_that_a_loader_cannot_open_is_refused(tmp, mount, stem, metadata, fault):
    write(tmp / f"in/{stem}.safetensors", build({"a": b"aaaa", "b": b"bbbb"}, metadata))
    point = mount(tmp / "in", "--output", tmp / "out", "--max-shard-size", "4B")
    (point / "staging/a").rename(point / "staging/c")
    said = run("unmount", point, code=int(bool(fault))).stderr
    assert fault in said if fault else "warning" not in said
    assert (tmp / "out").exists() == (not fault)
    if metadata:
        run("convert", tmp / "in", tmp / "allowed", "--rename", "a", "c", "--allow", "mismatch")
        assert contents(tmp / "allowed").keys() == {"b", "c"}


def test_an_export_goes_with_its_data(tmp):
    parts = {"vad.onnx": b"1", "vad.onnx_data": b"2", "voice.onnx": b"3", "voice.onnx.data": b"4"}
    whole = {"model.onnx": b"5", "model.onnx_data": b"6"}
    run("convert", folder_of(tmp / "in", {"model.safetensors": "w"} | parts | whole), tmp / "out")
    assert set(os.listdir(tmp / "out")) == {"model.safetensors", *parts}


def test_a_shard_of_another_model_is_not_replaced(tmp):
    names = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    files = {file: name for name, file in names.items()}
    model = folder_of(tmp / "in", files | {"model.safetensors.index.json": index_of(**names)})
    others = folder_of(tmp / "others", {"b.safetensors": "b", "c.safetensors": "c"})
    command = [model / names["b"], "--force"]
    write(others / "both.safetensors", build({"a": b"a", "b": b"b"}))
    for source, name in [("c", "b"), ("both", "a")]:
        said = run("convert", others / f"{source}.safetensors", *command, code=1).stderr
        assert f'would be wrong on "{name}"' in said
    raw = folder_of(tmp / "raw", {"c": b"c", "c.json": {"dtype": "U8", "shape": [1]}})
    assert 'would be wrong on "b"' in run("pack", raw, *command, code=1).stderr
    run("convert", others / "b.safetensors", *command)


def test_a_save_into_its_source_does_not_copy_itself(tmp):
    model = folder_of(tmp / "in", {"model.safetensors": "w"})
    (model / "out").mkdir()
    safetfs.Checkpoint(model).save(model / "out")
    assert os.listdir(model / "out") == ["model.safetensors"]
