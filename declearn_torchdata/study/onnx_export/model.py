"""Join a schema's encoding, a traced module and the answers of `predict` in one ONNX model."""

import json
import math
import warnings

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper
from torch import nn

from ...cohort.values import beside_outcomes
from ...errors import OptionError, show, show_some
from ...privacy.core.queries.targets import rates_of
from ...sampling.global_rng import seeded_globals
from ...schema.rules import Rule
from ..analyses.measured import meaning_notes
from ..definition import Study
from ..factory import example_inputs, input_fields
from ..scoring import outputs_of
from .encoding import encode_field, missing_numbers
from .graph import OPSETS, Graph

_ABOUT = (
    "Give each input one raw value for each row, under its field's name and in the study's unit. "
    "Missing codes, clipping, logs, scaling and the spellings of categories are built in. The "
    "caller works out derived fields, decodes files, runs encoders, converts a site's own names "
    "and units, and checks that a row belongs to the study's cohort. A row that lacks a needed "
    'value, or has a category that the schema does not allow, gets NaN, and "" for a class.'
)


def onnx_model(study: Study, module: nn.Module) -> onnx.ModelProto:
    model, op, lacking = _traced(study, module), Graph(), []
    for fields, taken in zip(input_fields(study.schema), model.graph.input, strict=True):
        kind = taken.type.tensor_type.elem_type
        parts = [encode_field(op, name, rule, kind) for name, rule in fields.items()]
        op("Concat", *(features for features, _ in parts), axis=1, into=taken.name)
        lacking += [mask for _, masks in parts for mask in masks]
    op.nodes += model.graph.node
    outputs = op("Flatten", op("Cast", model.graph.output[0].name, to=TensorProto.DOUBLE))
    _answer(op, outputs, op.any(lacking) if lacking else op("Identity", False), study)
    if clashes := [one.name for one in op.outputs if one.name in op.inputs]:
        raise OptionError(
            f"The field {show_some(clashes)} has the name of an output, which ONNX does not allow. "
            "Rename it in the run's study.toml."
        )
    graph = helper.make_graph(
        op.nodes, study.name, list(op.inputs.values()), op.outputs, model.graph.initializer
    )
    opsets = {one.domain: one.version for one in model.opset_import} | OPSETS
    whole = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(*one) for one in opsets.items()],
        functions=model.functions,
        ir_version=model.ir_version,
        producer_name="declearn-torchdata",
        doc_string=" ".join([_ABOUT, *meaning_notes(*study.target)]),
    )
    # Runtimes show the metadata, but not what an input or an output says of itself.
    about = {f"input.{one.name}": one.doc_string for one in graph.input}
    about |= {f"output.{one.name}": one.doc_string for one in graph.output}
    helper.set_model_props(whole, about | {"schema": json.dumps(study.schema.to_dict())})
    return whole


def _traced(study: Study, module: nn.Module) -> onnx.ModelProto:
    inputs, shapes = example_inputs(module, study), torch.export.ShapesCollection()
    rows = torch.export.Dim("rows")
    for part in inputs:
        shapes[part] = {0: rows}
    try:
        with warnings.catch_warnings(action="ignore"):  # of torch's own workings
            program = torch.onnx.export(
                module,
                tuple(inputs),
                dynamo=True,
                dynamic_shapes=shapes.dynamic_shapes(module, tuple(inputs)),
                opset_version=OPSETS[""],
                verbose=False,
            )
        assert program
        _compare(program, module, inputs)
    except Exception as error:  # the exporter and the runtime have many kinds
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OptionError(
            f"torch cannot export the model of {show(study.factory or study.name)}: {cause}\n"
            "Deploy it from Python instead, with load_run."
        ) from error
    model = compose.add_prefix(program.model_proto, "module/", rename_functions=False)
    for node in model.graph.node:
        del node.metadata_props[:]  # which hold the paths of this machine's files
    return model


def _compare(program: torch.onnx.ONNXProgram, module: nn.Module, like: list[torch.Tensor]) -> None:
    """Tracing can take a value, or the number of rows, for a constant and say nothing."""
    with seeded_globals(0):
        made_up = [(2 * torch.rand(5, *part.shape[1:])).to(part.dtype) for part in like]
    found = program(*made_up)[0].reshape(5, -1).double()
    if not torch.allclose(found, outputs_of(module, made_up), 1e-3, 1e-3, equal_nan=True):
        raise ValueError("in onnxruntime, it gives other outputs than in torch.")


def _answer(op: Graph, outputs: str, lacking: str, study: Study) -> None:
    name, rule = study.target

    def number(title: str, values: str, meaning: str) -> None:
        op.output(title, op("Where", lacking, math.nan, values), TensorProto.DOUBLE, meaning)

    first = op("Gather", outputs, 0, axis=1)
    if rule.time:
        risk = op("Gather", _chances(op, outputs, 2), 1, axis=1)
        number("prediction", risk, f"The risk of {name} by {rule.time} = {rule.horizon:g}.")
    elif rule.count:
        bounds = np.log(rates_of(np.array([-math.inf, math.inf])))
        expected = rate = op("Exp", op("Clip", first, *bounds))
        if rule.exposure:
            expected = op("Mul", rate, _exposure(op, rule.exposure, study))
        number("prediction", expected, f"The expected count of {name}.")
        if rule.exposure:
            number("rate", rate, f"The expected count for one unit of {rule.exposure}.")
    elif names := rule.class_names:
        chances = _chances(op, outputs, len(names))
        likeliest = op("ArgMax", chances, axis=1, keepdims=0)
        is_empty = op("Or", lacking, op("IsNaN", op("ReduceSum", chances, [1], keepdims=0)))
        chosen = op("Gather", np.array([*names, ""], object), op("Where", is_empty, -1, likeliest))
        op.output("prediction", chosen, TensorProto.STRING, f"The likeliest class of {name}.")
        for at, one in enumerate(names):
            number(f"p_{one}", op("Gather", chances, at, axis=1), f"The probability of {one}.")
    else:
        number("prediction", _quantity(op, first, rule), f"{name}, in {rule.unit or 'its unit'}.")


def _chances(op: Graph, outputs: str, classes: int) -> str:
    """A single output is the logit of the second class, so zeros are put before the outputs."""
    logits = op("Slice", op("Pad", outputs, [0, 1, 0, 0]), [-classes], [classes + 1], [1])
    return op("Softmax", logits, axis=1)


def _quantity(op: Graph, output: str, rule: Rule) -> str:
    assert rule.range
    (centre, scale), (low, high) = map(float, rule.scaling), map(float, rule.range)
    values = op("Add", op("Mul", output, scale), centre)
    return op("Clip", op("Add", op("Exp", values), low - 1) if rule.log else values, low, high)


def _exposure(op: Graph, name: str, study: Study) -> str:
    given = op.input(name, TensorProto.DOUBLE, [], "The exposure that the count is predicted for.")
    rule = study.fields[name][1] if name in study.fields else beside_outcomes(study.schema)[name]
    return op("Where", missing_numbers(op, given, rule.missing_codes), math.nan, given)
