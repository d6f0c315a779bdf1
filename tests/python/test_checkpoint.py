"""`Checkpoint`, and how objects look in a notebook."""

import html.parser
import json
import os
import shutil
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import safetfs
import safetfs.numpy
import torch
from support import (
    EXAMPLE,
    QUANTIZED,
    build,
    bytes_read,
    contents,
    metadata_of,
    python,
    run,
    write,
)
from support.in_place import OLD, ONE, TWO, identities, loaded, model
from support.strace import killed

TINY = safetensors.torch.load_file(EXAMPLE)
GRID = np.arange(24, dtype="f4").reshape(4, 6)


def test_it_is_a_mapping():
    tiny = safetfs.Checkpoint(EXAMPLE)
    assert (len(tiny), set(tiny), tiny.metadata) == (len(TINY), set(TINY), {"format": "pt"})
    assert ("step" in tiny, "steps" in tiny, 0 in tiny, tiny.get("x", 1)) == (True, False, False, 1)
    assert tiny.nbytes == sum(each.nbytes for each in TINY.values())
    assert tiny._ipython_key_completions_() == list(tiny)
    for kind in (KeyError, safetfs.SafetensorError):
        with pytest.raises(kind, match=r'\nhint: did you mean "embed\.weight"'):
            tiny["embedding.weight"]
    with pytest.raises(TypeError):
        tiny["step"] = GRID


@pytest.mark.linux
def test_tensors_are_read_only_when_converted(tmp):
    large = np.arange(4_000_000, dtype="f4").reshape(2000, 2000)
    source = write(tmp / "m", safetensors.numpy.save({"w": large}))
    safetfs.Checkpoint(source)["w"][0].torch()
    before = bytes_read()
    whole = safetfs.Checkpoint(source).cast("f16").rename("w", "v")["v"]
    part = whole[5:9][:, ::-2]
    assert (part.shape, part.dtype, part.nbytes, part.ndim, len(part)) == (
        (4, 1000),
        "F16",
        8000,
        2,
        4,
    )
    expected = large[5:9, ::-2].astype("f2")
    for found in (part.numpy(), np.asarray(part), np.from_dlpack(part), part.torch().numpy()):
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    assert torch.from_dlpack(part).tolist() == expected.tolist()
    assert np.asarray(part, "f8").dtype == np.float64
    assert whole[[1, 0], 3].numpy().tolist() == large[[1, 0], 3].astype("f2").tolist()
    assert bytes_read() - before < large.nbytes / 10


def test_edits_are_those_of_convert(tmp):
    tiny = safetfs.Checkpoint(EXAMPLE)
    edited = (
        tiny.select("layers.*", ["embed.*"])
        .drop("*.bias")
        .rename(r"^layers\.(\d)", r"h\1")
        .cast(torch.float16, exclude="embed*")
        .with_metadata({"license": "mit", "format": None})
    )
    edited.save(tmp / "a.safetensors")
    words = ["--select=layers.*", "--select=embed.*", "--drop=*.bias", "--rename", r"^layers\.(\d)"]
    words += ["h$1", "--cast=f16", "--except=embed*", "--set-metadata=license=mit"]
    run("convert", EXAMPLE, tmp / "b.safetensors", *words, "--unset-metadata=format")
    assert (tmp / "a.safetensors").read_bytes() == (tmp / "b.safetensors").read_bytes()
    assert set(tiny) == set(TINY)
    state, saved = edited.load("pt"), safetensors.torch.load_file(tmp / "a.safetensors")
    assert isinstance(state, safetfs.StateDict)
    assert (state.keys(), state.metadata) == (saved.keys(), {"license": "mit"})
    assert all(torch.equal(state[name], saved[name]) for name in saved)


def test_mistakes_are_raised_by_the_call_that_makes_them():
    tiny = safetfs.Checkpoint(EXAMPLE)
    for call in [
        lambda: tiny.select("stp"),
        lambda: tiny.rename(".+", "x"),
        lambda: tiny.cast("int8"),
        lambda: tiny.assign({"__metadata__": GRID}),
    ]:
        with pytest.raises(safetfs.SafetensorError):
            call()
    with pytest.raises(TypeError, match="only strings"):
        tiny.with_metadata({"epoch": 3})
    with pytest.raises(ValueError, match="no pattern"):
        tiny.select([])
    assert tiny.cast("f16", only=[])["embed.weight"].dtype == "F32"


def test_assign(tmp):
    tiny, array = safetfs.Checkpoint(EXAMPLE), GRID.copy()
    given = {
        "step": array.T,
        "half": tiny["embed.weight"][:, :4],
        "t": torch.tensor(GRID).bfloat16(),
    }
    edited = safetfs.Checkpoint().assign(tiny).assign(given)
    array[:] = 0
    edited.save(tmp / "out.safetensors")
    expected = TINY | {"step": torch.tensor(GRID.T), "half": TINY["embed.weight"][:, :4]}
    found = safetensors.torch.load_file(tmp / "out.safetensors")
    assert found.keys() == {*expected, "t"}
    assert all(
        torch.equal(found[name], each) for name, each in (expected | {"t": given["t"]}).items()
    )
    assert edited["t"].numpy().dtype == ml_dtypes.bfloat16


def test_saving_follows_the_rules_of_an_output(tmp):
    tiny, out = safetfs.Checkpoint(EXAMPLE), write(tmp / "out.safetensors", b"precious")
    with pytest.raises(safetfs.SafetensorError, match="already exists"):
        tiny.save(out)
    tiny.save(out, force=True)
    tiny.save(tmp / "shards", max_shard_size=500)
    assert contents(out) == contents(tmp / "shards") == contents(EXAMPLE)
    assert len(os.listdir(tmp / "shards")) > 2
    too_large = tiny.assign({"w": np.full(1, 1e9)}).cast("f16")
    with pytest.raises(safetfs.SafetensorError, match='"w" would become infinite'):
        too_large.save(out, force=True)
    assert contents(out) == contents(EXAMPLE)
    too_large.save(out, force=True, allow="non-finite")
    assert safetensors.torch.load_file(out)["w"].tolist() == [np.inf]


def test_saving_in_place(tmp):
    folder = model(tmp / "in")
    before, opened = identities(folder), safetfs.Checkpoint(folder)
    opened.assign({"c": opened["a"]}).save(folder)
    assert loaded(folder) == OLD | {"c": OLD["a"]}
    assert (identities(folder)[ONE] == before[ONE], identities(folder)[TWO] == before[TWO]) == (
        True,
        False,
    )
    assert opened["c"].numpy().tobytes() == OLD["c"]
    with pytest.raises(OSError, match="replaced after it was opened"):
        opened.drop("a").save(folder)
    assert loaded(folder) == OLD | {"c": OLD["a"]}


@pytest.mark.linux
def test_a_script_that_was_killed_while_saving_does_not_edit_twice(tmp):
    folder = model(tmp / "in")
    killed("convert", folder, folder, "--rename", "^", "x", at=7, call="rename")
    with pytest.raises(safetfs.SafetensorError, match="safetfs recover"):
        safetfs.Checkpoint(folder).rename("^", "x").save(folder)
    run("recover", folder)
    assert loaded(folder) == {f"x{name}": data for name, data in OLD.items()}
    assert not list(folder.glob(".safetfs*"))


def test_weights_are_never_saved_with_the_config_of_a_later_version(tmp):
    write(tmp / "in/config.json", b'{"dtype": "float32"}')
    shutil.copy(EXAMPLE, tmp / "in/model.safetensors")
    opened = safetfs.Checkpoint(tmp / "in")
    run("convert", tmp / "in", tmp / "in", "--cast", "bf16")
    opened.save(tmp / "out")
    assert json.loads((tmp / "out/config.json").read_text()) == {"dtype": "float32"}
    assert contents(tmp / "out") == contents(EXAMPLE)


def test_one_file_may_not_leave_its_config_outdated(tmp):
    write(tmp / "in/config.json", b'{"dtype": "float32"}')
    file = shutil.copy(EXAMPLE, tmp / "in/model.safetensors")
    cast = safetfs.Checkpoint(tmp / "in").cast("bf16")
    with pytest.raises(safetfs.SafetensorError, match=r"config\.json would stay"):
        cast.save(file)
    assert contents(file) == contents(EXAMPLE)
    cast.save(file, allow="mismatch")
    assert contents(file)["embed.weight"][0] == "BF16"


def test_one_file_is_not_dequantized_under_its_old_config(tmp):
    folder = shutil.copytree(QUANTIZED / "gptq-4bit", tmp / "m")
    with pytest.raises(safetfs.SafetensorError, match=r"config\.json would stay"):
        safetfs.Checkpoint(folder).dequantize("f16").save(folder / "model.safetensors")


def test_a_blend_takes_the_variant_from_each_that_has_it(tmp):
    files = {"a/model.fp16": 1, "b/model": 100, "b/model.fp16": 2, "c/model": 6}
    for name, value in files.items():
        tensors = {"w": np.full(2, value, "f4")}
        write(tmp / f"{name}.safetensors", safetfs.numpy.save(tensors))
    model = safetfs.Checkpoint(tmp / "a", variant="fp16").select("w")
    assert model.blend([tmp / "b", tmp / "c"])["w"].numpy().tolist() == [3, 3]


def test_companions_go_with_it(tmp):
    write(tmp / "in/config.json", b'{"dtype": "float32"}')
    shutil.copy(EXAMPLE, tmp / "in/model.safetensors")
    safetfs.Checkpoint(tmp / "in").cast("bf16").save(tmp / "out")
    assert json.loads((tmp / "out/config.json").read_text()) == {"dtype": "bfloat16"}
    assert metadata_of(tmp / "out/model.safetensors") == {"format": "pt"}


@pytest.mark.linux
def test_ctrl_c_in_the_last_steps_of_a_save_does_not_lead_to_a_second_edit(tmp):
    file = write(tmp / "m.safetensors", build(OLD))
    script = (
        "import sys, safetfs as s; s.Checkpoint(sys.argv[1]).rename('^', 'x').save(sys.argv[1])"
    )
    tracer = ["strace", "-o", tmp / "log", "-e", "inject=rename,renameat,renameat2:signal=INT"]
    command = [*tracer, sys.executable, "-B", "-c", script, file]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert said.endswith("KeyboardInterrupt\nThe checkpoint was saved before this.\n")
    # A scheduler may start it again any number of times.
    for _ in range(2):
        with pytest.raises(safetfs.SafetensorError, match="already changed"):
            safetfs.Checkpoint(file).rename("^", "x").save(file)
    assert set(contents(file)) == {f"x{name}" for name in OLD}


@pytest.mark.linux
def test_saving_streams(tmp):
    source = write(tmp / "m", build({"w": ("F32", [50_000_000], bytes(200_000_000))}))
    script = """
        import sys, safetfs
        safetfs.Checkpoint(sys.argv[1]).cast("f64").save(sys.argv[2])
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(python(script, source, tmp / "out.safetensors")) < 64_000


def test_reprs_are_short(tmp):
    source = write(tmp / "m", build({f"{number}" * 500: b"abc" for number in range(1, 2000)}))
    many, file = safetfs.Checkpoint(source), safetfs.safe_open(source, "np")
    assert repr(many) == "<safetfs.Checkpoint: 1999 tensors, 6.0 kB>"
    assert repr(many["1" * 500]) == "<safetfs.LazyTensor U8 [3]>"
    assert repr(file) == "<safetfs.safe_open for numpy: 1999 tensors, 6.0 kB>"
    assert repr(file.get_slice("1" * 500)) == "<safetfs.Slice U8 [3]>"
    for each in (many.load("np"), safetfs.load_state_dict(source, "np"), many.items()):
        assert len(repr(each)) < 400
    assert len(many._repr_html_()) < 20_000
    with file:
        pass
    assert "closed" in repr(file)


def test_names_stay_text_in_html(tmp):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=y>', "a&amp;b", "$x$"]
    tags, texts = set(), []

    class Parser(html.parser.HTMLParser):
        def handle_starttag(self, tag, _):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    source = write(tmp / "m", build(dict.fromkeys(names, b"x")))
    Parser().feed(safetfs.Checkpoint(source)._repr_html_())
    assert tags == {"table", "caption", "thead", "tbody", "tr", "th", "td", "code"}
    assert set(names) <= set(texts)


def test_a_tensor_as_an_array_and_as_bytes(mount):
    rows = safetfs.read(mount(EXAMPLE) / "as/bf16/slices/embed.weight/0:4")
    expected = TINY["embed.weight"][:4].numpy().astype(ml_dtypes.bfloat16)
    assert (rows.numpy().dtype, rows.numpy().tolist()) == (expected.dtype, expected.tolist())
    assert (np.asarray(rows).dtype, np.asarray(rows).tolist()) == (
        expected.dtype,
        expected.tolist(),
    )
    assert bytes(rows) == np.frombuffer(rows, "u1").tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("index", "reason"),
    [("99", "out of range"), ("[0]", "without brackets"), ("0,0,0", "too many")],
)
def test_read_says_what_is_wrong_with_a_slice(mount, index, reason):
    with pytest.raises(FileNotFoundError, match=reason):
        safetfs.read(mount(EXAMPLE) / "as/f16/slices/embed.weight" / index)


def test_lora_and_blend(tmp):
    random = np.random.default_rng(0)
    base, other, up, down = (
        random.normal(size=shape) for shape in [(5, 7), (5, 7), (5, 2), (2, 7)]
    )
    factors = {"base_model.model.q.lora_A.weight": down, "base_model.model.q.lora_B.weight": up}
    adapter = safetfs.Checkpoint().assign(factors)
    adapter.save(tmp / "adapter_model.safetensors")
    (tmp / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    model, other_model = (safetfs.Checkpoint().assign({"q.weight": each}) for each in [base, other])
    other_model.save(tmp / "other.safetensors")

    def check(edited, expected):
        np.testing.assert_allclose(edited["q.weight"][1:, ::2].numpy(), expected[1:, ::2], 1e-12)

    check(model.lora(tmp), base + 3 * up @ down)
    check(model.lora(safetfs.Checkpoint(tmp), weight=-0.5), base - 1.5 * up @ down)
    check(model.lora(adapter, alpha=4), base + 2 * up @ down)
    check(model.lora(tmp, only=[]), base)
    check(model.blend(tmp / "other.safetensors"), (base + other) / 2)
    check(model.blend([other_model, model], weights=[0.3, 0.2]), 0.7 * base + 0.3 * other)
    check(model.blend(other_model, 0.25, exclude="q.*"), base)
    with pytest.raises(ValueError, match="1 checkpoints and 2 weights"):
        model.blend([other_model], [1, 2])
    with pytest.raises(ValueError, match="finite"):
        model.lora(tmp, float("nan"))
    with pytest.raises(safetfs.SafetensorError, match="which an edit mixes in"):
        model.blend(tmp / "other.safetensors").save(tmp / "other.safetensors", force=True)


def test_a_cast_leaves_quantized_weights_and_their_scales():
    source = QUANTIZED / "fp8-block-ragged"
    stored = safetensors.torch.load_file(source / "model.safetensors")
    scales = [name for name in stored if name.endswith("weight_scale_inv")]
    assert {stored[name].dtype for name in scales} == {torch.float32}
    with warnings.catch_warnings(action="error"):
        cast = safetfs.load_state_dict(source, dtype="bf16")
        for name in [*scales, *(each.removesuffix("_scale_inv") for each in scales)]:
            torch.testing.assert_close(cast[name], stored[name], rtol=0, atol=0)
        safetfs.load_state_dict(source, dtype="f32")
        plain = safetfs.Checkpoint(source).dequantize("f32").load()
    expected = safetensors.torch.load_file(f"{source}.expected.safetensors")
    torch.testing.assert_close(dict(plain), expected, rtol=0, atol=0)
