"""Packs and unpacks weights with the library of each quantization scheme.

Each module named in SCHEMES has:

- `quantize(weights, folder)`, which saves a model whose 2-D `*.weight` tensors are quantized.
  ModelOpt has `quantize_model` instead;
- `dequantize(folder, dtype=torch.bfloat16)`, which gives the plain model's tensors. With
  `torch.float32` the library is made to compute in F32 too. Tensors that were never quantized
  keep their dtype;
- `CASES`, the functions that save the test fixtures, by name. For a name that ends in `-conv1d`,
  the result of `dequantize` is the plain model only after `conv1d.as_plain`.

Scales come from each group's range. Calibration would change the values, but not the format.
"""

SCHEMES = ["fp8", "compressed", "mxfp4", "comfy", "gptq", "autoawq", "bnb", "mlx_affine"]
SCHEMES += ["nvidia", "fbgemm"]
