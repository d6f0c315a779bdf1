"""What a loader opens from a folder that it saved, it opens from model/ and from an output."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import run, shell
from transformers import AutoModel, BertConfig, BertModel, BertTokenizer

pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]


def bert(layers=1):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    return BertModel(
        BertConfig(vocab_size=len(WORDS), num_hidden_layers=layers, num_attention_heads=1, **sizes)
    )


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks)


@pytest.fixture
def check(tmp, mount):
    """Compares what `load` gives for `tmp/in` with what it gives for each folder made from that."""

    def check(load, *options, reads_shards=True):
        expected, folders = load(tmp / "in"), []
        assert expected
        outputs = {"out": []} | ({"resharded": ["--max-shard-size=1KB"]} if reads_shards else {})
        for name, more in outputs.items():
            point = mount(tmp / "in", "--output", tmp / name, *options, *more)
            run("commit", point)
            folders += [tmp / name]
        for folder in [point / "model", *folders]:
            torch.testing.assert_close(load(folder), expected, rtol=0, atol=0)

    return check


def flags(variant):
    return [f"--variant={variant}"] if variant else []


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("size", ["1GB", "1KB"])
def test_transformers(tmp, check, variant, size):
    for each in (None, "fp16"):
        bert().save_pretrained(tmp / f"saved-{each}", variant=each, max_shard_size=size)
        (tmp / "in").mkdir(exist_ok=True)
        for path in (tmp / f"saved-{each}").iterdir():
            path.rename(tmp / "in" / path.name)
    check(lambda at: AutoModel.from_pretrained(at, variant=variant).state_dict(), *flags(variant))
    for index in (tmp / "out").glob("*.index.*"):
        assert json.loads(index.read_text()) == json.loads((tmp / "in" / index.name).read_text())


def test_a_pruned_model_runs_from_the_preview_and_after_a_commit_in_place(tmp, mount):
    model, words = bert(layers=2).eval(), torch.tensor([[2, 5, 6, 3]])
    model.save_pretrained(tmp / "in", max_shard_size="1KB")
    del model.encoder.layer[1]
    expected = model(words).last_hidden_state

    point = mount(tmp / "in", "--output", tmp / "in")
    script = (
        "rm staging/encoder.layer.1.*; sed -i '/num_hidden_layers/s/2/1/' companions/config.json"
    )
    shell(script, point)
    for folder in (point / "preview/model", tmp / "in"):
        pruned, report = AutoModel.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(pruned(words).last_hidden_state, expected)
        run("commit", point)


def test_transformers_with_an_index_that_its_config_names(tmp, check):
    bert().save_pretrained(tmp / "in", max_shard_size="1KB")
    name, config = "mine.safetensors.index.json", tmp / "in/config.json"
    (tmp / "in/model.safetensors.index.json").rename(tmp / "in" / name)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_weights": name}))
    check(lambda folder: AutoModel.from_pretrained(folder).state_dict())


@pytest.mark.parametrize("is_old", [False, True])
def test_a_diffusers_model_in_shards_of_a_variant(tmp, check, is_old):
    model = unet()
    model.save_pretrained(tmp / "in", variant="fp16", max_shard_size="10KB")
    if is_old:
        index = tmp / "in/diffusion_pytorch_model.safetensors.index.fp16.json"
        index.rename(tmp / "in/diffusion_pytorch_model.safetensors.fp16.index.json")
    check(lambda folder: type(model).from_pretrained(folder, variant="fp16").state_dict())


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_diffusers_pipeline(tmp, check, variant):
    from diffusers import DDIMScheduler, DiffusionPipeline, LDMPipeline, VQModel

    for each in (None, "fp16"):
        vqvae = VQModel(block_out_channels=[8], norm_num_groups=2, num_vq_embeddings=4)
        pipeline = LDMPipeline(vqvae, unet(), DDIMScheduler())
        pipeline.save_pretrained(tmp / "in", variant=each, max_shard_size="40KB")

    def load(folder):
        loaded = DiffusionPipeline.from_pretrained(folder, variant=variant)
        return {name: loaded.components[name].state_dict() for name in ("unet", "vqvae")}

    check(load, *flags(variant))


@pytest.mark.parametrize("has_base", [False, True])
def test_peft(tmp, check, has_base):
    from peft import LoraConfig, PeftModel, get_peft_model

    base = tmp / ("in" if has_base else "base")
    bert().save_pretrained(base)
    config = {"r": 2, "target_modules": ["query"], "init_lora_weights": False}
    model = get_peft_model(AutoModel.from_pretrained(base), LoraConfig(**config))
    model.add_adapter("second", LoraConfig(**config))
    model.save_pretrained(tmp / "in")

    def load(folder):
        if has_base:
            # transformers finds the adapter by itself.
            return AutoModel.from_pretrained(folder).state_dict()
        loaded = PeftModel.from_pretrained(AutoModel.from_pretrained(base), folder)
        loaded.load_adapter(folder / "second", "second")
        return loaded.state_dict()

    check(load, reads_shards=has_base)


@pytest.mark.parametrize("has_router", [False, True])
def test_sentence_transformers(tmp, check, has_router):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    bert().save_pretrained(tmp / "base")
    BertTokenizer({word: number for number, word in enumerate(WORDS)}).save_pretrained(tmp / "base")

    def route():
        return [modules.Transformer(str(tmp / "base")), modules.Pooling(8), modules.Dense(8, 4)]

    parts = [modules.Router.for_query_document(route(), route())] if has_router else route()
    SentenceTransformer(modules=parts, device="cpu").save(str(tmp / "in"), create_model_card=False)
    # A Dense module reads no shards, and under a router it is a component.
    check(
        lambda at: SentenceTransformer(str(at), device="cpu").state_dict(),
        reads_shards=not has_router,
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint(tmp, check):
    saved = {name: torch.randn(20, 20) for name in "abc"}
    writer = dcp.HuggingFaceStorageWriter(str(tmp / "in"), {"a": 1, "b": 2, "c": 2})
    dcp.save(saved, storage_writer=writer)

    def load(folder):
        loaded = {name: torch.zeros(20, 20) for name in saved}
        dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        return loaded

    check(load)
    run("check", tmp / "in")
