"""SavedModels, Keras models and traced functions, each as a `Function`."""

import json
import re
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvm_ext.frontends import formats
from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import Shapes
from tvm_ext.frontends.tensorflow import graphs
from tvm_ext.frontends.tensorflow.graphs import Function
from tvm_ext.frontends.tensorflow.library import Concrete, frozen, keras, tf
from tvm_ext.support.errors import Error, suggest

#: Keras would restore these from stored bytecode, from a pickle or from another file.
_CODE = re.compile(r'"class_name": "(Lambda|__lambda__|TorchModuleWrapper|TFSMLayer)"')


def spec(
    shape: Sequence[object], dtype: tf.DType = tf.float32, name: str | None = None
) -> tf.TensorSpec:
    """TensorFlow knows of a named size only that it is open."""
    return tf.TensorSpec([size if isinstance(size, int) else None for size in shape], dtype, name)


def saved_model(folder: Path, reading: Reading) -> Function:
    graphs.check_saved(folder)
    loaded = tf.saved_model.load(str(folder))
    names = list(loaded.signatures)
    usual = "serving_default" if len(names) != 1 else names[0]
    name = usual if reading.signature is None else reading.signature
    if name not in names:
        raise Error(
            f"{folder} has no signature {name!r}.",
            f"Name one with --signature (in Python, signature=). {suggest(name, names)}",
        )
    return concrete(loaded.signatures[name], reading)


def concrete(traced: Concrete, reading: Reading) -> Function:
    """An output's name is the function's own for it, or that of any node within."""
    function = frozen(traced)
    specs = tf.nest.flatten(traced.structured_input_signature)
    names = [each.name for each in specs if isinstance(each, tf.TensorSpec)]
    # A SavedModel's signature knows its inputs by their keywords.
    if len(keywords := traced.structured_input_signature[1]) == len(names) == len(specs):
        names = sorted(keywords)
    ports = {name or x.op.name: x for name, x in zip(names, function.inputs, strict=True)}
    own = dict(zip(_output_names(traced.structured_outputs), function.outputs, strict=True))
    wanted = reading.output_names or tuple(own)
    graph = function.graph.as_graph_def()
    Reading(tuple(x.partition(":")[0] for x in wanted if x not in own)).check_outputs(
        [*own, *(x.name for x in graph.node)]
    )
    tensors = tuple(own[name].name if name in own else name for name in wanted)
    inner = graphs.function(graph, {x.name: () for x in ports.values()}, Reading(tensors))
    by_tensor = {x.name: name for name, x in ports.items()}
    return Function(inner.call, {by_tensor[x]: spec for x, spec in inner.inputs.items()}, wanted)


def _output_names(results: object) -> list[str]:
    """The keys of a returned dict, which TensorFlow sorts; else output_0, output_1 and so on."""
    count = sum(each is not None for each in tf.nest.flatten(results))
    if isinstance(results, Mapping) and len(results) == count:
        return sorted(results)
    return [f"output_{number}" for number in range(count)]


def traced(
    function: tf.types.experimental.PolymorphicFunction,
    shapes: Shapes,
    examples: object,
    reading: Reading,
) -> Function:
    """A `tf.function`, traced on its own signature, on example inputs, or on float32 `shapes`."""
    if examples is not None:
        given = examples if isinstance(examples, Mapping | tuple | list) else [examples]
        given = tf.nest.map_structure(lambda x: tf.TensorSpec.from_tensor(tf.constant(x)), given)
    elif function.input_signature is not None:
        given = ()
    elif shapes:
        given = {name: spec(shape, name=name) for name, shape in shapes.items()}
    else:
        raise Error(
            "A tf.function needs an input_signature, example inputs or input shapes.",
            'Give one of them, such as shapes={"x": (1, 224, 224, 3)}.',
        )
    args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
    return concrete(function.get_concrete_function(*args, **kwargs), reading)


def keras_file(path: Path) -> keras.Model:
    is_zip = zipfile.is_zipfile(path)
    if found := _CODE.search(json.dumps(json.loads(_keras_config(path, is_zip)))):
        kind = found[1].strip("_").replace("lambda", "Lambda")
        raise Error(
            f"{path} has a {kind} layer, which is never loaded: it can run any code.",
            "If you trust it, load it with Keras yourself, and compile that model.",
        )
    with tempfile.TemporaryDirectory() as folder:
        # Keras goes by the extension alone.
        (link := Path(folder, "model.keras" if is_zip else "model.h5")).symlink_to(path.resolve())
        try:
            return keras.saving.load_model(link, compile=False, safe_mode=True)
        except Exception as error:  # Each layer's own code reads its configuration.
            reason = str(error).strip().partition("\n")[0][:300]
            raise Error(
                f"Keras cannot load {path}: {reason}",
                "If it has layers of your own, load it with Keras, and compile that model.",
            ) from error


def _keras_config(path: Path, is_zip: bool) -> str | bytes:
    import h5py

    try:
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                return archive.read("config.json")
        with path.open("rb") as file, h5py.File(file) as stored:
            config: str | None = stored.attrs.get("model_config")
    except (OSError, KeyError, zipfile.BadZipFile):
        raise formats.damaged(path, "Keras") from None
    if config is None:
        raise Error(f"{path} holds weights, but no model.", "Save it with model.save('net.keras').")
    return config


def keras_model(model: keras.Model, shapes: Shapes, reading: Reading) -> Function:
    """Inputs and outputs have the names of their layers, or the keys of their dicts."""
    if keras.backend.backend() != "tensorflow":
        raise Error(f"Keras runs on {keras.backend.backend()}.", "Set KERAS_BACKEND=tensorflow.")
    if not getattr(model, "inputs", None):
        names = list(shapes)
        if not names:
            raise Error("This Keras model does not declare its inputs.", "Give their shapes.")
        specs = [spec(shapes[name], name=name) for name in names]
        whole = tf.function(lambda *x: model(list(x) if x[1:] else x[0], training=False))
        return concrete(whole.get_concrete_function(*specs), reading)
    inputs, own = _ends(model)
    reading.check_outputs([*own, *(layer.name for layer in model.layers)])
    wanted = reading.output_names or tuple(own)
    results = [
        own[x] if x in own else tf.nest.flatten(model.get_layer(x).output)[0] for x in wanted
    ]
    part = keras.Model(list(inputs.values()), results)

    def call(*tensors: tf.Tensor) -> Sequence[tf.Tensor]:
        return tf.nest.flatten(part(list(tensors), training=False))

    return Function(
        call, {name: tf.TensorSpec(x.shape, x.dtype) for name, x in inputs.items()}, wanted
    )


def _ends(model: keras.Model) -> tuple[dict[str, keras.KerasTensor], dict[str, keras.KerasTensor]]:
    """Its inputs and its outputs, by name."""
    inputs = {each.name: each for each in model.inputs}
    if isinstance(model, keras.Sequential):
        return inputs, {model.layers[-1].name: model.outputs[0]}
    inputs = dict(model.input) if isinstance(model.input, Mapping) else inputs
    if isinstance(model.output, Mapping):
        return inputs, dict(model.output)
    # A layer may give several.
    names = model.output_names
    numbered = (
        f"{x}_{names[:at].count(x)}" if x in names[:at] else x for at, x in enumerate(names)
    )
    return inputs, dict(zip(numbered, model.outputs, strict=True))
