"""TensorFlow itself, imported without its chatter."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator

from tvm_ext.support.errors import Error

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
try:
    import keras
    import tensorflow as tf
    from tensorflow.compat.v1 import AttrValue, GraphDef, NodeDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
    from tensorflow.types.experimental import ConcreteFunction as Concrete
except ImportError as error:
    raise Error(
        f"A TensorFlow or Keras model needs the package {error.name}.",
        "Install it with: pip install 'tvm_ext[tensorflow]'",
    ) from None

__all__ = [
    "AttrValue",
    "Concrete",
    "GraphDef",
    "NodeDef",
    "SavedModel",
    "frozen",
    "keras",
    "quietly",
    "tf",
]


def frozen(
    function: Concrete,
) -> Concrete:
    """With its variables as constants. Its loops stay whole, as the converter needs them."""
    return convert_variables_to_constants_v2(function, lower_control_flow=False)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """TensorFlow logs and prints advice that is meant for its own callers."""
    loggers = {each: each.level for each in map(logging.getLogger, ("absl", "tensorflow"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.filterwarnings("ignore", module="keras|tensorflow")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
