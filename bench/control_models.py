#!/usr/bin/env python3
"""Write small models with `If` and `Loop`, each with its inputs, for `check_onnx.py --compiled`.

control_models.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from check_onnx import Tensors, save

import onnx
from onnx import parser

# A loop's body that adds 1 to its state until that reaches `limit`.
COUNTING = """<body = count (int64 i, bool go, float s) => (bool again, float next) {
    next = Add(s, one)
    again = Less(next, limit)
}>"""
NEGATED = "else_branch = negated () => (float[n] r) { r = Neg(x) }"

VECTOR = np.array([1, 2, 3, 4], np.float32)
FLAGS = [{"x": VECTOR, "flag": np.array(flag)} for flag in (True, False)]
LIMITS = [{"x": np.array(0, np.float32), "limit": np.array(limit, np.float32)} for limit in (3, 40, -1)]

# Each graph in ONNX's text format, with the inputs that it is run on.
MODELS: dict[str, tuple[str, list[Tensors]]] = {
    "guarded_root": (
        """(float[2] x) => (float[2] y) <float zero = {0}> {
            least = ReduceMin<keepdims = 0>(x)
            test = Greater(least, zero)
            y = If(test) <
                then_branch = root () => (float[2] r) { r = Sqrt(x) },
                else_branch = twice () => (float[2] r) { r = Add(x, x) }>
        }""",
        [{"x": np.array(x, np.float32)} for x in ([-1, 4], [1, 4])],
    ),
    "shape_by_div_and_gather": (
        f"""(float[n] x, bool flag) => (float[n] y) <int64[1] first = {{0}}, int64[1] two = {{2}}> {{
            y = If(flag) <{NEGATED}, then_branch = halves () => (float[n] r) {{
                shape = Shape(x)
                size = Gather(shape, first)
                half = Div(size, two)
                part = Slice(x, first, half)
                r = Tile(part, two)
            }}>
        }}""",
        FLAGS,
    ),
    "invalid_at_this_size": (
        f"""(float[n] x, bool flag) => (float[n] y) <int64[1] three = {{3}}> {{
            y = If(flag) <{NEGATED}, then_branch = other_size () => (float[3] r) {{ r = Reshape(x, three) }}>
        }}""",
        FLAGS[1:],
    ),
    "gather_from_nothing": (
        f"""(float[n] x, bool flag, float[m] table) => (float[n] y) <int64[4] at = {{0, 0, 0, 0}}> {{
            y = If(flag) <{NEGATED}, then_branch = picked () => (float[4] r) {{ r = Gather(table, at) }}>
        }}""",
        [FLAGS[1] | {"table": np.zeros(0, np.float32)}, FLAGS[0] | {"table": VECTOR}],
    ),
    "break": (
        f"""(float x, float limit) => (float y) <float one = {{1}}, int64 ten = {{10}}> {{
            y = Loop(ten, "", x) {COUNTING}
        }}""",
        LIMITS,
    ),
    "only_a_condition": (
        f"""(float x, float limit) => (float y) <float one = {{1}}> {{
            start = Less(x, limit)
            y = Loop("", start, x) {COUNTING}
        }}""",
        LIMITS,
    ),
    "count_at_run_time": (
        f"""(float x, float limit, int64 n) => (float y) <float one = {{1}}> {{
            start = Less(x, limit)
            y = Loop(n, start, x) {COUNTING}
        }}""",
        [inputs | {"n": np.array(7)} for inputs in LIMITS],
    ),
    "root_until_negative": (
        """(float x) => (float y) <float zero = {0}, float step = {1.5}, int64 five = {5}> {
            start = Greater(x, zero)
            y = Loop(five, start, x) <body = shrink (int64 i, bool go, float s) => (bool again, float next) {
                root = Sqrt(s)
                next = Sub(root, step)
                again = Greater(next, zero)
            }>
        }""",
        [{"x": np.array(x, np.float32)} for x in (1, 30.25, -2)],
    ),
}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, (graph, runs) in MODELS.items():
        model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {graph}')
        for index, inputs in enumerate(runs):
            onnx.save(model, folder / f"{name}_{index}.onnx")
            save(folder / f"{name}_{index}.inputs.safetensors", inputs)


if __name__ == "__main__":
    main()
