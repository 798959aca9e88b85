"""Tells a model file's format, and for those that we do not read, what to give instead."""

import re
import zipfile
from pathlib import Path

from tvm_ext import zoo
from tvm_ext.frontends import limits
from tvm_ext.support.errors import Error, notice, suggest

_PICKLE = (
    "a pickled PyTorch checkpoint or TorchScript file, which is never loaded: it can run any code",
    "Load it yourself, then save it with torch.export.save(torch.export.export(model.eval(), "
    "example_inputs), 'model.pt2').",
)
_INNER_FILE = (
    "the inner file of a TensorFlow SavedModel, and its weights lie beside it",
    "Give the SavedModel's folder, which holds it as saved_model.pb.",
)
_CHECKPOINT = (
    "of a TensorFlow checkpoint, which has weights but no graph to run",
    "Restore it into its model, and save that as a SavedModel, a frozen .pb or a .keras file.",
)
_CHECKPOINT_PART = re.compile(r"^checkpoint$|\.(index|meta|data-\d+-of-\d+)$")
_SUFFIXES = {
    **{".onnx": "onnx", ".tflite": "tflite", ".pt2": "pt2"},
    **dict.fromkeys([".pb", ".pbtxt"], "graphdef"),
    **dict.fromkeys([".h5", ".hdf5", ".keras"], "keras"),
    **dict.fromkeys([".caffemodel", ".prototxt"], "caffe"),
}
_GIVE = "Give an .onnx, .tflite, .pt2, .pb, .keras, .h5 or .caffemodel file, or a SavedModel."


def detect(path: Path) -> str:
    """ "saved_model", or a value of `_SUFFIXES`: by content where that tells, else by extension."""
    if (path / "saved_model.pb").is_file():
        first_bytes(path / "saved_model.pb")
        return "saved_model"
    # A checkpoint goes by its folder, or by what its files' names start with.
    if (path / "checkpoint").is_file() or (
        path.name and not path.exists() and Path(f"{path}.index").is_file()
    ):
        raise Error(f"{path} is the place {_CHECKPOINT[0]}.", _CHECKPOINT[1])
    head, suffix = first_bytes(path), path.suffix.lower()
    if head[4:8] == b"TFL3":
        return "tflite"
    members = _members(path) if head.startswith(b"PK") else []
    if "archive_format" in members:
        return "pt2"
    if "data.pkl" in members or (head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")):
        raise _foreign(path, _PICKLE)
    if "config.json" in members or head.startswith(b"\x89HDF"):
        return "caffe" if ".caffemodel" in path.suffixes else "keras"
    # A SavedModel starts with its version 1, ONNX with its IR version, a GraphDef with a node.
    if path.name.lower() == "saved_model.pb" or (
        suffix == ".pb" and head.startswith(b"\x08\x01\x12")
    ):
        raise _foreign(path, _INNER_FILE)
    like_onnx = len(head) > 2 and head[0] == 8 and 3 <= head[1] < 64
    if suffix == ".pb" and like_onnx:
        notice(f"{path} is no TensorFlow graph but an ONNX model, and is read as one.")
        return "onnx"
    if suffix in (".pt", ".pth", ".ckpt", ".pkl"):
        raise _foreign(path, _PICKLE)
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if like_onnx:
        return "onnx"
    if _CHECKPOINT_PART.search(path.name):
        raise Error(f"{path} is a part {_CHECKPOINT[0]}.", _CHECKPOINT[1])
    raise Error(f"{path} is not a model in a format that we read.", _GIVE)


def damaged(path: object, kind: str) -> Error:
    """The error for a file that does not parse."""
    return Error(
        f"{path} is not a valid {kind} model; it may be truncated or damaged.",
        "Download or export it again.",
    )


def first_bytes(path: Path) -> bytes:
    """Refuses what can be no model's file, whatever its format."""
    try:
        if not path.exists():
            hint = "Check the path." if path.suffix else suggest(str(path), zoo.NAMES)
            raise Error(f"There is no file or built-in model named {path}.", hint)
        if not path.is_file():
            raise Error(
                f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}.", _GIVE
            )
        limits.check_model(path.stat().st_size)
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.", _GIVE) from error
    if not head:
        raise Error(f"{path} is empty.", "Download or export it again.")
    if head.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the model.", "Fetch it with: git lfs pull")
    return head


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.rpartition("/")[2] for name in archive.namelist()]
    except zipfile.BadZipFile:
        return []


def _foreign(path: Path, description: tuple[str, str]) -> Error:
    return Error(f"{path} is {description[0]}.", description[1])
