"""GPU kernels with open sizes. Each is built once, and then meets several sizes."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import tvm

from support import sweep, trials
from support.opener import Opener
from tvm_ext import targets, workloads
from tvm_ext.autotvm.program import Check, unwritten
from tvm_ext.autotvm.task_kinds import OpTask, example
from tvm_ext.kernels import layouts
from tvm_ext.passes import scratch
from tvm_ext.support import size_rules, sizes
from tvm_ext.workloads.operands import with_dtype

KINDS = [*sweep.KINDS, sweep.large_pool, *sweep.SEQUENCES]


class OpenTrial:
    """With `is_tuned`, it has knobs that the tuner could have chosen at the typical sizes."""

    def __init__(self, implementation, workload, target, arrives, rules, is_tuned=False):
        self.target, self.rules, self.rng = target, rules, random.Random(str(workload))
        self.task, lanes = OpTask(implementation, workload, target, arrives), _lanes(target)
        usual = OpTask(implementation, sizes.typical(workload), target, arrives)
        space = usual.config_space.candidates if is_tuned else {}
        self.kernel = self.task.kernel({k: self.rng.choice(x) for k, x in space.items()})

        def shaped(operand, layout=layouts.PLAIN):
            shape = layouts.physical_shape(operand.shape, layout, lanes)
            if sizes.is_open(shape):
                return SimpleNamespace(shape=shape, dtype=operand.dtype)
            return np.zeros(shape, operand.dtype)

        arguments = self.kernel.arguments(workloads.arguments(workload), shaped, shaped)
        lowered = self.kernel.define(arguments).lowered()
        self.func = scratch.as_arguments(lowered)
        self._scratch = [
            (tuple(map(sizes.whole, x.ty.shape)), str(x.ty.dtype)) for x in scratch.buffers(lowered)
        ]

    def _values(self, count):
        usual = {name: each.typical or 1 for name, each in self.rules.names.items()}
        drawn = [
            {x: self.rng.randint(1, min(2 * n + 2, n + 40)) for x, n in usual.items()}
            for _ in range(count)
        ]
        return [usual, dict.fromkeys(usual, 1), *drawn]

    def check(self, run, count=3):
        """`run(arguments)` gives the arrays among them as the kernel has left them."""
        kernel, lanes = self.kernel, _lanes(self.target)

        def arrange(array, layout):
            real = layouts.arrange(np.ones_like(array), layout, lanes)
            return np.where(real, layouts.arrange(array, layout, lanes), unwritten((), array.dtype))

        for values in self._values(count):
            fixed = sizes.at(kernel.workload, values)
            results = workloads.results(fixed)
            if min(size for each in results for size in each.shape) < 1:
                continue
            with size_rules.within(self.rules):
                inputs = kernel.arguments(example(fixed)[0], arrange)
            shapes = sizes.at(kernel.out_shapes, values)
            outputs = [unwritten(shape, x.dtype) for shape, x in zip(shapes, results, strict=True)]
            arrays = [np.asarray(each, order="C") for each in (*inputs, *outputs)]
            between = list(itertools.starmap(unwritten, sizes.at(self._scratch, values)))
            numbers = [values[name] for name in kernel.variables]
            found = run([*arrays, *numbers, *between])[len(inputs) : len(arrays)]
            own = kernel.implementation.tolerance
            check = Check(example(fixed)[1], fixed.tolerance if own is None else own, kernel.writes)
            complaint = check.complaint(found)
            assert not complaint, (complaint, self.task, values, kernel.cfg.values())


def _lanes(target):
    return targets.hardware(target).lanes


def drawn(kinds, target, seed, dtype="float32", wanted=lambda _: True, lanes=4):
    """Each wanted implementation on a workload of each kind. An odd seed draws the knobs too."""
    found = []
    for kind in kinds:
        opener = Opener(random.Random(f"{kind.__name__} {seed}"))
        with size_rules.within(opener.rules):
            workload = opener.opened(with_dtype(sweep.draw(kind, lanes, seed), dtype))
            found += [
                OpenTrial(implementation, workload, target, arrives, opener.rules, seed % 2)
                for implementation, arrives in sweep.variants(workload, target)
                if wanted(implementation)
                and not (arrives == "NCHWc" and sizes.is_open(workload.shape[1]))
            ]
    return found


def check_all(found, device, count=3, margin=4096):
    """Each tensor is followed by NaNs, which no kernel may read into a result, or overwrite."""
    module, names = trials.built(found)
    for trial, name in zip(found, names, strict=True):
        trial.check(runner(module[name], device, margin), count)


def runner(function, device, margin=4096):
    def run(arguments):
        arrays = [each for each in arguments if isinstance(each, np.ndarray)]
        fence = np.full(margin, 255, np.uint8)
        rooms = [np.concatenate([each.reshape(-1).view(np.uint8), fence]) for each in arrays]
        rooms = [tvm.runtime.tensor(each, device) for each in rooms]
        pairs = zip(rooms, arrays, strict=True)
        tensors = [room._create_view(each.shape, str(each.dtype)) for room, each in pairs]
        given = iter(tensors)
        function(*(each if isinstance(each, int) else next(given) for each in arguments))
        ends = (room.numpy()[room.shape[0] - margin :] for room in rooms)
        assert all((each == 255).all() for each in ends), "a store past the end"
        return [each.numpy() for each in tensors]

    return run
