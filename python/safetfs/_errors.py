class SafetensorError(Exception):
    """A checkpoint or a request is not what it has to be. The message says what to do."""


class SliceError(SafetensorError, IndexError):
    """A bad index. safetensors raises one base or the other, depending on the framework."""


class MissingTensorError(SafetensorError, KeyError):
    """A name that a `Checkpoint` does not have."""

    # KeyError would show the message as a quoted string, on one line.
    __str__ = Exception.__str__


class CheckpointWarning(UserWarning):
    """Something to know that stops nothing, as when a checkpoint departs from the format."""
