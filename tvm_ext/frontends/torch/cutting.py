"""An exported program with other outputs."""

import dataclasses
import warnings

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import Shapes
from tvm_ext.frontends.torch import model as torch_model
from tvm_ext.frontends.torch import ops as torch_ops


def cut(
    model: torch.nn.Module | ExportedProgram,
    shapes: Shapes,
    example_inputs: object,
    reading: Reading,
) -> ExportedProgram:
    """The names are those of its outputs, or of its nodes as our messages give them."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # Decomposing again, into nothing new, makes a copy that is ours to change.
        whole = torch_ops.decomposed(torch_model.exported(model, shapes, example_inputs))
        program = whole.run_decompositions({})
    graph, specs = program.graph, program.graph_signature.output_specs
    pairs = list(zip(specs, graph.output_node().args[0], strict=True))
    own = (node for spec, node in pairs if spec.kind == OutputKind.USER_OUTPUT)
    nodes = {x.name: x for x in graph.nodes if isinstance(x.meta.get("val"), torch.Tensor)}
    nodes |= {name: x for name, x in zip(torch_model.output_names(program), own, strict=True) if x}
    reading.check_outputs(nodes)
    chosen = {name: nodes[name] for name in reading.output_names}
    graph.output_node().args = (tuple(chosen.values()),)
    specs[:] = [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(x.name), None) for x in chosen.values()
    ]
    entry, returned = program.module_call_graph[0], torch.utils._pytree.tree_structure(chosen)
    entry.signature = dataclasses.replace(entry.signature, out_spec=returned)
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program
