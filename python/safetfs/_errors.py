import functools


class _Base(Exception):
    """What `install` exchanges for safetensors' error. Python cannot exchange `Exception`."""


class SafetensorError(_Base):
    """A checkpoint or a request is not what it has to be. The message says what to do."""


class SliceError(SafetensorError, IndexError):
    """A bad index. safetensors raises one base or the other, depending on the framework."""


class ShapeError(SafetensorError, ValueError):
    """Shapes or dtypes that an operation on lazy tensors cannot take. NumPy raises `ValueError`."""


class MissingTensorError(SafetensorError, KeyError):
    """A name that a `Checkpoint` does not have."""

    # KeyError would show the message as a quoted string, on one line.
    __str__ = Exception.__str__


class NotATensorError(ValueError, TypeError):
    """safetensors raises one base or the other, depending on the function."""


class MetaTensorError(ValueError, NotImplementedError):
    """A tensor with no data to save. safetensors passes on torch's `NotImplementedError`."""


@functools.cache
def saving_error(kind: type) -> type[OSError]:
    """A `kind` of error that is also what safetensors raises when it cannot write a file."""
    # No module has the class by name, so it pickles as the plain one.
    members = {"__reduce__": lambda error: (kind, error.args), "__module__": __name__}
    return type(kind.__name__, (kind, SafetensorError), members)


class CheckpointWarning(UserWarning):
    """Something to know that stops nothing, as when a checkpoint departs from the format."""
