"""`read`, and DLPack in both directions."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import safetfs
import torch
from support import EXAMPLE

TORCH_DTYPES = ["bool", "uint8", "int64", "uint16", "float16", "bfloat16", "complex64"]
TORCH_DTYPES += ["float4_e2m1fn_x2", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
TORCH_DTYPES += ["float8_e4m3fnuz", "float8_e5m2fnuz"]


@pytest.mark.parametrize(
    "dtype",
    TORCH_DTYPES,
)
def test_dlpack_in_both_directions(tmp, mount, dtype):
    expected = (torch.arange(48, dtype=torch.uint8) % 2).reshape(3, 16).view(getattr(torch, dtype))
    safetensors.torch.save_file({"w": expected}, tmp / "m")
    tensor = safetfs.read(mount(tmp / "m") / "tensors/w")
    found = torch.from_dlpack(tensor)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
    assert safetfs.serialize({"w": tensor}) == (tmp / "m").read_bytes()


def test_dlpack_arguments(mount):
    tensor = safetfs.read(mount(EXAMPLE) / "slices/embed.weight/1,0:4")
    assert (tensor.dtype, tensor.shape, tensor.nbytes, tensor.device) == ("F32", (4,), 16, "cpu")
    assert tensor.__dlpack_device__() == (1, 0)
    assert '"dltensor"' in repr(tensor.__dlpack__())
    assert '"dltensor_versioned"' in repr(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0)))
    assert jnp.from_dlpack(tensor).tolist() == [8, 9, 10, 11]
    np.from_dlpack(tensor, copy=True)[0] = -1
    np.from_dlpack(tensor, copy=False)[1] = -1
    assert torch.from_dlpack(tensor.__dlpack__()).tolist() == [8, -1, 10, 11]
    with pytest.raises(ValueError, match="stream"):
        tensor.__dlpack__(stream=5)
    for bad in ({"dl_device": (4, 0)}, {"dl_device": (2, 0), "copy": False}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**bad)


def test_a_producer_s_memory_is_let_go():
    class Producer:
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    for dtype in ("f4", "c16"):
        producer = Producer()
        producer.array = np.ones(3, dtype)
        alive = weakref.ref(producer.array)
        if dtype == "c16":
            with pytest.raises(safetfs.SafetensorError, match="cannot hold the DLPack type"):
                safetfs.serialize({"w": producer})
        else:
            assert safetfs.serialize({"w": producer}).endswith(producer.array.tobytes())
        del producer
        gc.collect()
        assert alive() is None
