#!/usr/bin/env python3
"""Write small quantised models, each with its inputs, for `check_onnx.py`.

Some have one node of `com.microsoft`. The others are float networks after ONNX Runtime's quantiser, in each of its forms.

quantised_models.py FOLDER
"""

import itertools
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
from check_onnx import Tensors, save
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from operator_models import RANDOM, Node, floats, integers, write

import onnx
from onnx import helper, numpy_helper

BYTES = [np.uint8, np.int8]
# ONNX Runtime rounds some results by another route, so a few codes differ by one.
FEW_CODES = 0.01


def codes(kind: type, *shape: int) -> np.ndarray:
    limits: np.iinfo = np.iinfo(kind)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(kind)


def weights(kind: type, *shape: int) -> np.ndarray:
    """Signed ones have seven bits, since ONNX Runtime's sums otherwise saturate on a CPU without VNNI."""
    return codes(kind, *shape) // (2 if kind == np.int8 else 1)


def affine(kind: type, scale: float, *shape: int) -> list[np.ndarray]:
    """A scale near `scale`, and a zero point near the middle."""
    middle = 128 if kind == np.uint8 else 0
    return [np.array(scale * RANDOM.uniform(0.8, 1.2, shape), np.float32), np.array(integers(9, *shape) + middle, kind)]


def operand(kind: type, *shape: int) -> list[np.ndarray]:
    return [codes(kind, *shape), *affine(kind, 0.02)]


def on_bytes() -> Iterator[Node]:
    for kind in BYTES:
        letter = "u" if kind == np.uint8 else "s"
        x, result = operand(kind, 2, 5, 9, 11), affine(kind, 0.03)
        for op, shape in itertools.product(["QLinearAdd", "QLinearMul"], [(2, 5, 9, 11), (5, 1, 11), ()]):
            yield Node(op, [*x, *operand(kind, *shape), *result], outputs=letter)
        yield Node("QLinearSigmoid", [*x, *affine(kind, 0.01)], outputs=letter)
        yield Node("QLinearLeakyRelu", [*x, *result], {"alpha": 0.3}, letter)
        shares: list[np.ndarray] = [np.array(1 / 256, np.float32), np.array(np.iinfo(kind).min, kind)]
        for axis, opset in [(-1, 13), (1, 13)]:
            yield Node("QLinearSoftmax", [*x, *shares], {"axis": axis, "opset": opset}, letter)
        for last in [0, 1]:
            yield Node("QLinearGlobalAveragePool", [*x, *affine(kind, 0.004)], {"channels_last": last}, letter)
            window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "channels_last": last}
            for counted in [0, 1]:
                yield Node("QLinearAveragePool", [*x, *result], {**window, "count_include_pad": counted}, letter)
        yield Node("QLinearConcat", [*result, *x, *operand(kind, 2, 3, 9, 11), x[0], *result], {"axis": 1}, letter)
        yield Node("QLinearWhere", [integers(2, 9, 11) > 0, *x, *operand(kind, 2, 5, 9, 11), *result], outputs=letter)
        yield Node("QuantizeLinear", [floats(7, 33), *result], outputs=letter)
        yield Node("DequantizeLinear", [*x])


def products() -> Iterator[Node]:
    for (left, right), columns in itertools.product(
        [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)], [(), (19,)]
    ):
        letter = "u" if left == np.uint8 else "s"
        a, b = operand(left, 7, 37), [weights(right, 37, 19), *affine(right, 0.01, *columns)]
        bias = integers(999, 19)
        yield Node("QGemm", [*a, *b, bias, *affine(left, 0.2)], {"alpha": 0.5}, letter)
        yield Node("QGemm", [a[0].T, *a[1:], b[0].T, *b[1:], bias], {"transA": 1, "transB": 1})
        yield Node("MatMulIntegerToFloat", [codes(left, 2, 7, 37), b[0], a[1], b[1], a[2], b[2], floats(19)])
        yield Node("DynamicQuantizeMatMul", [floats(2, 7, 37), *b, floats(19)])
        yield Node("DynamicQuantizeMatMul", [floats(37), *b[:2]])
        kernel = [weights(right, 19, 6, 3, 2), b[1], np.full(columns, b[2].flat[0])]
        window = {"pads": [1, 0, 1, 1], "strides": [2, 1], "channels_last": 1}
        yield Node("QLinearConv", [*operand(left, 2, 9, 8, 6), *kernel, *affine(left, 0.2), bias], window, letter)


def layers() -> Iterator[Node]:
    for kind, columns in itertools.product(BYTES, [(), (54,)]):
        x, scale, zero = operand(np.uint8, 2, 5, 20)
        own = affine(kind, 0.002, *columns)
        inputs = [x, weights(kind, 20, 54), floats(54), scale, own[0], np.array([3, 5], np.int32), zero, own[1]]
        yield Node("QAttention", [*inputs], {"num_heads": 3, "unidirectional": int(kind == np.int8)})
    tables = [operand(np.uint8, *shape) for shape in [(11, 37), (8, 37), (2, 37), (37,), (37,)]]
    parts = [[table[part] for table in tables] for part in range(3)]
    tokens, segments, mask = (integers(limit, 2, 5) for limit in (11, 2, 2))
    yield Node("QEmbedLayerNormalization", [tokens, segments, *parts[0], mask, *parts[1], *parts[2]], outputs="fi")


def packed(values: np.ndarray, bits: int) -> np.ndarray:
    """Codes of so many bits along the last axis, with the first in the lowest."""
    each = 8 // bits
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % each)])
    return (values.reshape(*values.shape[:-1], -1, each) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def blocks() -> Iterator[Node]:
    rows, terms = 37, 150
    for bits, size, level, has_zeros, count in itertools.product([4, 8], [16, 32, 128], [0, 4], [False, True], [1, 7]):
        groups = -(-terms // size)
        stored = packed(integers(1 << bits, rows, groups, size), bits)
        zeros = packed(integers(1 << bits, rows, groups), bits) if has_zeros else None
        sizes = {"K": terms, "N": rows, "bits": bits, "block_size": size, "accuracy_level": level}
        inputs = [floats(1, count, terms), stored, floats(rows, groups), zeros, None, floats(rows)]
        yield Node("MatMulNBits", inputs, sizes, tolerance=0.02 if level else None)
    sizes = {"K": 64, "N": rows, "bits": 4, "block_size": 32}
    inputs = [floats(3, 64), codes(np.uint8, rows, 2, 16), floats(rows * 2)]
    yield Node("MatMulNBits", [*inputs, floats(rows * 2)], sizes)
    yield Node("MatMulNBits", [*inputs, None, RANDOM.permutation(64).astype(np.int32) // 32], sizes)
    yield Node("MatMulNBits", [inputs[0], codes(np.uint8, rows, 2, 8), inputs[2]], {**sizes, "bits": 2})
    for bits, has_zeros in itertools.product([4, 8], [False, True]):
        zeros = packed(integers(1 << bits, rows, 3), bits) if has_zeros else None
        inputs = [packed(integers(1 << bits, rows, 96), bits), integers(2 * rows, 2, 5) - rows, floats(rows, 3), zeros]
        yield Node("GatherBlockQuantized", inputs, {"bits": bits, "block_size": 32})
    for kind, gathered, blocked in itertools.product([ml_dtypes.int4, ml_dtypes.uint4], [0, 1], [0, 1]):
        shape = [-(-size // 16) if axis == blocked else size for axis, size in enumerate([40, 50])]
        table, middles = (integers(16, *own).astype(kind) for own in [(40, 50), shape])
        axes = {"gather_axis": gathered, "quantize_axis": blocked, "block_size": 16}
        yield Node("GatherBlockQuantized", [table, integers(40, 2, 5), floats(*shape), middles], axes, opset=21)


class Network:
    """A float model that is being written. Its input is `x`."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add(self, op: str, *inputs: str | np.ndarray, **attributes: int | list[int] | str) -> str:
        name = f"{op}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{index}" for index, x in enumerate(inputs)]
        pairs = zip(inputs, names, strict=True)
        self.initializers += [numpy_helper.from_array(x, own) for x, own in pairs if isinstance(x, np.ndarray)]
        self.nodes.append(helper.make_node(op, names, [name], name, None, None, None, **attributes))
        return name

    def conv(self, x: str, *kernel: int, op: str = "Conv", **window: int | list[int]) -> str:
        terms = int(np.prod(kernel[1:]))
        return self.add(op, x, floats(*kernel) * (2 / terms) ** 0.5, floats(kernel[op != "Conv"]) / 4, **window)

    def linear(self, x: str, terms: int, outputs: int) -> str:
        return self.add("Add", self.add("MatMul", x, floats(terms, outputs) / terms**0.5), floats(outputs) / 4)

    def model(self) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        y = helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "main", [x], [y], self.initializers)
        return onnx.shape_inference.infer_shapes(
            helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
        )


def pictures() -> Network:
    net = Network(3, 3, 37, 30)
    x = net.add("Relu", net.conv("x", 19, 3, 5, 5, pads=[2] * 4, strides=[2, 1]))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[1, 2], pads=[1] * 4)
    wide = net.add("Clip", net.conv(x, 50, 19, 1, 1), np.array(0, "f"), np.array(6, "f"))
    wide = net.conv(wide, 50, 1, 3, 3, group=50, pads=[1] * 4)
    wide = net.add("Mul", wide, net.add("Sigmoid", wide))
    gate = net.add("Sigmoid", net.conv(net.add("GlobalAveragePool", wide), 50, 50, 1, 1))
    x = net.add("Add", x, net.conv(net.add("Mul", wide, gate), 19, 50, 1, 1))
    dilated = net.add("LeakyRelu", net.conv(x, 11, 19, 3, 3, pads=[2] * 4, dilations=[2, 2]))
    x = net.add("AveragePool", net.add("Concat", x, dilated, axis=1), kernel_shape=[2, 2])
    x = net.conv(net.conv(x, 30, 1, 5, 5, group=30, pads=[2] * 4, strides=[2, 2]), 21, 10, 3, 2, group=3)
    x = net.conv(x, 21, 6, 2, 2, op="ConvTranspose", strides=[2, 2])
    net.add("Gemm", net.add("Flatten", x), floats(200, 1008) / 30, floats(200), transB=1)
    return net


def encoder() -> Network:
    net = Network(2, 20, 23)
    x = net.add("Transpose", net.add("Relu", net.conv("x", 48, 20, 3, pads=[1, 1])), perm=[0, 2, 1])
    heads = [net.add("Reshape", net.linear(x, 48, 48), np.array([2, 23, 3, 16])) for _ in "qkv"]
    q, k, v = (
        net.add("Transpose", own, perm=[0, 2, 1 + 2 * is_key, 3 - 2 * is_key])
        for own, is_key in zip(heads, [0, 1, 0], strict=True)
    )
    scores = net.add("Mul", net.add("MatMul", q, k), np.array(0.25, "f"))
    mixed = net.add("Transpose", net.add("MatMul", net.add("Softmax", scores), v), perm=[0, 2, 1, 3])
    x = net.add("Add", x, net.linear(net.add("Reshape", mixed, np.array([2, 23, 48])), 48, 48))
    x = net.add("LayerNormalization", x, floats(48), floats(48))
    net.add("Add", x, net.linear(net.add("Tanh", net.linear(x, 48, 101)), 101, 48))
    return net


def recurrent() -> Network:
    net = Network(9, 5, 21)
    gates = [floats(2, 68, 21) / 5, floats(2, 68, 17) / 5, floats(2, 136)]
    net.add("LSTM", "x", *gates, hidden_size=17, direction="bidirectional")
    return net


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs: Tensors) -> None:
        self.left = [inputs]

    def get_next(self) -> Tensors | None:
        return self.left.pop() if self.left else None


def quantise(net: Network, source: Path, forms: list[QuantFormat | None]) -> None:
    """A form of None is the dynamic one."""
    onnx.save(net.model(), source)
    inputs = {"x": floats(*net.shape)}
    save(source.with_suffix(".inputs.safetensors"), inputs)
    unsigned, signed = QuantType.QUInt8, QuantType.QInt8
    kinds = [(unsigned, unsigned), (unsigned, signed), (signed, signed)]
    for form, (left, right), per_channel in itertools.product(forms, kinds, [False, True]):
        path = source.with_stem(f"{source.stem}_{form or 'dynamic'}_{left}_{right}_{per_channel}")
        settings = {"weight_type": right, "per_channel": per_channel, "reduce_range": right == signed}
        if form is None and left == unsigned:
            quantization.quantize_dynamic(source, path, **settings)
        elif form == QuantFormat.QDQ or (form is not None and not (per_channel and right == unsigned)):
            quantization.quantize_static(source, path, Samples(inputs), form, activation_type=left, **settings)
        else:
            continue
        save(path.with_suffix(".inputs.safetensors"), inputs)
        path.with_suffix(".json").write_text(json.dumps({"rounds": source.stem}))


def main() -> None:
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for family in [on_bytes, products, layers, blocks]:
        for index, node in enumerate(family()):
            if node.outputs in "us":
                node.tolerance = FEW_CODES
            write(node, folder / f"{node.op}_{index}.onnx")
            write(node, folder / f"{node.op}_{index}_stored.onnx", stores_weights=True)
    for network in [pictures, encoder]:
        quantise(network(), folder / f"{network.__name__}.onnx", [None, *QuantFormat])
    quantise(recurrent(), folder / "recurrent.onnx", [None])


if __name__ == "__main__":
    main()
