"""The parts of scripts/gpu-check. They may need torch, safetensors and our wheel, and no more."""
