class SafetensorError(Exception):
    """A checkpoint or a request is not what it has to be. The message says what to do."""


class SliceError(SafetensorError, IndexError):
    """A bad index. safetensors raises one base or the other, depending on the framework."""


class CheckpointWarning(UserWarning):
    """Something to know that stops nothing, as when a checkpoint departs from the format."""
