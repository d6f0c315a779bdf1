"""`install`, under the real safetensors and the libraries that import it."""

import errno
import importlib
import inspect
import pickle
import sys
import types

import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import safetfs
import torch
from support import EXAMPLE, entry, frame, python, write

# This process has imported safetensors long ago.
pytestmark = pytest.mark.filterwarnings("ignore:these modules have already")


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    safetfs.uninstall()


def changed(module, before):
    return {name for name, value in before.items() if getattr(module, name) is not value}


def test_only_the_public_loaders_are_replaced_and_all_come_back():
    modules = [safetensors, safetensors.numpy, safetensors.torch]
    before, finders = [dict(vars(module)) for module in modules], list(sys.meta_path)
    safetfs.install()
    safetfs.install()
    usual = {"safe_open", "load", "load_file", "save", "save_file"}
    expected = [{"safe_open"}, usual, usual | {"load_model", "save_model"}]
    assert list(map(changed, modules, before)) == expected
    assert safetensors.torch.load_file is safetfs.torch.load_file
    tensors = {"w": torch.arange(6.0)}
    by_helpers = safetensors.serialize(safetensors.torch._flatten_as_ptr(tensors, []))
    assert by_helpers == safetensors.torch.save(tensors)
    safetfs.uninstall()
    assert (list(map(changed, modules, before)), sys.meta_path) == ([set()] * 3, finders)


def test_a_module_that_is_imported_later(monkeypatch):
    monkeypatch.delitem(sys.modules, "safetensors.numpy")
    monkeypatch.delattr(safetensors, "numpy")
    theirs = safetensors.safe_open
    safetfs.install()
    module = importlib.import_module("safetensors.numpy")
    assert (module.load_file, module.safe_open) == (safetfs.numpy.load_file, safetfs.safe_open)
    assert "def load_file" in module.__loader__.get_source(module.__name__)
    safetfs.uninstall()
    assert (inspect.getmodule(module.load_file), module.safe_open) == (module, theirs)


def test_modules_that_keep_the_other_functions_are_named(monkeypatch):
    def imported(name, code):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        exec(code, vars(sys.modules[name]))

    imported("too_early", "from safetensors.torch import load_file as read")
    imported("unharmed", "import safetensors.torch; from safetensors.torch import storage_ptr")
    with pytest.warns(safetfs.CheckpointWarning, match="too_early.*before importing") as caught:
        safetfs.install()
    assert "unharmed" not in str(caught[0].message)
    imported("meanwhile", "from safetensors import safe_open")
    exec("from safetensors import safe_open", vars(sys.modules["unharmed"]))
    with pytest.warns(safetfs.CheckpointWarning, match=r"using them: meanwhile, unharmed\."):
        safetfs.uninstall()


def test_errors_are_those_of_safetensors(tmp):
    theirs = safetensors.SafetensorError
    safetfs.install()
    file = safetensors.safe_open(EXAMPLE, "pt")
    for mistake in [
        lambda: safetensors.torch.load_file(write(tmp / "m", EXAMPLE.read_bytes()[:-1])),
        lambda: safetensors.torch.load(b"short"),
        lambda: safetensors.torch.save_file({}, tmp / "absent/m"),
        lambda: file.get_tensor("absent"),
        lambda: file.get_slice("embed.weight")[99],
    ]:
        with pytest.raises(theirs) as caught:
            mistake()
        assert isinstance(caught.value, safetfs.SafetensorError)
    assert safetensors.SafetensorError is theirs


def test_unaligned_tensors_are_mapped_as_by_safetensors(tmp):
    values = torch.arange(50_000.0)
    data = frame({"w": entry("F32", [50_000], 0, 200_000)}, values.numpy().tobytes())
    path = write(tmp / "m", data)

    def misalignment():
        tensor = safetensors.torch.load_file(path)["w"]
        assert torch.equal(tensor, values)
        return tensor.data_ptr() % 4

    theirs = misalignment()
    safetfs.install()
    assert misalignment() == theirs != 0
    safetfs.uninstall()
    assert safetfs.torch.load_file(path)["w"].data_ptr() % 4 == 0


@pytest.mark.parametrize("package", [safetensors, safetfs], ids=lambda each: each.__name__)
def test_what_programs_expect_of_either_package(package):
    with open(EXAMPLE) as text:
        assert package._safe_open_handle(text, "pt").get_tensor("step") == 1200
    with pytest.raises(NotImplementedError, match="meta"):
        package.torch.save({"w": torch.empty(3, device="meta")})
    with pytest.raises(TypeError, match="TensorSpec"):
        package.serialize({"w": {"dtype": "uint8", "shape": [1], "data": b"a"}})
    whole = torch.ones(10)
    assert package.torch.storage_ptr(whole[2:]) == whole.data_ptr()
    assert package.torch.storage_size(whole[2:]) == 40
    assert package.torch.storage_ptr(torch.empty(3, device="meta")) == 0


def test_those_errors_are_also_the_usual_ones(tmp):
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        safetfs.serialize_file({}, tmp / "absent/m")
    assert pickle.loads(pickle.dumps(caught.value)).errno == errno.ENOENT
    for value in [torch.empty(3, device="meta"), {"data": b"a"}]:
        with pytest.raises(ValueError, match=r"meta tensor|not a tensor"):
            safetfs.serialize({"w": value})


RESUME = """
    import sys, safetfs, torch
    safetfs.install()
    from safetensors.torch import load_file
    torch.save({"w": torch.ones(300, 300)}, sys.argv[1])
    state = load_file(sys.argv[1])
    state["w"][0, 0] += 1
    torch.save(state, sys.argv[1])
"""


def test_a_pytorch_file_can_be_saved_over_itself(tmp):
    python(RESUME, tmp / "last.pt")
    assert torch.load(tmp / "last.pt")["w"].sum() == 300 * 300 + 1


LIBRARIES = """
    import os, sys, warnings, safetfs
    with warnings.catch_warnings(action="error"):
        safetfs.install()
    assert "torch" not in sys.modules
    import torch, diffusers, peft, transformers
    os.chdir(sys.argv[1])

    def check(loaded, original):
        torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)

    def check_merged(model, folder):
        model.save_pretrained(folder, max_shard_size="500KB")
        with safetfs.mount(folder) as root:
            loaded = type(model).from_pretrained(root / "model")
            maps = open("/proc/self/maps").read()
        check(loaded, model)
        print(os.path.abspath(folder) in maps, str(root) in maps)
        return loaded

    sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, vocab_size=999)
    bert = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))
    base = check_merged(bert, "bert")
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
    check_merged(diffusers.UNet2DModel(8, block_out_channels=[64], **blocks), "unet")

    lora = peft.get_peft_model(bert, peft.LoraConfig(init_lora_weights=False))
    lora.save_pretrained("lora")
    with safetfs.mount("lora") as root:
        check(peft.PeftModel.from_pretrained(base, root / "model"), lora)
    print(peft.utils.save_and_load.safe_load_file.__module__)
"""


@pytest.mark.slow
def test_transformers_diffusers_and_peft(tmp):
    assert python(LIBRARIES, tmp) == "True False\nTrue False\nsafetfs.torch\n"
    assert safetensors.torch.load_file(tmp / "lora/adapter_model.safetensors")
