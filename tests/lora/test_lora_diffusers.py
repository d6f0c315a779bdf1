"""`--lora` with the keys of diffusers and kohya, against `load_lora_weights` and `fuse_lora`."""

import copy
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import run
from support.folders import refused
from support.lora import assert_merged, tensors_of, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "out_proj"]
IN_ATTENTION = r"(.*\.(to_[qkv]|to_out\.0|[qkv]_proj|out_proj))"
IN_BLOCKS = r"(unet\.(down|mid|up)_block|text_encoder.*\.layers\.).*"


def make_pipeline(is_xl):
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    sizes = {"hidden_size": 8, "intermediate_size": 12, "projection_dim": 8, "vocab_size": 9}
    text = CLIPTextConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, bos_token_id=0, eos_token_id=1
    )
    parts = {
        "vae": diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2),
        "text_encoder": CLIPTextModel(text),
        "tokenizer": None,
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    }
    unet = {"norm_num_groups": 2, "attention_head_dim": 2, "cross_attention_dim": 8}
    if is_xl:
        # The blocks are SDXL's own, since the SGM names count through them.
        parts["unet"] = diffusers.UNet2DConditionModel(
            **unet,
            block_out_channels=[4, 8, 12],
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            use_linear_projection=True,
        )
        second = {"text_encoder_2": CLIPTextModelWithProjection(text), "tokenizer_2": None}
        return diffusers.StableDiffusionXLPipeline(**parts, **second)
    parts["unet"] = diffusers.UNet2DConditionModel(
        **unet,
        block_out_channels=[4, 8],
        layers_per_block=1,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
    )
    unchecked = {"safety_checker": None, "feature_extractor": None}
    return diffusers.StableDiffusionPipeline(**parts, **unchecked, requires_safety_checker=False)


def models_of(pipeline):
    parts = pipeline.components.items()
    return {name: part for name, part in parts if isinstance(part, torch.nn.Module)}


def released(name):
    """A name as in released models, whose text encoders have a level that transformers dropped."""
    return re.sub(r"^(text_encoder\.)(?!text_model\.)", r"\1text_model.", name)


class Base:
    """A tiny pipeline, saved with the names of a released one."""

    def __init__(self, folder, is_xl):
        torch.manual_seed(0)
        self.folder, self.pipeline = folder, make_pipeline(is_xl)
        self.pipeline.save_pretrained(folder)
        self.tensors = {released(name): each.clone() for name, each in tensors_of(folder).items()}
        encoder = part_of(self.tensors, "text_encoder")
        save_file(encoder, folder / "text_encoder/model.safetensors", {"format": "pt"})

    def fused(self, adapter, scale=1.0):
        pipeline = copy.deepcopy(self.pipeline)
        pipeline.load_lora_weights(str(adapter))
        pipeline.fuse_lora(lora_scale=scale)
        pipeline.unload_lora_weights()
        return {
            released(f"{component}.{name}"): tensor
            for component, model in models_of(pipeline).items()
            for name, tensor in model.state_dict().items()
        }

    def check(self, tmp, adapter, scale=None):
        weight = [] if scale is None else ["--weight", scale]
        said = run("convert", self.folder, tmp / "out", "--lora", adapter, *weight).stderr
        assert_merged(tensors_of(tmp / "out"), self.fused(adapter, scale or 1.0), self.tensors)
        assert "warning" not in said

    def factors(self, pattern, ranks=(2,)):
        """The name and two random factors of each linear or convolutional layer that matches."""
        weights = {name.removesuffix(".weight"): each for name, each in self.tensors.items()}
        names = [name for name in sorted(weights) if re.fullmatch(pattern, name)]
        for number, name in enumerate(name for name in names if weights[name].ndim > 1):
            (rows, *rest), rank = weights[name].shape, ranks[number % len(ranks)]
            up = torch.randn(rows, rank, *[1] * (len(rest) - 1))
            yield name, torch.randn(rank, *rest) / 4, up / 4


def part_of(tensors, component):
    prefix = f"{component}."
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    return Base(tmp_path_factory.mktemp("sd"), is_xl=False)


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    return Base(tmp_path_factory.mktemp("sdxl"), is_xl=True)


def trained(base, folder, has_metadata=False, is_safe=True, parts="unet|text_encoder.*", **options):
    """Saves an adapter as the training scripts of diffusers do."""
    from peft import LoraConfig, get_peft_model_state_dict

    arguments = {}
    for name, model in models_of(copy.deepcopy(base.pipeline)).items():
        if re.fullmatch(parts, name):
            targets = [*ATTENTION, "proj_in", "conv1"] if name == "unet" else [*PROJECTIONS, "fc1"]
            config = LoraConfig(r=2, lora_alpha=5, target_modules=targets, **options)
            model.add_adapter(config)
            train(model)
            arguments[f"{name}_lora_layers"] = get_peft_model_state_dict(model)
            if has_metadata:
                arguments[f"{name}_lora_adapter_metadata"] = config.to_dict()
    base.pipeline.save_lora_weights(folder, safe_serialization=is_safe, **arguments)
    return folder


RANKS = {"rank_pattern": {"to_k": 3, "fc1": 1}}
SAVED = {
    "no metadata": {},
    "no metadata and several ranks": RANKS,
    "bin": {"is_safe": False},
    "metadata": {"has_metadata": True},
    "rslora with patterns": RANKS
    | {"has_metadata": True, "use_rslora": True, "alpha_pattern": {"attn2.to_v": 1, "q_proj": 9}},
    # diffusers does not load the magnitudes of a text encoder.
    "dora": {"has_metadata": True, "use_dora": True, "parts": "unet"},
}


@pytest.mark.parametrize("options", SAVED.values(), ids=SAVED)
def test_save_lora_weights(tmp, sd, options):
    sd.check(tmp, trained(sd, tmp / "adapter", **options))


def test_two_text_encoders_and_a_weight(tmp, sdxl):
    adapter = trained(sdxl, tmp / "adapter", has_metadata=True)
    sdxl.check(tmp, adapter / "pytorch_lora_weights.safetensors", scale=-0.6)


def test_save_lora_adapter_of_one_model(tmp, sd):
    from peft import LoraConfig

    unet = copy.deepcopy(sd.pipeline.unet)
    unet.add_adapter(LoraConfig(r=2, lora_alpha=5, target_modules=ATTENTION))
    train(unet)
    unet.save_lora_adapter(tmp / "adapter")
    run("convert", sd.folder / "unet", tmp / "out", "--lora", tmp / "adapter")
    unet.fuse_lora()
    unet.unload_lora()
    assert_merged(tensors_of(tmp / "out"), unet.state_dict(), part_of(sd.tensors, "unet"))


def with_layers(name, side):
    return f"{name}.{'lora' if name.startswith('unet') else 'lora_linear_layer'}.{side}.weight"


def with_processors(name, side):
    name = re.sub(r"to_(q|k|v|out)(\.0)?$", r"processor.to_\1_lora", name)
    return re.sub(r"(q|k|v|out)_proj$", r"to_\1_lora", name) + f".{side}.weight"


@pytest.mark.parametrize("key", [with_layers, with_processors])
def test_older_keys(tmp, sd, key):
    tensors = {}
    for name, down, up in sd.factors(f"(?!vae){IN_ATTENTION}"):
        tensors |= {key(name, "down"): down, key(name, "up"): up}
    save_file(tensors, tmp / "old.safetensors")
    sd.check(tmp, tmp / "old.safetensors", scale=0.5)


@pytest.mark.parametrize("style", ["diffusers", "kohya"])
def test_each_layer_has_its_own_alpha(tmp, sd, style):
    # diffusers passes over some of these alphas, so it gets them multiplied in.
    ours, theirs = {}, {}
    for number, (name, down, up) in enumerate(sd.factors(f"unet{IN_ATTENTION}")):
        alpha, sides = torch.tensor(1.0 + number % 3), ("A", "B")
        theirs |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up * alpha / 2}
        if style == "kohya":
            name, sides = "lora_" + name.replace(".", "_"), ("down", "up")
        ours |= {f"{name}.lora_{sides[0]}.weight": down, f"{name}.lora_{sides[1]}.weight": up}
        ours[f"{name}.alpha"] = alpha
    save_file(ours, tmp / "ours.safetensors")
    save_file(theirs, tmp / "theirs.safetensors")
    run("convert", sd.folder, tmp / "out", "--lora", tmp / "ours.safetensors")
    assert_merged(tensors_of(tmp / "out"), sd.fused(tmp / "theirs.safetensors"), sd.tensors)


def sgm(name):
    """A layer of SDXL's UNet under its name in Stability's own code."""
    inner = {"resnets": 0, "attentions": 1, "upsamplers": 2}
    match name.split(".", 4):
        case ["unet", "down_blocks", block, "downsamplers", _]:
            return f"unet.input_blocks.{3 * int(block) + 3}.0.op"
        case ["unet", "up_blocks", block, "upsamplers", _]:
            return f"unet.output_blocks.{3 * int(block) + 2}.2.conv"
        case ["unet", "mid_block", kind, layer, rest]:
            name = f"unet.middle_block.{2 * int(layer) + inner[kind]}.{rest}"
        case ["unet", "down_blocks" | "up_blocks" as side, block, kind, rest]:
            layer, rest = rest.split(".", 1)
            side, first = ("input", 1) if side == "down_blocks" else ("output", 0)
            name = f"unet.{side}_blocks.{3 * int(block) + int(layer) + first}.{inner[kind]}.{rest}"
    for ours, theirs in {
        "conv1": "in_layers.2",
        "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
        "conv_in": "input_blocks.0.0",
        "conv_out": "out.2",
        "time_embedding.linear_1": "time_embed.0",
        "time_embedding.linear_2": "time_embed.2",
    }.items():
        name = name.replace(ours, theirs)
    return name


def kohya(base, file, pattern=IN_BLOCKS, rename=str, alpha=3.0, ranks=(2,), dtype=None):
    first = "te1" if "text_encoder_2" in base.pipeline.components else "te"
    prefixes, tensors = {"unet": "unet", "text_encoder": first, "text_encoder_2": "te2"}, {}
    for name, down, up in base.factors(pattern, ranks):
        component, path = rename(name).split(".", 1)
        key = f"lora_{prefixes[component]}_{path.replace('.', '_')}"
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
        if alpha:
            tensors[f"{key}.alpha"] = torch.tensor(alpha)
    save_file({key: each.to(dtype or each.dtype) for key, each in tensors.items()}, file)
    return file


KOHYA = {
    "f16": {"dtype": torch.float16},
    "no alphas": {"alpha": None},
    "several ranks and integer alphas": {"ranks": (1, 3), "alpha": 5},
}


@pytest.mark.parametrize("options", KOHYA.values(), ids=KOHYA)
def test_kohya(tmp, sd, options):
    sd.check(tmp, kohya(sd, tmp / "kohya.safetensors", **options), scale=0.8)


def test_kohya_for_sdxl_with_the_names_of_sgm(tmp, sdxl):
    adapter = kohya(sdxl, tmp / "kohya.safetensors", f"{IN_BLOCKS}|unet.conv_.*", sgm)
    sdxl.check(tmp, adapter)
    run("convert", sdxl.folder / "unet", tmp / "unet", "--lora", adapter)
    expected = tensors_of(tmp / "out/unet")
    torch.testing.assert_close(tensors_of(tmp / "unet"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("style", ["diffusers", "kohya"])
def test_a_lone_component_takes_its_own_part_with_a_warning(tmp, sdxl, style):
    if style == "kohya":
        adapter = kohya(sdxl, tmp / "kohya.safetensors", f"(?!vae){IN_ATTENTION}")
    else:
        adapter = trained(sdxl, tmp / "adapter", has_metadata=True)
    expected = sdxl.fused(adapter)
    # The two text encoders have the same names and shapes.
    for part in ("unet", "text_encoder", "text_encoder_2"):
        said = run("convert", sdxl.folder / part, tmp / part, "--lora", adapter).stderr
        assert_merged(tensors_of(tmp / part), part_of(expected, part), part_of(sdxl.tensors, part))
        assert "warning" in said


def test_a_text_encoder_saved_without_its_text_model_level(tmp, sd):
    base, adapter = shutil.copytree(sd.folder, tmp / "base"), kohya(sd, tmp / "kohya.safetensors")
    encoder = part_of(sd.tensors, "text_encoder.text_model")
    save_file(encoder, base / "text_encoder/model.safetensors", {"format": "pt"})
    run("convert", base, tmp / "out", "--lora", adapter)
    found = {released(name): each for name, each in tensors_of(tmp / "out").items()}
    assert_merged(found, sd.fused(adapter), sd.tensors)


def test_a_pipeline_loads_from_a_mount_with_one_component_merged(tmp, mount, sd):
    adapter = kohya(sd, tmp / "kohya.safetensors")
    point = mount(sd.folder, "--lora", adapter, "--only", "unet.*")
    loaded = type(sd.pipeline).from_pretrained(str(point / "model"), tokenizer=None)
    expected = part_of(sd.fused(adapter), "unet")
    assert_merged(loaded.unet.state_dict(), expected, part_of(sd.tensors, "unet"))
    before = sd.pipeline.text_encoder.state_dict()
    torch.testing.assert_close(loaded.text_encoder.state_dict(), before, rtol=0, atol=0)


QUERY = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"
FAULTS = {
    "no such layer": lambda tensors: {k.replace(QUERY, QUERY + "x"): v for k, v in tensors.items()},
    "no lora_up": lambda tensors: {k: v for k, v in tensors.items() if f"{QUERY}.lora_up" not in k},
    "only an alpha": lambda tensors: {k: v for k, v in tensors.items() if f"{QUERY}.lo" not in k},
    "wrong shape": lambda tensors: tensors | {f"{QUERY}.lora_up.weight": torch.ones(9, 2)},
    "two alphas": lambda tensors: tensors | {f"{QUERY}.alpha": torch.ones(2)},
    "tucker": lambda tensors: tensors | {f"{QUERY}.lora_mid.weight": torch.ones(2, 2)},
    "dora_scale": lambda tensors: tensors | {f"{QUERY}.dora_scale": torch.ones(8, 1)},
    "loha": lambda tensors: tensors | {f"{QUERY}.hada_w1_a": torch.ones(8, 2)},
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_faulty_tensor_is_named(tmp, sd, fault):
    good, bad = kohya(sd, tmp / "good.safetensors"), tmp / "bad.safetensors"
    save_file(fault(load_file(good)), bad)
    for source in (sd.folder, sd.folder / "unet"):
        assert QUERY in refused(source, "--lora", bad)


def test_an_adapter_for_components_that_are_not_there(tmp, sd, sdxl):
    adapter = kohya(sdxl, tmp / "kohya.safetensors", r"text_encoder.*\.q_proj")
    assert re.search("te2|text_encoder_2", refused(sd.folder, "--lora", adapter))
    assert re.search("te1|text_encoder", refused(sd.folder / "vae", "--lora", adapter))
