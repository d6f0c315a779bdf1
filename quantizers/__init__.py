"""Packs and unpacks weights with the library of each quantization scheme."""
