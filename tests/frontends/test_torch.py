"""PyTorch models against PyTorch itself."""

import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.onnx_models import normal
from support.references import WHOLE_MODEL, assert_match, stock_tvm
from tvm import relax

import tvm_ext
from tvm_ext import Error
from tvm_ext.frontends import import_model
from tvm_ext.support.errors import Notice

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def expected(module, *arrays):
    with torch.no_grad():
        results = module(*map(torch.from_numpy, arrays))
    return [leaf.numpy() for leaf in torch.utils._pytree.tree_leaves(results)]


def check(module, x, **bound):
    module = module.eval() if isinstance(module, nn.Module) else Calls(module)
    imported = import_model(module, example_inputs=(torch.from_numpy(x),))
    assert_match(stock_tvm(imported, x), expected(module, x), **bound)


TARGETS = [{"size": (11, 13)}, {"size": (1, 3)}, {"scale_factor": 1.7}, {"scale_factor": (0.6, 3)}]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_interpolation_is_exact(mode):
    targets = [*TARGETS, {"size": (46, 74)}, {"scale_factor": 2}]
    for x in normal(1, 3, 8, 8), normal(1, 1, 14, 6):
        check(lambda x: [functional.interpolate(x, mode=mode, **to) for to in targets], x, bound=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("antialias", [False, True])
def test_interpolation(mode, corners, antialias):
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}
    targets = [*TARGETS, {"scale_factor": (1.1, 1.5)}]
    check(
        lambda x: [functional.interpolate(x, **options, **to) for to in targets], normal(1, 3, 8, 8)
    )


@pytest.mark.parametrize(("mode", "shape"), [("linear", (2, 3, 7)), ("trilinear", (1, 2, 3, 4, 5))])
def test_interpolation_of_other_ranks(mode, shape):
    modes = (mode, "nearest")
    check(lambda x: [functional.interpolate(x, None, 1.7, m) for m in modes], normal(*shape))


@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 3, 9, 8), (1, 2, 5, 6, 7)])
def test_max_pool_indices_and_unpool(shape):
    pool, unpool = (getattr(functional, f"max_{op}{len(shape) - 2}d") for op in ("pool", "unpool"))

    def both(x):
        pooled, indices = pool(x, 3, 2, 1, return_indices=True)
        dilated = pool(x, 2, 2, dilation=2, ceil_mode=True, return_indices=True)
        return indices, unpool(pooled, indices, 3, 2, 1, x.shape[2:]), dilated

    # Whole numbers give ties, of which the first must win.
    check(both, normal(*shape).round(), bound=0)


def test_average_pools():
    def pools(x):
        return [
            functional.avg_pool2d(x, 3, 2, 1, ceil, count, divisor)
            for ceil in (False, True)
            for count, divisor in ((False, None), (True, None), (True, 5))
        ] + [functional.adaptive_avg_pool2d(x, size) for size in (1, 3)]

    check(pools, normal(1, 2, 8, 7))


def test_layers():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 6, 4, padding="same"), nn.BatchNorm2d(6), nn.PReLU(6), nn.Dropout()]
    layers += [
        nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2, dilation=2),
        nn.SiLU(),
        nn.Hardswish(),
    ]
    layers += [nn.MaxPool2d(2), nn.ReLU6(), nn.Flatten(), nn.Linear(144, 5), nn.LogSoftmax(1)]
    check(nn.Sequential(*layers), normal(2, 3, 5, 5), bound=WHOLE_MODEL)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout()], ids=type)
def test_training_mode_is_refused(layer):
    with pytest.raises(Error, match=r"training mode(.|\n)*model\.eval"):
        import_model(layer.train(), example_inputs=torch.zeros(2, 3, 4, 4))


def test_unsupported_operators_are_listed():
    with pytest.raises(Error, match=r"digamma.default \('digamma'\); lgamma"):
        import_model(Calls(lambda x: x.lgamma().digamma()), {"x": (3,)})


class Named(nn.Module):
    def forward(self, image, bias):
        return {"sum": image + bias, "soft": image.softmax(1)}


def test_pt2_file_with_a_symbolic_batch_keeps_its_names(tmp_path):
    arrays, path = (normal(3, 4), normal(4)), tmp_path / "modèle un.PT2"
    dynamic = {"image": {0: torch.export.Dim("batch")}, "bias": None}
    program = torch.export.export(
        Named(), (torch.ones(2, 4), torch.ones(4)), dynamic_shapes=dynamic
    )
    with path.open("wb") as file:
        torch.export.save(program, file)
    module = import_model(path, {"image": (3, 4)})
    assert list(module["main"].attrs["tvm_ext.input_names"]) == ["image", "bias"]
    assert list(module["main"].attrs["tvm_ext.output_names"]) == ["sum", "soft"]
    assert_match(stock_tvm(module, *arrays), expected(Named(), *arrays))
    with pytest.warns(Notice, match="batch size"):
        import_model(program)
    with pytest.raises(Error, match="was exported with shape"):
        import_model(program, {"bias": (5,)})


class Trap:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["model.pt", "model.pt2", "model.onnx"])
def test_a_pickle_is_never_loaded(tmp_path, name):
    torch.save(Trap(tmp_path / "ran"), tmp_path / name)
    with pytest.raises(Error, match=r"pickled PyTorch(.|\n)*torch\.export"):
        import_model(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_inside_a_pt2_file_is_never_loaded(tmp_path):
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), tmp_path / "good.pt2")
    torch.save(Trap(tmp_path / "ran"), tmp_path / "trap")
    with zipfile.ZipFile(tmp_path / "good.pt2") as good:
        members = {name: good.read(name) for name in good.namelist()}
    (samples,) = (name for name in members if "sample_inputs" in name)
    with zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad:
        for name, content in {**members, samples: (tmp_path / "trap").read_bytes()}.items():
            bad.writestr(name, content)
    with pytest.raises(Error, match="cannot load"):
        import_model(tmp_path / "bad.pt2")
    assert not (tmp_path / "ran").exists()


def test_a_module_needs_inputs():
    with pytest.raises(Error, match="example_inputs"):
        import_model(nn.ReLU())


def test_tvms_own_function_is_mended_even_under_an_earlier_reference():
    from tvm.relax.frontend.torch import from_exported_program

    def calls(x):
        pooled, indices = functional.max_pool2d(x, 2, return_indices=True)
        return (
            functional.interpolate(x, (11, 13)),
            functional.interpolate(x, scale_factor=1.7, mode="bilinear"),
            functional.max_unpool2d(pooled, indices, 2),
        )

    x = normal(1, 3, 8, 8)
    program = torch.export.export(Calls(calls), (torch.from_numpy(x),))
    for convert in from_exported_program, from_exported_program.__wrapped__:
        assert_match(stock_tvm(convert(program), x), expected(Calls(calls), x))


def test_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorial = Path(__file__).parents[2] / "tutorials" / "pytorch_to_one_file.py"
    result = runpy.run_path(str(tutorial))
    assert (tmp_path / "bars.so").is_file()
    assert_match([result["probabilities"]], [result["expected"]], WHOLE_MODEL)
    assert np.mean(result["probabilities"].argmax(1) == result["labels"].numpy()) > 0.9


class Several(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def compiled_matches(function, *arrays, **bound):
    module = function.eval() if isinstance(function, nn.Module) else Several(function)
    outputs = tvm_ext.compile(module, example_inputs=arrays).run(*arrays)
    assert_match(outputs, expected(module, *arrays), **bound)


X, ROWS, COLUMNS = normal(2, 3, 4), np.array([0, 2, 1]), np.array([3, 0, -1])
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 300), np.uint8)


def test_negative_and_paired_indices():
    def picks(x, i, j):
        return x[:, -1], x[:, [0, -1]], x[:, i, j], x[i % 2, :, j], x[..., None, -3:]

    compiled_matches(picks, X, ROWS, COLUMNS, bound=0)


def test_mixed_types():
    def mixes(p, i, x):
        half = x.half()
        integers = p / 255, p + p, p.cumsum(1), p.sum(), p > 0, i * 0.25, i < 1.5, i**2, i // -2
        return *integers, torch.add(x, x, alpha=3), half * 1e-5 * 1e5, half + x, (x > 0) + (x > 1)

    compiled_matches(mixes, PIXELS, ROWS, X, bound=1e-3)


def test_grid_sample():
    grid = np.random.default_rng(0).uniform(-1.2, 1.2, (1, 3, 4, 2)).astype("f")
    compiled_matches(
        lambda x, g: functional.grid_sample(x, g, align_corners=False), normal(1, 2, 5, 6), grid
    )


def test_norms_of_a_large_mean():
    def norms(x):
        return (
            functional.group_norm(x, 2),
            functional.instance_norm(x),
            functional.layer_norm(x, [12]),
        )

    x = normal(1, 4, 12, 12) + 300
    exact = [each.astype("f") for each in expected(Several(norms), x.astype("f8"))]
    assert_match(tvm_ext.compile(Several(norms), example_inputs=x).run(x), exact)


def test_a_none_among_the_outputs_is_left_out():
    module = Several(lambda x: {"a": x + 1, "nothing": None, "b": x * 2})
    compiled = tvm_ext.compile(module, example_inputs=X)
    assert [port.name for port in compiled.signature.outputs] == ["a", "b"]
    assert_match(compiled.run(X), [X + 1, X * 2])


def test_masks_and_conditions():
    def chooses(x):
        y = x.clone()
        y[x < 0] = 0.5
        return y, x[x > 1], torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    compiled_matches(chooses, X)
    compiled_matches(chooses, -X)


def test_an_argument_that_would_be_ignored_is_refused(monkeypatch):
    from tvm_ext.frontends.torch.ops import RULES, call

    monkeypatch.setitem(RULES, "add", call.Rule(lambda x, other: x + other, "operands"))
    compiled_matches(lambda x: x + x, X)
    with pytest.raises(Error, match=r"add.Tensor node 'add': its argument alpha"):
        import_model(Several(lambda x: torch.add(x, x, alpha=3)), example_inputs=X)


def test_random_numbers_are_refused():
    with pytest.raises(Error, match=r"unsupported operators: randn"):
        import_model(Several(lambda x: x + torch.randn(4)), example_inputs=X)


def test_tvms_own_function_with_symbolic_sizes_parameters_and_custom_converters():
    from tvm.relax.frontend.torch import from_exported_program

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            y = functional.layer_norm(self.linear(x), [4])
            return y[:, -1].hardshrink() / x.shape[1], y[:, 1:].reshape(x.shape[0], -1), y.mean(1)

    def shrink(node, importer):
        x = importer.env[node.args[0]]
        small = relax.op.less_equal(relax.op.abs(x), relax.const(0.5))
        return importer.block_builder.emit(relax.op.where(small, relax.const(0.0), x))

    net, sizes = Net(), {0: torch.export.Dim("n"), 1: torch.export.Dim("t", min=3)}
    program = torch.export.export(net, (torch.from_numpy(X),), dynamic_shapes=[sizes])
    custom = {"hardshrink.default": shrink}
    module = from_exported_program(program, keep_params_as_input=True, custom_convert_map=custom)
    module, params = relax.frontend.detach_params(module)
    x = normal(3, 5, 4)
    outputs = tvm_ext.compile(module).run(x, *(each.numpy() for each in params["main"]))
    assert_match(outputs, expected(net, x))
