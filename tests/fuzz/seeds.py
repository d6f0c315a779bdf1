"""Writes the fuzzer's first inputs: a folder of small checkpoints for each kind of container."""

import argparse
import sys
from pathlib import Path

import gguf
import numpy as np
import torch

corpus = Path(sys.argv[1])
for kind in ["pickle", "gguf", "zip"]:
    (corpus / kind).mkdir(parents=True, exist_ok=True)

base = torch.arange(6.0).reshape(2, 3)
values = [
    {"a": base, "b": [base.t(), base[1].expand(2, 3)], "c": (1, -2.5, "é", None, 2**70, {3})},
    argparse.Namespace(array=np.eye(2, order="F"), number=np.float32(1), size=base.shape),
    {
        "conj": base.to(torch.complex64).conj(),
        "sparse": base.to_sparse(),
        "new": base.to(torch.uint16),
    },
    torch.nn.Linear(1, 1),
]
for number, value in enumerate(values):
    for protocol in [2, 5]:
        for kind, is_zip in [("pickle", False), ("zip", True)]:
            path = corpus / kind / f"seed-{number}-{protocol}"
            torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
np.savez_compressed(corpus / "zip/seed.npz", a=np.eye(3), b=np.array(["text"]))

writer = gguf.GGUFWriter(corpus / "gguf/seed", "test")
writer.add_custom_alignment(8)
writer.add_array("words", [["a", "b"], ["c"]])
writer.add_float32("number", 1.5)
writer.add_tensor("plain", np.ones((2, 3), np.float16))
writer.add_tensor("blocks", np.ones((2, 144), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
