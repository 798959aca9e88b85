"""Pooling over boxes that arrive at run time."""

import functools
from dataclasses import dataclass

from tvm import tirx

from tvm_ext.ops import guards, serial
from tvm_ext.ops.array import Array
from tvm_ext.support.code import Code, Ref


@dataclass(frozen=True)
class RoiAlign:
    """`samples` is their number along each side of a bin; 0 takes one for each pixel."""

    size: tuple[int, int]
    scale: float
    samples: int
    half_pixel: bool
    #: ONNX's "max": the largest of the samples' weighted corners, instead of the mean.
    largest: bool = False

    def __call__(self, image: Array, boxes: Array, batches: Array) -> Array:
        """[box, channel, *size] from `boxes` of (left, top, right, bottom)."""
        corners = boxes * self.scale - (0.5 if self.half_pixel else 0)
        images = guards.positions(batches, image.shape[0], from_end=False)
        output = ((boxes.shape[0], image.shape[1], *self.size), image.dtype)
        return serial.kernel("roi_align", self._write, [image, corners, images], [output])[0]

    def _write(self, code: Code, image: Ref, corners: Ref, batches: Ref, out: Ref) -> None:
        real = functools.partial(tirx.const, dtype=image.dtype)
        counts, pixels = code.scratch([2], "int64"), code.scratch([2, 2], "int64")
        bins, weights = code.scratch([2], image.dtype), code.scratch([2, 2], image.dtype)

        def locate(box: tirx.Expr, side: int, cell: tirx.Expr, sample: tirx.Expr) -> None:
            """The two pixels that a sample reads along one side, and their weights."""
            last = image.shape[2 + side] - 1
            within = (sample.astype(image.dtype) + real(0.5)) / counts[side].astype(image.dtype)
            at = corners[box, 1 - side] + (cell.astype(image.dtype) + within) * bins[side]
            inside = tirx.all(at >= real(-1), at <= (last + 1).astype(image.dtype))
            held = tirx.min(
                tirx.Select(tirx.all(inside, at > real(0)), at, real(0)), last.astype(image.dtype)
            )
            pixels[side, 0] = held.astype("int64")
            pixels[side, 1] = tirx.min(pixels[side, 0] + 1, last)
            weights[side, 1] = held - pixels[side, 0].astype(image.dtype)
            weights[side, 0] = tirx.Select(inside, real(1) - weights[side, 1], real(0))

        with code.loop(out.shape[0]) as box:
            for side in (0, 1):
                length = corners[box, 3 - side] - corners[box, 1 - side]
                length = length if self.half_pixel else tirx.max(length, real(1))
                bins[side] = length / real(self.size[side])
                # However large a box is, no more samples than this can fall inside the image.
                most = (image.shape[2 + side] + 2).astype(image.dtype) * real(4)
                wanted = tirx.Select(bins[side] > real(0), tirx.min(bins[side], most), real(0))
                counts[side] = self.samples if self.samples > 0 else tirx.ceil(wanted)
            with code.loop(self.size[0]) as y, code.loop(self.size[1]) as x:
                with code.loop(out.shape[1]) as channel:
                    out[box, channel, y, x] = 0
                with code.loop(counts[0]) as row, code.loop(counts[1]) as column:
                    locate(box, 0, y, row)
                    locate(box, 1, x, column)
                    with code.loop(out.shape[1]) as channel:
                        terms = [
                            image[batches[box], channel, pixels[0, a], pixels[1, b]]
                            * (weights[0, a] * weights[1, b])
                            for a in (0, 1)
                            for b in (0, 1)
                        ]
                        so_far = out[box, channel, y, x]
                        if self.largest:
                            top = functools.reduce(tirx.max, terms)
                            value = tirx.Select(row + column == 0, top, tirx.max(so_far, top))
                        else:
                            share = (counts[0] * counts[1]).astype(image.dtype)
                            value = so_far + sum(terms[1:], terms[0]) / share
                        out[box, channel, y, x] = value
