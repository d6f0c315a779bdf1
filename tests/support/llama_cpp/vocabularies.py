"""Small tokenizers of each structure, trained on the project's own manual."""

import functools
import io
import json

import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as split

from .. import ROOT

SIZE = 500
AWKWARD = (
    "Hello  world!\n\n\tIt's 3.14159, WE'LL see 1234567 tensors...   \n"
    "naïve café 模型 Привет 🦙 a/b\r\nsafetensorsFile ((x))  "
)
TEMPLATE = "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}"
SUFFIXES, REST = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SIGNS = r"[^\r\n\p{L}\p{N}]?", r"| ?[^\s\p{L}\p{N}]+"
WORDS = [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*"]
LLAMA3 = rf"{SUFFIXES}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}{SIGNS}[\r\n]*{REST}"
#: By llama.cpp's name: the pattern, and whether a whole word is looked up first.
BYTE_LEVEL = {
    "gpt-2": (None, False),
    "llama-bpe": (LLAMA3, True),
    "dbrx": (LLAMA3, False),
    "qwen2": (transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX, False),
    "qwen35": (transformers.models.qwen3_5.tokenization_qwen3_5.PRETOKENIZE_REGEX, False),
    "tekken": (rf"{'|'.join(WORDS)}|\p{{N}}{SIGNS}[\r\n/]*{REST}", True),
    "gpt-4o": (
        rf"{WORDS[0]}{SUFFIXES}?|{WORDS[1]}{SUFFIXES}?|\p{{N}}{{1,3}}{SIGNS}[\r\n/]*{REST}",
        True,
    ),
}


def corpus():
    return (ROOT / "docs/formats.md").read_text().splitlines(keepends=True) + [AWKWARD] * 40


@functools.cache
def byte_level(name):
    pattern, ignores_merges = BYTE_LEVEL[name]
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignores_merges))
    steps = [split.Split(Regex(pattern), "isolated")] if pattern else []
    to_bytes = split.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = split.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE,
        initial_alphabet=split.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|start|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    if name in ("llama-bpe", "tekken"):
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|start|> $A", "<|start|> $A <|start|> $B", [("<|start|>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|start|>",
        eos_token="<|endoftext|>",
        chat_template=TEMPLATE,
    )


@functools.cache
def pieces(has_space_prefix=True):
    """A `tokenizer.model`, as Llama 2 has one, or without the prefix as Gemma has."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=file,
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=has_space_prefix,
        num_threads=1,
        minloglevel=2,
    )
    return file.getvalue()


def save(name, folder):
    """`name` is one of `BYTE_LEVEL`, `spm` or `gemma`."""
    if name in BYTE_LEVEL:
        byte_level(name).save_pretrained(folder)
        return
    (folder / "tokenizer.model").write_bytes(pieces(name == "spm"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings |= {"add_bos_token": True, "add_eos_token": False, "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "LlamaTokenizer" if name == "spm" else "GemmaTokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
