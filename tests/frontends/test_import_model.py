"""`import_model`: its contract, files as people have them, and bad input."""

import gc
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node
from support.onnx_models import floats, ints, model, normal, single
from support.references import assert_match, onnx_runtime, stock_tvm

from tvm_ext import Error
from tvm_ext.frontends import import_model, parse_input_shapes
from tvm_ext.support.errors import Notice

X = normal(1, 2, 4, 4)


def input_shapes(module):
    return [[int(size) for size in param.ty.shape.values] for param in module["main"].params]


def test_names_and_order_are_kept_and_initializers_are_no_inputs():
    nodes = [make_node("Sub", ["z/in:0", "1.a"], ["z"]), make_node("Mul", ["z", "w"], ["a:1"])]
    inputs = {"z/in:0": [3], "w": [3], "1.a": [3]}
    proto = model(nodes, inputs, ["z", "a:1"], {"w": floats(1, 2, 3)})
    module, arrays = import_model(proto), (normal(3), normal(3, seed=1))
    assert list(module["main"].attrs["tvm_ext.input_names"]) == ["z/in:0", "1.a"]
    assert list(module["main"].attrs["tvm_ext.output_names"]) == ["z", "a:1"]
    assert_match(stock_tvm(module, *arrays), onnx_runtime(proto, *arrays))


def test_unsorted_and_dead_nodes():
    nodes = [make_node("Neg", ["t"], ["y"]), make_node("Abs", ["x"], ["t"])]
    proto = model([*nodes, make_node("Mystery", ["x"], ["unused"])], {"x": X})
    assert_match(stock_tvm(import_model(proto), X), [-np.abs(X)])


def test_local_functions_are_inlined():
    proto = model([make_node("Flip", ["x"], ["y"], domain="mine")], {"x": X})
    body, opsets = [make_node("Neg", ["a"], ["b"])], [helper.make_opsetid("", 18)]
    proto.functions.append(helper.make_function("mine", "Flip", ["a"], ["b"], body, opsets))
    assert_match(stock_tvm(import_model(proto), X), [-X])


def saved_with_external_data(folder, location="poids é.bin"):
    folder.mkdir()
    proto, path = single("Conv", X, normal(3, 2, 3, 3)), folder / "mon modèle.ONNX"
    (weight,) = proto.graph.initializer
    (folder / "poids é.bin").write_bytes(b"head" + weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location, 4, len(weight.raw_data))
    weight.ClearField("raw_data")
    path.write_bytes(proto.SerializeToString())
    return path


def test_external_data_and_awkward_paths(tmp_path):
    module = import_model(saved_with_external_data(tmp_path / "un dossier"))
    assert_match(stock_tvm(module, X), onnx_runtime(single("Conv", X, normal(3, 2, 3, 3)), X))


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, route):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(bytes(1000))
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "link"}[route]
    path = saved_with_external_data(tmp_path / "model", location)
    (path.parent / "link").symlink_to(outside)
    with pytest.raises(Error, match="outside the model's folder"):
        import_model(path)


def test_truncated_or_missing_external_data(tmp_path):
    path = saved_with_external_data(tmp_path / "model")
    (path.parent / "poids é.bin").write_bytes(bytes(20))
    with pytest.raises(Error, match="truncated"):
        import_model(path)
    (path.parent / "poids é.bin").unlink()
    with pytest.raises(Error, match="missing"):
        import_model(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.onnx", None, "no file"),
        ("empty.onnx", b"", "empty"),
        ("text.onnx", b"hello, world", "not a valid ONNX"),
        ("text.tflite", b"hello, world", "not a valid TFLite"),
        ("text.pt2", b"hello, world", "not a valid PyTorch"),
        ("photo.png", b"\x89PNG\r\n", "not a model"),
        ("lfs.onnx", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("net.PT", b"anything", "pickled PyTorch"),
        ("saved_model.pb", b"\x08\x01\x12", r"inner file(.|\n)*folder"),
        ("renamed.pb", b"\x08\x01\x12", "inner file"),
        ("model.ckpt.index", b"\0\0", "checkpoint, which has weights but no graph"),
        ("model.ckpt-9.data-00000-of-00001", b"\0\0", "checkpoint"),
        ("net.caffemodel", b"\n\x05", "needs its .prototxt"),
    ],
)
def test_bad_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message) as caught:
        import_model(tmp_path / name)
    assert len(str(caught.value).splitlines()) <= 2


def test_folders_and_other_objects(tmp_path):
    with pytest.raises(Error, match="a folder"):
        import_model(tmp_path)
    (tmp_path / "checkpoint").touch()
    (tmp_path / "net.ckpt.index").touch()
    for path in (tmp_path, tmp_path / "net.ckpt"):
        with pytest.raises(Error, match="checkpoint, which has weights but no graph"):
            import_model(path)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(Error, match=r"saved_model\.pb is empty"):
        import_model(tmp_path)
    with pytest.raises(Error, match="Cannot import a list"):
        import_model([])


def test_a_truncated_file_is_refused_wherever_it_ends(tmp_path):
    content, path = single("Add", X, floats(1)).SerializeToString(), tmp_path / "cut.onnx"
    for length in range(1, len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(Error, match="truncated"):
            import_model(path)


def test_every_unsupported_operator_is_listed_with_its_nodes():
    nodes = [
        make_node("Det", ["x"], ["a"], "first"),
        make_node("Det", ["a"], ["b"], "second"),
        make_node("Relu", ["b"], ["y"], "third", domain="vendor"),
    ]
    with pytest.raises(Error, match=r"Det \('first', 'second'\); vendor.Relu \('third'\)"):
        import_model(model(nodes, {"x": X}))


def huge_initializer():
    proto = single("Add", X, floats(1))
    proto.graph.initializer[0].dims[:] = [2**20, 2**20]
    return proto


def huge_constant():
    nodes = [make_node("ConstantOfShape", ["shape"], ["c"]), make_node("Add", ["x", "c"], ["y"])]
    return model(nodes, {"x": [1]}, weights={"shape": ints(2**20, 2**20)})


def many_large_initializers():
    proto = single("Sum", X, floats(1), floats(1), floats(1))
    for tensor in proto.graph.initializer:
        tensor.dims[:] = [2**31 - 1]
    return proto


REFUSED = {
    "input": (single("Relu", [2**20, 2**20]), "over the limit"),
    "initializer": (huge_initializer(), "over the limit"),
    "constant": (huge_constant(), "over the limit"),
    "total": (many_large_initializers(), "over the limit of 16 GiB"),
    "resize": (single("Resize", X, None, floats(1, 1, 1e9, 1e9)), "over the limit"),
    "expand": (single("Expand", [1], ints(2**20, 2**20)), "over the limit"),
    "dropout": (single("Dropout", X, np.float32(0.5), np.True_), "training mode"),
    "channels": (single("Conv", X, normal(3, 5, 1, 1)), "Conv node 'only'"),
    "small image": (single("Conv", X, normal(3, 2, 5, 5)), "does not fit"),
    "reshape": (single("Reshape", X, ints(5, -1)), r"cannot reshape \[1, 2, 4, 4\]"),
    "mode": (single("Resize", X, None, floats(1, 1, 2, 2), mode="area"), "mode is 'area'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_is_short_and_quiet(name, capfd):
    proto, message = REFUSED[name]
    with pytest.raises(Error, match=message) as caught:
        import_model(proto)
    assert len(str(caught.value).splitlines()) <= 2
    del caught
    gc.collect()
    assert capfd.readouterr() == ("", "")


def test_a_symbolic_batch_defaults_to_one():
    with pytest.warns(Notice, match=r"using 1.*x:\[1,3\]"):
        assert input_shapes(import_model(single("Relu", ["batch", 3]))) == [[1, 3]]


def test_inputs_share_a_symbol():
    proto = model([make_node("Add", ["a", "b"], ["y"])], {"a": ["n", "m"], "b": ["n", "m"]})
    assert input_shapes(import_model(proto, {"a": (4, 5)})) == [[4, 5], [4, 5]]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, r'--input-shapes "x:\[1,3,224,224\]"'),
        ({"y": (1, 3, 8, 8)}, "no input named 'y'"),
        ({"x": (3, 8, 8)}, "has 4 axes"),
        ({"x": (1, 3, 0, 8)}, "cannot have shape"),
        ({"x": (1, 3, 8.5, 8)}, "as input shapes"),
        ([1, 3, 8, 8], "as input shapes"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(Error, match=message):
        import_model(single("Relu", ["batch", 3, "height", None]), shapes)


def test_parse_input_shapes():
    parsed = parse_input_shapes(" x:[1,3,224,224] b/c:0:[1, 2], my input : [ 7 ] s:[]")
    assert parsed == {"x": (1, 3, 224, 224), "b/c:0": (1, 2), "my input": (7,), "s": ()}


@pytest.mark.parametrize(
    "text", ["", "x", "[1,2]", "x:[1,2", "x:[1,-2]", "x:[0]", "x:[1] x:[2]", "x:[1] y"]
)
def test_bad_input_shapes_text(text):
    with pytest.raises(Error, match="--input-shapes"):
        parse_input_shapes(text)


def test_a_size_that_is_no_name():
    with pytest.raises(Error, match="'a-1' is neither a positive size nor the name of one"):
        parse_input_shapes("x:[a-1]")


def test_without_tensorflow_the_message_says_how_to_install_it(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tvm_ext.frontends.tensorflow")]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("keras", "tensorflow"):
        monkeypatch.setitem(sys.modules, name, None)
    (tmp_path / "net.pb").write_bytes(b"\n\x20")
    with pytest.raises(Error, match=r"pip install 'tvm_ext\[tensorflow\]'"):
        import_model(tmp_path / "net.pb")
