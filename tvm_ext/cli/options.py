"""The options that several commands share."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tvm.target import Target as TvmTarget

from tvm_ext import api, targets
from tvm_ext.cli import overwriting
from tvm_ext.kernels import overrides
from tvm_ext.records import record, store
from tvm_ext.support.errors import Error
from tvm_ext.support.plugins import import_plugins

if TYPE_CHECKING:
    from tvm_ext.autotvm.measure import Runner
    from tvm_ext.boards import Session

Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="An .onnx, .tflite, .pt2, .pb, .keras, .h5 or .caffemodel file, a SavedModel, "
        "or a built-in model such as resnet18 or vit.",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        help="host (the default), opencl, a preset such as rk3399 or mali, or a CPU's .toml."
    ),
]
Device = Annotated[str | None, typer.Option(help="GPUs: a device's number or a part of its name.")]
Host = Annotated[str | None, typer.Option("--target-host", help="GPUs: the CPU beside the device.")]
OnHost = Annotated[
    str | None,
    typer.Option(help="GPUs: ops and layers to run on the CPU, such as resize,conv2d_3."),
]
Strict = Annotated[
    bool, typer.Option("--strict", help="GPUs: refuse other layers that the device cannot run.")
]
Libs = Annotated[
    str | None,
    typer.Option(help="Vendor libraries: cudnn, cublas, dnnl, miopen, clblas or clblast."),
]
Precision = Annotated[str | None, typer.Option(help="float32 (the default), tf32 or float16.")]
Tf32 = Annotated[bool, typer.Option("--tf32", help="The same as --precision tf32.")]


def _pinned(context: typer.Context, wishes: list[str] | None) -> list[str] | None:
    """They hold until the command ends."""
    for wish in wishes or ():
        layer, _, implementation = map(str.strip, wish.partition("="))
        if not (layer and implementation):
            raise Error(f"--pin is {wish!r}.", "Write conv2d_3=float32 or conv2d_3=conv2d.direct.")
        context.with_resource(overrides.pin(layer, implementation))
    return wishes


Pins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LAYER=NAME",
        callback=_pinned,
        help="An implementation for one layer, or float32. May be repeated.",
    ),
]
InputShapes = Annotated[
    str | None,
    typer.Option(
        help='Such as "x:[1,3,224,224] mask:[1,8]". A name, as in x:[1,3,h,w], stays open.'
    ),
]
Winograd = Annotated[bool, typer.Option(help="Winograd is faster, but spreads a NaN over a tile.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", help="A Python file or module of your strategies, to import first."),
]
Inputs = Annotated[
    Path | None, typer.Option("--inputs", "-i", help="An .npz or .npy file. Default: random.")
]
Tracker = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Run on a board of this RPC tracker.")
]
Key = Annotated[str | None, typer.Option(help="The board's key.")]
Records = Annotated[
    list[Path] | None,
    typer.Option("--tuning-records", metavar="LOG", help="A log of tvm-ext tune. May be repeated."),
]

_EMULATED = "emulated:"


def target(text: str | None) -> str | TvmTarget:
    """The value of --target. "emulated:NAME" takes the records that an emulator gave."""
    if text and text.startswith(_EMULATED):
        return targets.emulated(text.removeprefix(_EMULATED))
    return text or "host"


def placement(
    device: str | None = None,
    host: str | None = None,
    on_host: str | None = None,
    strict: bool = False,
) -> dict[str, Any]:
    """Whichever of the flags for GPUs are given, as options of `tvm_ext.target`."""
    names = [name.strip() for name in (on_host or "").split(",") if name.strip()]
    given = {"device": device, "host": host, "on_host": names, "strict": strict}
    return {name: value for name, value in given.items() if value}


def computing(libs: str | None, precision: str | None, tf32: bool) -> dict[str, Any]:
    """Whichever of the flags for libraries and precision are given, as options of a target."""
    given = {"libs": libs, "precision": precision, "tf32": tf32}
    return {name: value for name, value in given.items() if value}


def runner(
    tracker: str | None, key: str | None, timeout: float, text: str | None, **settings: Any
) -> tuple["Runner", TvmTarget]:
    """What measures single kernels, here or on the boards of `key`, and the target for that."""
    from tvm_ext import autotvm

    if not names_a_board(tracker, key):
        return autotvm.LocalRunner(timeout), resolved(text, **settings)
    from tvm_ext.boards.tracker import parse_address

    with board(tracker, key) as session:
        chosen = resolved(text, session, **settings)
        if session and not session.emulated and targets.is_emulated(chosen):
            raise Error(f"Board {key} is no emulator.", "Leave out --target.")
    return autotvm.RPCRunner(str(key), *parse_address(str(tracker)), timeout=timeout), chosen


def resolved(text: str | None, session: "Session | None" = None, **settings: Any) -> TvmTarget:
    """The target that --target and `settings` mean, here or on the board of `session`."""
    if session is None:
        return api.supported_target(targets.target(target(text), **settings))
    from tvm_ext.boards.choice import target_for

    return target_for(session, text and target(text), **settings)


def target_text(chosen: TvmTarget, given: str | None) -> str:
    """A short value of --target that takes the same records as `chosen`."""
    prefix = _EMULATED if targets.is_emulated(chosen) else ""
    for name in (given or "host", targets.hardware(chosen).name):
        text = prefix + name.removeprefix(_EMULATED)
        with contextlib.suppress(Error):
            if record.machine(targets.target(target(text))) == record.machine(chosen):
                return text
    return json.dumps(targets.as_json(chosen), separators=(",", ":"))


def applying(logs: list[Path] | None) -> contextlib.AbstractContextManager[None]:
    """Put the logs of --tuning-records in force."""
    return store.applying(store.load(logs or []))


def names_a_board(tracker: str | None, key: str | None) -> bool:
    """Whether --rpc-tracker and --rpc-key are given."""
    if (tracker is None) != (key is None):
        raise Error(
            "--rpc-tracker and --rpc-key go together.", "tvm-ext board list shows the keys."
        )
    return tracker is not None


def shapes(text: str | None) -> dict[str, tuple[int | str, ...]] | None:
    """The value of --input-shapes."""
    from tvm_ext.frontends import parse_input_shapes

    return None if text is None else parse_input_shapes(text)


@contextlib.contextmanager
def board(tracker: str | None, key: str | None) -> Iterator["Session | None"]:
    """A session with the board that --rpc-tracker and --rpc-key name, or None without them."""
    if not names_a_board(tracker, key):
        yield None
        return
    from tvm_ext import boards

    with boards.connect(str(tracker), str(key)) as session:
        yield session


def plugins(names: list[str] | None) -> None:
    """Import the values of --plugin."""
    import_plugins(names)
    overwriting.check_modules()
