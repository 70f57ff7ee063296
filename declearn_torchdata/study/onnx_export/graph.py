"""The ONNX nodes that go before and after a traced module."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

ML = "ai.onnx.ml"
OPSETS = {"": 20, ML: 2}  # the first with regular expressions


class Graph:
    """A value is known by its name. Any other operand becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self.outputs: list[onnx.ValueInfoProto] = []

    def __call__(self, op: str, *operands: Any, into: str = "", **attributes: Any) -> str:
        names = [one if isinstance(one, str) else self._constant(one) for one in operands]
        name = into or f"schema/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def _constant(self, values: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(values)))

    def input(self, name: str, kind: int, shape: list[int], meaning: str) -> str:
        info = helper.make_tensor_value_info(name, kind, ["rows", *shape], meaning)
        return self.inputs.setdefault(name, info).name

    def output(self, name: str, values: str, kind: int, meaning: str) -> None:
        self("Identity", values, into=name)
        self.outputs.append(helper.make_tensor_value_info(name, kind, ["rows"], meaning))

    def any(self, conditions: list[str]) -> str:
        found, *others = conditions
        for other in others:
            found = self("Or", found, other)
        return found
