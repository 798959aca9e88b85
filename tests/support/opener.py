"""Workloads of the sweep, with open sizes."""

from dataclasses import replace

from tvm_ext import workloads
from tvm_ext.support import size_rules
from tvm_ext.support.named_sizes import Named
from tvm_ext.workloads import (
    Attention,
    Chain,
    Conv2D,
    Dense,
    Matmul,
    Norm,
    Pool2D,
    Resize,
)
from tvm_ext.workloads import quantized as q


class Opener:
    """Puts named sizes in place of a workload's own, which become their typical values."""

    def __init__(self, rng):
        self.rng, self.rules = rng, size_rules.Rules([Named(name) for name in "nhw"])

    def size(self, name, value):
        if name == "n" and self.rng.random() < 0.3:
            return value
        # A layer deep in a model sees a quotient of the input's size.
        step = self.rng.choice([1, 1, 2])
        self.rules.names[name] = Named(name, value * step)
        return (self.rules.size(name) + step - 1) // step

    def image(self, shape):
        return self.size("n", shape[0]), shape[1], *map(self.size, "hw", shape[2:])

    def opened(self, old):
        match old:
            case Chain():
                links = [self.opened(old.links[0])]
                for link in old.links[1:]:
                    links.append(_reading(link, links[-1].outputs[0].shape))
                return replace(old, links=tuple(links))
            case q.QBinary():
                shape = self.image(old.shape)
                other = (
                    1 if own == 1 else new for own, new in zip(old.other_shape, shape, strict=True)
                )
                return replace(old, shape=shape, other_shape=tuple(other))
            case q.QConcat():
                shape = self.image(old.shapes[0])
                others = [
                    (*shape[: old.axis], x[old.axis], *shape[old.axis + 1 :]) for x in old.shapes
                ]
                return replace(old, shapes=(shape, *others[1:]))
            case object(layer=layer):
                return replace(old, layer=self.opened(layer))
            case Conv2D() | Norm(channels=True):
                return replace(old, shape=self.image(old.shape))
            case Pool2D():
                return self._pool(old, self.image(old.shape))
            case Resize():
                shape, scales = self.image(old.shape), [(round(2 * x) or 1) / 2 for x in old.scales]
                out = tuple(n * int(2 * x) // 2 for n, x in zip(shape, scales, strict=True))
                scales[2:] = self.rng.choice([scales[2:], [0, 0]])
                return replace(old, shape=shape, out_shape=out, scales=tuple(scales))
            case workloads.Recurrent():
                return replace(
                    old, steps=self.size("h", old.steps), batch=self.size("n", old.batch)
                )
            case Norm() if self.rng.random() < 0.5:  # No step can vary along an open axis.
                shape = tuple(map(self.size, "nhw"[-len(old.shape) :], old.shape))
                return replace(old, shape=shape, epilogue=())
            case Dense() | Norm():
                return replace(old, shape=(*map(self.size, "hw", old.shape[:-1]), old.shape[-1]))
            case Matmul() if old.right_view:
                shape = tuple(map(self.size, "nhw", old.shape))
                right = workloads.views.View.plain(shape[0], shape[2], old.depth)
                return replace(old, shape=shape, right_view=right._replace(row=1, column=old.depth))
            case Matmul():
                shape = tuple(map(self.size, "nhw", old.shape))
                return replace(old, shape=shape, depth=self.rng.choice([old.depth, shape[1]]))
            case Attention():
                heads, queries, keys = map(self.size, "nhw", (old.heads, old.queries, old.keys))
                return replace(old, heads=heads, queries=queries, keys=keys)
        return replace(old, shape=(*old.shape[:-3], *map(self.size, "nhw", old.shape[-3:])))

    def _pool(self, old, shape):
        if old.kernel == old.shape[2:] and old.out_size == (1, 1) and not any(old.padding):
            return replace(old, shape=shape, kernel=shape[2:], dilation=(1, 1))
        old = replace(old, dilation=(1, 1))  # A dilated window may hold only padding.
        rooms = (shape[2 + at] + sum(old.padding[at::2]) - old.kernel[at] for at in (0, 1))
        out_size = tuple(room // step + 1 for room, step in zip(rooms, old.strides, strict=True))
        return replace(old, shape=shape, out_size=out_size)


def _reading(link, shape):
    if isinstance(link, q.QBinary):
        return replace(link, shape=shape, other_shape=shape)
    if hasattr(link, "layer"):
        return replace(link, layer=_reading(link.layer, shape))
    return replace(link, shape=shape)
