"""Writes the fuzzer's first inputs: small checkpoints of each container, and tokenizers."""

import argparse
import io
import json
import sys
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

corpus = Path(sys.argv[1])
for kind in ["pickle", "gguf", "zip", "tokenizer"]:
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

added = {"9": {"content": "<|x|>", "special": True}}
settings = {"bos_token": "<s>", "chat_template": "{{ a }}", "added_tokens_decoder": added}
pieces = io.BytesIO()
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(["ab ab"]), model_writer=pieces, model_type="bpe", vocab_size=8,
    normalization_rule_name="identity", minloglevel=2,
)  # fmt: skip
seeds = [[b"", json.dumps(settings).encode(), pieces.getvalue()]]
for splitter in [pre_tokenizers.ByteLevel(False), pre_tokenizers.Metaspace(split=False)]:
    vocabulary = {"<s>": 0, "a": 1, "b": 2, "ab": 3}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")], byte_fallback=True))
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.add_special_tokens(["</s>"])
    seeds.append([tokenizer.to_str().encode(), json.dumps(settings).encode()])
for number, files in enumerate(seeds):
    (corpus / f"tokenizer/seed-{number}").write_bytes(b"\xff\xff".join(files))
