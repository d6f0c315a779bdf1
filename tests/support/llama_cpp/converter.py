"""Runs the converter in the folder that is named, for each line of the input.

It needs a process of its own, because it brings its own version of the package `gguf`.
"""

import json
import sys
import traceback

sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf
from conversion import base, qwen

answers, sys.stdout = sys.stdout, sys.stderr
by_hash = base.TextModel.get_vocab_base_pre
# conda-forge's llama.cpp is older than the converter, and cannot read these tensors merged.
qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
convert_hf_to_gguf.logging.basicConfig(level="WARNING")

for line in sys.stdin:
    folder, out, kind, name = json.loads(line)
    base.TextModel.get_vocab_base_pre = (lambda *_, name=name: name) if name else by_hash
    sys.argv[1:] = [folder, "--outfile", out, "--outtype", kind]
    with open(f"{folder}/config.json") as config:
        sys.argv += ["--no-mtp"] * json.load(config)["model_type"].startswith("qwen3_5")
    try:
        convert_hf_to_gguf.main()
        error = None
    except (Exception, SystemExit):
        error = traceback.format_exc()
    print(json.dumps(error), file=answers, flush=True)
