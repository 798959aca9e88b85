"""Tells a model file's format, and for those that we do not read, how to convert them."""

import zipfile
from pathlib import Path

from tvm_ext import zoo
from tvm_ext.frontends import limits
from tvm_ext.support.errors import Error, suggest

_PICKLE = (
    "a pickled PyTorch checkpoint or TorchScript file, which is never loaded: it can run any code",
    "Load it yourself, then save it with torch.export.save(torch.export.export(model.eval(), "
    "example_inputs), 'model.pt2').",
)
_SAVED_MODEL = (
    "a TensorFlow SavedModel",
    "Convert it with: python -m tf2onnx.convert --saved-model FOLDER --output model.onnx",
)
_GRAPH_DEF = (
    "a TensorFlow GraphDef",
    "Convert it with: python -m tf2onnx.convert --graphdef FILE --inputs IN:0 --outputs OUT:0 "
    "--output model.onnx",
)
_KERAS = ("a Keras model", "Convert it to .tflite with tf.lite.TFLiteConverter.from_keras_model.")
_CAFFE = ("a Caffe model", "Convert it to ONNX, for example with caffe2onnx.")
_FOREIGN = {
    **dict.fromkeys([".pt", ".pth", ".ckpt", ".pkl"], _PICKLE),
    **dict.fromkeys([".pb", ".pbtxt"], _GRAPH_DEF),
    **dict.fromkeys([".h5", ".keras"], _KERAS),
    **dict.fromkeys([".caffemodel", ".prototxt"], _CAFFE),
}
_SUFFIXES = {".onnx": "onnx", ".tflite": "tflite", ".pt2": "pt2"}
_GIVE = "Give an .onnx, .tflite or .pt2 file."


def detect(path: Path) -> str:
    """One of "onnx", "tflite" and "pt2": by content where that tells, else by extension."""
    try:
        head = _head(path)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.", _GIVE) from error
    suffix = path.suffix.lower()
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the model.", "Fetch it with: git lfs pull")
    members = _members(path) if head.startswith(b"PK") else []
    if "archive_format" in members:
        return "pt2"
    if "data.pkl" in members or (head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")):
        raise _foreign(path, _PICKLE)
    if path.name.lower() == "saved_model.pb":
        raise _foreign(path, _SAVED_MODEL)
    # An ONNX file starts with its small IR version as field 1; a GraphDef, with a node.
    like_onnx = len(head) > 2 and head[0] == 8 and 3 <= head[1] < 64
    if suffix in _FOREIGN and not (suffix == ".pb" and like_onnx):
        raise _foreign(path, _FOREIGN[suffix])
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if like_onnx:
        return "onnx"
    raise Error(f"{path} is not a model in a format that we read.", _GIVE)


def damaged(path: object, kind: str) -> Error:
    """The error for a file that does not parse."""
    return Error(
        f"{path} is not a valid {kind} model; it may be truncated or damaged.",
        "Download or export it again.",
    )


def _head(path: Path) -> bytes:
    if (path / "saved_model.pb").exists():
        raise _foreign(path, _SAVED_MODEL)
    if not path.exists():
        hint = "Check the path." if path.suffix else suggest(str(path), zoo.NAMES)
        raise Error(f"There is no file or built-in model named {path}.", hint)
    if not path.is_file():
        raise Error(f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}.", _GIVE)
    limits.check_model(path.stat().st_size)
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise Error(f"{path} is empty.", "Download or export it again.")
    return head


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.rpartition("/")[2] for name in archive.namelist()]
    except zipfile.BadZipFile:
        return []


def _foreign(path: Path, description: tuple[str, str]) -> Error:
    return Error(f"{path} is {description[0]}.", description[1])
