"""Writing GGUF files with gguf-py."""

import gguf


def save_gguf(path, tensors, fill=lambda writer: None, architecture="test", **options):
    """Each tensor is an array, or blocks with their type."""
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    fill(writer)
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
