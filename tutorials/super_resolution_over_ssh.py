"""Super-resolution on a board over SSH. super_resolution_over_ssh.md walks through it."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageOps

import tvm_ext
from tvm_ext import boards

SCALE = 3
SIDE = 224  # Of a typical small picture, in pixels.


def brightness(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("YCbCr"), "float32")[..., 0] / 255


def shrink(picture: Image.Image) -> Image.Image:
    return picture.resize((picture.width // SCALE, picture.height // SCALE), Image.BICUBIC)


def fit_small_model(path: Path) -> Path:
    """The simplest sub-pixel network: one convolution, fitted by least squares to one photo."""
    from skimage import data

    taps = 7
    photo = Image.fromarray(data.coffee()[:399, :600])
    small, large = brightness(shrink(photo)), brightness(photo)
    padded = np.pad(small, taps // 2, mode="edge")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps))
    blocks = large.reshape(small.shape[0], SCALE, small.shape[1], SCALE).swapaxes(1, 2)
    fit = np.linalg.lstsq(patches.reshape(small.size, -1), blocks.reshape(small.size, -1), None)[0]

    constants = {
        "pads": np.array([0, 0, taps // 2, taps // 2] * 2),
        "weight": fit.T.reshape(SCALE**2, 1, taps, taps).astype("float32"),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Pad", ["input", "pads"], ["padded"], mode="edge"),
            helper.make_node("Conv", ["padded", "weight"], ["blocks"]),
            helper.make_node("DepthToSpace", ["blocks"], ["output"], blocksize=SCALE),
        ],
        "subpixel",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, (1, 1, SIDE, SIDE))],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, (1, 1, *[SIDE * SCALE] * 2))],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def upscale_on_board(
    board: boards.Board, model_path: Path, pictures: list[Image.Image]
) -> list[Image.Image]:
    """One compiled model serves every size."""
    name = onnx.load(model_path).graph.input[0].name
    model = tvm_ext.compile(model_path, target=board.target, shapes={name: (1, 1, "h", "w")})
    enlarged = []
    with board.connect() as session:
        remote = session.load(model)
        for small in pictures:
            batch = brightness(small)[None, None]
            (large,) = remote.run(batch)
            enlarged.append(in_colour(large[0, 0], small))
            milliseconds = 1000 * statistics.median(remote.time([batch], runs=3))
            mark = " (emulated)" if session.emulated else ""
            print(f"{small.width}x{small.height}: {milliseconds:.1f} ms{mark}")
    return enlarged


def in_colour(large: np.ndarray, small: Image.Image) -> Image.Image:
    """The model gives only brightness, so the colour is bicubic."""
    light = Image.fromarray((large * 255).round().clip(0, 255).astype("uint8"))
    _, blue, red = small.resize(light.size, Image.BICUBIC).convert("YCbCr").split()
    return Image.merge("YCbCr", (light, blue, red)).convert("RGB")


def save_pictures(original: Image.Image, after: Image.Image, margin: int, folder: Path) -> None:
    before = shrink(original).resize(original.size, Image.BICUBIC)
    folder.mkdir(parents=True, exist_ok=True)
    truth = brightness(ImageOps.crop(original, margin))
    for name, whole in (("before", before), ("after", after)):
        picture = ImageOps.crop(whole, margin)
        picture.save(folder / f"{name}.png")
        psnr = -10 * np.log10(np.mean((brightness(picture) - truth) ** 2))
        print(f"{folder / name}.png: {psnr:.2f} dB")


def opened(path: Path) -> Image.Image:
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None


def load_photo(path: Path | None) -> tuple[Image.Image, int]:
    """A photo whose sides the scale divides, and the width of any margin that was added to it."""
    side = SIDE * SCALE
    if path is not None:
        photo = opened(path)
        return photo.crop((0, 0, *(size - size % SCALE for size in photo.size))), 0
    from skimage import data

    # Mirrored at the edges, not enlarged: enlarging would leave no fine detail to restore.
    margin = (side - 512) // 2
    padded = np.pad(data.astronaut(), [(margin,), (margin,), (0,)], "reflect")
    return Image.fromarray(padded), margin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", nargs="?", help="USER@HOST; without it, an emulated board")
    parser.add_argument("--ssh-config", type=Path, help="instead of ~/.ssh/config")
    parser.add_argument("--model", type=Path, help="an ONNX model that triples a picture")
    parser.add_argument("--image", type=Path, help="a photo to shrink, enlarge and compare")
    parser.add_argument("--upscale", type=Path, nargs="+", default=[], help="pictures to enlarge")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the pictures")
    args = parser.parse_args()

    original, margin = load_photo(args.image)
    pictures = [shrink(original), *map(opened, args.upscale)]
    if args.host:
        offering = boards.ssh(args.host, "tutorial", config=args.ssh_config)
    else:
        offering = boards.emulate("tutorial")
    with tempfile.TemporaryDirectory() as scratch, offering as board:
        print(board.cpu)
        model_path = args.model or fit_small_model(Path(scratch) / "subpixel.onnx")
        after, *enlarged = upscale_on_board(board, model_path, pictures)
    save_pictures(original, after, margin, args.output)
    for path, picture in zip(args.upscale, enlarged, strict=True):
        picture.save(args.output / f"{path.name}.x{SCALE}.png")


if __name__ == "__main__":
    try:
        main()
    except tvm_ext.Error as error:
        raise SystemExit(str(error)) from None
