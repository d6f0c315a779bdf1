"""Writing where something is already, or where something else is writing."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetfs
from support import build, index_of, run, write
from support.folders import PIPELINE, UNET, folder_of
from support.remote import FILE, INDEX, write_all
from support.uploads import (
    MARKER,
    failure,
    first,
    is_completion,
    is_part,
    model_at,
    model_files,
    started,
    version_of,
)

pytestmark = pytest.mark.slow

OTHERS = {
    "notes.txt": b"mine",
    "train_config.json": b"{}",
    "checkpoint-5/model.safetensors.txt": b"5",
}


@pytest.mark.parametrize(("old", "new"), [(2, 2), (3, 1), (1, 2), (1, 1)])
def test_force_replaces_the_model_alone_and_never_shows_a_mix(out, tmp, old, new):
    before = model_files(1, old) | OTHERS | {"chat_template.jinja": b"old"}
    out.put(before)
    source = model_at(tmp / "source", 2, new)
    failure(source, out.url, expected=["is not empty", "--force"])
    assert out.files() == before
    assert "chat_template.jinja" in run("convert", source, out.url, "--force").stderr
    after = out.files()
    assert version_of(after) == 2
    assert OTHERS.items() <= after.items()
    assert len(after) == len(model_files(2, new)) + len(OTHERS)
    if out.scheme != "hf":
        assert not [name for name in after if "-of-" in name and name in before]
    run("diff", source, out.url)


def test_shards_take_their_usual_names_again(s3, tmp):
    for version, digits in [(1, 5), (2, 6), (3, 5)]:
        run("convert", model_at(tmp / str(version), version), s3.url, "--force")
        assert f"model-{1:0{digits}}-of-{2:0{digits}}.safetensors" in s3.files()
        assert version_of(s3.files()) == version


def test_the_old_models_files_are_those_of_its_index_or_its_pytorch_files(s3, tmp):
    source = model_at(tmp / "source", 2, shards=1)
    odd = {"part a.safetensors": b"1", INDEX: index_of(a="part a.safetensors", b="notes.txt")}
    for old in [odd, {"pytorch_model.bin": b"1"}]:
        s3.put(old | OTHERS | {"training_args.bin": b"kept"})
        s3.store.client.delete_object(Bucket="models", Key=s3.prefix + FILE)
        run("convert", source, s3.url, "--force")
        assert set(s3.files()) == {*model_files(2, shards=1), *OTHERS, "training_args.bin"}


@pytest.mark.parametrize("other", ["model.fp16.safetensors", "pytorch_model.bin", "tf_model.h5"])
def test_other_weights_never_get_another_config(s3, tmp, other):
    s3.put(before := model_files(1) | {other: b"other"})
    failure(model_at(tmp / "new", 2), s3.url, "--force", expected=[other, "no longer describe"])
    assert s3.files() == before
    said = run("convert", model_at(tmp / "same", 1), s3.url, "--force").stderr
    assert f'stay as they were: "{other}"' in said
    assert s3.files()[other] == b"other"


def test_an_adapter_is_not_left_for_a_loader_to_apply(hf, tmp):
    hf.put({"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"})
    failure(model_at(tmp / "source", 1), hf.url, "--force", expected=["adapter_model.safetensors"])


@pytest.mark.parametrize("index", ["model_index.json", "modular_model_index.json"])
def test_a_pipeline_is_not_left_for_a_loader_to_open(hf, tmp, index):
    hf.put({index: b"{}", "unet/diffusion_pytorch_model.safetensors": b"1"})
    source = model_at(tmp / "source", 1, shards=1)
    for each in [source, source / FILE]:
        failure(each, hf.url, "--force", expected=[f"{index} would stay"])


def test_weights_that_stay_keep_their_files(hf, tmp):
    hf.put(old := {"consolidated.safetensors": b"1", "params.json": b"{}", "tekken.json": b"{}"})
    source = model_at(tmp / "source", 1, shards=1)
    variant = write(tmp / "model.fp16.safetensors", (source / FILE).read_bytes())
    for each in [source, source, variant, variant]:
        run("convert", each, hf.url, "--force")
    assert (old | model_files(1, shards=1)).keys() | {variant.name} == hf.files().keys()
    tuned = variant.rename(tmp / "tuned.safetensors")
    failure(tuned, hf.url, "--force", expected=["loaders would open that model"])


def test_weights_with_no_config_keep_the_one_that_is_there(out, tmp):
    out.put(before := model_files(1))
    source = model_at(tmp / "source", 1, shards=1)
    for name in ["config.json", "tokenizer.json"]:
        (source / name).unlink()
    write(source / "1_Pooling/config.json", b"{}")
    run("convert", source, out.url, "--force")
    assert set(out.files()) == {FILE, "config.json", "tokenizer.json", "1_Pooling/config.json"}
    assert out.files()["config.json"] == before["config.json"]


def test_another_config_outdates_the_files_beside_it(hf, tmp):
    hf.put({"config.json": b"{}", "hf_quant_config.json": b"{}", "added_tokens.json": b"{}"})
    run("convert", model_at(tmp / "source", 1), hf.url, "--force")
    assert set(hf.files()) == set(model_files(1))


def test_a_shard_of_any_name_is_not_replaced_alone(out):
    weights = model_files(1, shards=1)[FILE]
    out.put({"layers-0.safetensors": weights, INDEX: index_of(t0="layers-0.safetensors")})
    file = f"{out.url}/layers-0.safetensors"
    failure(file, file, "--rename", "t0", "z", "--force", expected=["one shard"])


def test_a_change_in_place_removes_only_its_own_weights(hf):
    hf.put(before := model_files(1) | {FILE: model_files(1, shards=1)[FILE].replace(b"t0", b"z0")})
    run("convert", hf.url, hf.url, "--set-metadata", "a=b", "--force")
    assert set(hf.files()) == set(before)


def test_a_trainers_checkpoint_is_no_part_of_the_earlier_model(hf, tmp):
    hf.put({"pytorch_model.bin": b"1", "model.ckpt": b"2", "model.pt": b"3"})
    run("convert", model_at(tmp / "source", 1, shards=1), hf.url, "--force")
    assert {"pytorch_model.bin", "model.ckpt", "model.pt"} - set(hf.files()) == {
        "pytorch_model.bin"
    }


@pytest.mark.parametrize("shards", [1, 2])
def test_a_part_of_a_model_does_not_replace_all_of_it(hf, shards):
    hf.put(before := model_files(1, shards))
    name = min(it for it in before if it.endswith(".safetensors"))
    failure(f"{hf.url}/{name}", hf.url, "--force")
    assert hf.files() == before


def test_a_save_in_place_spares_what_was_added_since_it_was_opened(hf):
    hf.put(model_files(1))
    opened = safetfs.Checkpoint(hf.url)
    hf.put({"chat_template.jinja": b"new"})
    with pytest.raises(OSError, match=r"chat_template\.jinja was replaced"):
        opened.save(hf.url, force=True)


@pytest.mark.filterwarnings("ignore:other weights")
def test_an_output_within_its_source_does_not_copy_itself(out):
    out.put(model_files(1, shards=1))
    for _ in range(2):
        safetfs.Checkpoint(out.url).save(f"{out.url}/copy", force=True)
    assert len(out.files()) == 2 * len(model_files(1, shards=1))


def test_a_tokenizer_that_was_uploaded_first_stays(hf, tmp):
    hf.put({"vocab.txt": b"mine"})
    (model_at(tmp / "source", 1) / "tokenizer.json").unlink()
    for _ in range(2):
        run("convert", tmp / "source", hf.url, "--force")
    assert hf.files()["vocab.txt"] == b"mine"


def test_a_file_can_be_its_own_output(out, tmp):
    out.put({"m.safetensors": model_files(1, shards=1, mebibytes=11)[FILE]})
    file = f"{out.url}/m.safetensors"
    failure(file, file, "--rename", "^", "x", expected=["already exists", "--force"])
    opened = safetfs.Checkpoint(file)
    opened.load("np")
    run("convert", file, file, "--rename", "^", "x", "--force")
    after = out.files()
    assert sorted(safetensors.numpy.load(after["m.safetensors"])) == ["xt0", "xu0"]
    with pytest.raises(OSError, match="replaced after it was opened"):
        opened.drop("u0").save(file, force=True)
    assert out.files() == after


def test_a_folder_can_be_its_own_output_only_on_the_hub(out):
    out.put(before := model_files(1) | OTHERS)
    words = [out.url, out.url, "--rename", "^t0", "t7", "--force"]
    if out.scheme != "hf":
        failure(*words, expected=["holds the source", "new folder"])
        failure(f"{out.url}/{INDEX}", *words[1:], expected=["holds the source"])
        assert out.files() == before
        run("convert", out.url, f"{out.url}/inside")
        return
    run("convert", *words)
    assert set(out.files()) == set(before)
    assert sorted(json.loads(out.files()[INDEX])["weight_map"]) == ["t1", "t7"]


def test_an_operand_is_not_replaced(s3, tmp):
    weights = safetensors.numpy.save({"w": np.ones(4, "f4")})
    s3.put({FILE: weights})
    write_all(tmp, {FILE: weights})
    file = f"{s3.url}/{FILE}"
    failure(tmp / FILE, file, "--blend", file, "--force", expected=["mixes in"])


@pytest.mark.parametrize("name", ["", f"/{FILE}"])
@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_writer_that_is_overtaken_changes_nothing(out, tmp, name, force):
    if force:
        out.put(model_files(1, shards=1) if not name else {FILE: b"old"})
    slow, fast = model_at(tmp / "slow", 2, mebibytes=1), model_at(tmp / "fast", 3, shards=3)
    theirs = {}

    def overtake(_):
        run("convert", fast, out.url + name, *force)
        theirs.update(out.files())

    out.storage.intercept = first(1, is_part, overtake)
    failure(slow, out.url + name, *force, expected=["something else has changed it"])
    assert theirs
    assert out.files() == theirs
    assert out.unfinished() == []


def test_the_store_itself_refuses_a_change_at_the_last_moment(in_bucket, tmp):
    source = model_at(tmp / "source", 1)
    for number, force in enumerate([[], ["--force"]]):
        theirs = {FILE: f"theirs {number}".encode()}
        in_bucket.server.intercept = first(1, is_completion, lambda _, it=theirs: in_bucket.put(it))
        failure(source, f"{in_bucket.url}/{FILE}", *force, expected=["something else"])
        assert in_bucket.files() == theirs


def test_files_of_no_model_may_change_meanwhile(in_bucket, tmp):
    in_bucket.server.intercept = first(1, is_part, lambda _: in_bucket.put(OTHERS))
    run("convert", model_at(tmp / "source", 1, mebibytes=1), in_bucket.url)
    assert version_of(in_bucket.files()) == 1


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_writers_that_start_together_leave_one_whole_model(out, tmp, force):
    if force:
        out.put(model_files(9))
    sources = {version: model_at(tmp / str(version), version, version) for version in [1, 2, 3]}
    writers = {version: started(it, out.url, *force) for version, it in sources.items()}
    said = {version: it.communicate()[1] for version, it in writers.items()}
    winners = [version for version, it in writers.items() if it.returncode == 0]
    assert version_of(out.files()) in winners, said
    assert force or len(winners) == 1
    assert MARKER not in out.files()
    assert out.unfinished() == []


def test_a_pipelines_tokenizer_is_replaced_whole(hf, tmp):
    index = {"unet": ["diffusers", "U"], "tokenizer": ["transformers", "T"]}
    for name in ["tokenizer.json", "vocab.json"]:
        files = {"model_index.json": index, UNET: "w", f"tokenizer/{name}": {}}
        files["tokenizer/tokenizer_config.json"] = {}
        run("convert", folder_of(tmp / name, files), hf.url, "--force")
    assert set(hf.files()) == set(files)


def sharded_pipeline(digits):
    """`digits` has how many digits number the shards of each of its two components."""
    files = {"model_index.json": json.dumps(PIPELINE).encode()}
    for stem, width in zip(["unet/diffusion_pytorch_model", "text/model"], digits, strict=True):
        homes = {f"t{n}": f"{stem}-{n:0{width}}-of-{2:0{width}}.safetensors" for n in [1, 2]}
        files |= {home: build({name: b"1"}) for name, home in homes.items()}
        names = {name: home.partition("/")[2] for name, home in homes.items()}
        files[f"{stem}.safetensors.index.json"] = index_of(**names)
    return files


def test_a_pipelines_shards_never_take_the_names_of_old_ones(s3, tmp):
    s3.put(before := sharded_pipeline(digits=[5, 6]))
    source = folder_of(tmp / "source", sharded_pipeline(digits=[5, 5]))
    failure(source, s3.url, "--force", expected=["would take the names of old ones"])
    assert s3.files() == before


def test_a_pipeline_is_not_read_while_a_component_is_being_replaced(s3):
    s3.put(sharded_pipeline(digits=[5, 5]))
    run("info", s3.url)
    s3.put({f"unet/{MARKER}": b"{}"})
    assert "an upload is changing it" in run("info", s3.url, code=1).stderr


def test_a_chat_template_alone_does_not_replace_a_tokenizer(hf, tmp):
    hf.put(model_files(1))
    source = model_at(tmp / "source", 1)
    (source / "tokenizer.json").rename(source / "chat_template.jinja")
    run("convert", source, hf.url, "--force")
    assert set(hf.files()) == {*model_files(1), "chat_template.jinja"}


def test_weights_have_to_fit_the_config_that_stays(hf, tmp):
    config = {"model_type": "llama", "num_hidden_layers": 1}
    weights = {"model.layers.0.mlp.up_proj.weight": np.ones((2, 2), "f4")}
    source = folder_of(tmp / "source", {FILE: safetensors.numpy.save(weights)})
    quantized = {"quantization_config": {"quant_method": "fp8"}}
    wider = {"intermediate_size": 3}
    for more in [{"num_hidden_layers": 2}, quantized, {"model_type": "gpt2"}, wider]:
        hf.put(before := {"config.json": json.dumps(config | more).encode(), FILE: b"old"})
        failure(source, hf.url, "--force", expected=["the config that is there"])
        assert hf.files() == before
    hf.put({"config.json": json.dumps(config).encode()})
    run("convert", source, hf.url, "--force")


def test_a_vision_tower_has_its_own_width(hf, tmp):
    rows = {"language_model.layers.0.mlp.gate_up_proj": 6, "visual.blocks.0.mlp.up_proj": 2}
    weights = {f"model.{name}.weight": np.ones((it, 2), "f4") for name, it in rows.items()}
    config = {"model_type": "new", "text_config": {"intermediate_size": 3}}
    hf.put({"config.json": json.dumps(config).encode(), FILE: b"old"})
    source = folder_of(tmp / "source", {FILE: safetensors.numpy.save(weights)})
    run("convert", source, hf.url, "--force")
    assert hf.files()[FILE] == (source / FILE).read_bytes()


def test_like_does_not_replace_the_config_of_its_source(hf, tmp):
    hf.put(model_files(1))
    words = [hf.url, hf.url, "--like", model_at(tmp / "other", 2), "--force"]
    failure(*words, expected=["--like would replace"])


TEMPLATES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/a.jinja"]
JINJA, LEGACY, FURTHER = TEMPLATES
SETTINGS, PROCESSOR = "tokenizer_config.json", "processor_config.json"


def with_old_and_new_template(hf, tmp, old, new):
    hf.put(model_files(1, shards=1) | {old: b'{"chat_template": "old"}'})
    return folder_of(tmp / "source", {FILE: "t0", new: {"chat_template": "new"}})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((old, SETTINGS) for old in TEMPLATES),
        *((old, LEGACY) for old in [JINJA, FURTHER, SETTINGS]),
        (LEGACY, JINJA),
        (PROCESSOR, JINJA),
        (SETTINGS, FURTHER),
    ],
)
def test_no_old_template_stays_beside_a_changed_one(hf, tmp, old, new):
    source = with_old_and_new_template(hf, tmp, old, new)
    before = hf.files()
    said = run("convert", source, hf.url, "--force", code=1).stderr
    assert f"{old} has a chat template" in said
    assert hf.files() == before
    if "remove it first" in said:
        (hf.branch / old).unlink()
    if "a file of that name" in said:
        folder_of(source, {old: {"chat_template": "new"}})
    else:
        assert f"in the source as {JINJA}" in said
        folder_of(source, {JINJA: b"new"})
    run("convert", source, hf.url, "--force")
    after = hf.files()
    assert b"new" in after[JINJA]
    assert not any(b'"old"' in it for name, it in after.items() if name not in [SETTINGS, FURTHER])
    assert (FURTHER in after) == (new == FURTHER or (old, new) == (FURTHER, SETTINGS))


@pytest.mark.parametrize("old", [[JINJA], [JINJA, FURTHER]])
def test_the_cure_keeps_each_named_template(hf, tmp, old):
    hf.put(model_files(1, shards=1) | dict.fromkeys(old, b"old"))
    named = [{"name": name, "template": name} for name in ["default", "a"]]
    source = folder_of(tmp / "source", {FILE: "t0", SETTINGS: {"chat_template": named}})
    failure(source, hf.url, "--force", expected=[JINJA, "additional_chat_templates/NAME.jinja"])
    run("convert", folder_of(source, {JINJA: b"default", FURTHER: b"a"}), hf.url, "--force")
    assert [hf.files()[it] for it in [JINJA, FURTHER]] == [b"default", b"a"]


def test_the_same_template_may_stay_in_another_file(hf, tmp):
    hf.put(model_files(1, shards=1) | {JINJA: b"same"})
    source = folder_of(tmp / "source", {FILE: "t0", LEGACY: {"chat_template": "same"}})
    run("convert", source, hf.url, "--force")
    (hf.branch / LEGACY).unlink()
    hf.put({FURTHER: b"same"})
    failure(source, hf.url, "--force", expected=[FURTHER])


def test_a_further_template_does_not_hide_the_default_one(hf, tmp):
    hf.put(model_files(1, shards=1) | {SETTINGS: b'{"chat_template": "same"}'})
    source = folder_of(tmp / "source", {FILE: "t0", FURTHER: b"same"})
    failure(source, hf.url, "--force", expected=[SETTINGS, JINJA])


@pytest.mark.parametrize(("old", "new"), [(JINJA, FURTHER), (FURTHER, JINJA), (SETTINGS, JINJA)])
def test_templates_that_loaders_read_rightly_together(hf, tmp, old, new):
    run("convert", with_old_and_new_template(hf, tmp, old, new), hf.url, "--force")
    assert {old, new} <= set(hf.files())


def test_a_whole_tokenizer_replaces_its_templates_but_not_a_processors(hf, tmp):
    source = with_old_and_new_template(hf, tmp, LEGACY, SETTINGS)
    run("convert", folder_of(source, {"tokenizer.json": {}}), hf.url, "--force")
    assert LEGACY not in hf.files()
    hf.put({PROCESSOR: b'{"chat_template": "old"}'})
    failure(folder_of(source, {JINJA: b"newer"}), hf.url, "--force", expected=[PROCESSOR])


def test_a_stray_vocabulary_removes_no_tokenizer(hf, tmp):
    hf.put(before := model_files(1, shards=1))
    run("convert", folder_of(tmp / "source", {FILE: "t0", "vocab.txt": b"a"}), hf.url, "--force")
    assert set(hf.files()) == {*before, "vocab.txt"}


@pytest.mark.parametrize(
    "files",
    [
        {SETTINGS: {"chat_template": "a", "model_max_length": 9}},
        {SETTINGS: {"model_max_length": 9}},
        {"chat_template.jinja": b'{"chat_template": "a"}'},
    ],
)
def test_templates_stay_if_none_changes(hf, tmp, files):
    texts = dict.fromkeys([*TEMPLATES, SETTINGS], b'{"chat_template": "a"}')
    hf.put(before := model_files(1, shards=1) | texts)
    run("convert", folder_of(tmp / "source", {FILE: "t0"} | files), hf.url, "--force")
    assert set(hf.files()) == set(before)
