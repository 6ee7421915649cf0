#!/usr/bin/env python3
"""Write models of one node, each with its inputs, for `check_onnx.py`.

They cover the forms that ONNX's node tests lack: the domain `com.microsoft`, `RoiAlign`, `DeformConv` and `Det`.

operator_models.py FOLDER
"""

import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from check_onnx import DTYPE_NAMES, save

import onnx
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)
BATCH, HEADS, QUERIES, WIDTH, PAST = 2, 3, 5, 6, 4
HIDDEN = HEADS * WIDTH
LOWEST = float(np.finfo(np.float32).min)


@dataclass
class Node:
    op: str
    inputs: list[np.ndarray | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    # A letter for each output: `f` for floats, `i` for int32, `u` and `s` for bytes, and `-` for one that is left out.
    outputs: str = "f"
    domain: str = "com.microsoft"
    opset: int = 19
    # For the whole result, as `check_onnx.py` takes it. Without one, each element must be close.
    tolerance: float | None = None


def floats(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape).astype(np.float32)


def integers(limit: int, *shape: int) -> np.ndarray:
    return RANDOM.integers(0, limit, shape, np.int32)


def masks(keys: int) -> list[np.ndarray | None]:
    """The forms that both attention operators take. One sample of the flags is padded on the left."""
    lists = [[keys - 2, keys], [2, 3, 0, 2, 5, 0, 2, 5], [[0, 0] + [1] * (keys - 2), [1] * (keys - 1) + [0]]]
    return [None, integers(2, BATCH, QUERIES, keys), *(np.array(mask, np.int32) for mask in lists)]


def attention() -> Iterator[Node]:
    x, weights, bias = floats(BATCH, QUERIES, 7), floats(7, 3 * HIDDEN) / 2, floats(3 * HIDDEN)
    for past, causal in itertools.product([0, PAST], [0, 1]):
        earlier = floats(2, BATCH, HEADS, past, WIDTH) if past else None
        ends_and_starts = np.array([4, QUERIES + past, 0, 2], np.int32)
        for mask in [*masks(past + QUERIES), ends_and_starts, np.array([[0], [1]], np.int32)]:
            settings = {"num_heads": HEADS, "unidirectional": causal, "mask_filter_value": -3.0}
            yield Node("Attention", [x, weights, bias, mask, earlier], settings, "ff")
    padded = masks(QUERIES)[-1]
    yield Node("Attention", [x, weights], {"num_heads": HEADS, "scale": 0.9})
    yield Node("Attention", [x, weights, bias, padded], {"num_heads": HEADS})
    settings = {"num_heads": HEADS, "unidirectional": 1}
    yield Node("Attention", [x, weights, bias, padded], settings | {"mask_filter_value": LOWEST})
    yield Node("Attention", [x[:, :1], weights, bias, None, floats(2, BATCH, HEADS, PAST, WIDTH)], settings, "ff")
    yield Node("Attention", [x, weights, bias], {"num_heads": HEADS, "qkv_hidden_sizes": [12, 12, 30]})
    for samples, heads in itertools.product([1, BATCH], [1, HEADS]):
        yield Node("Attention", [x, weights, bias, padded, None, floats(samples, heads, QUERIES, QUERIES)], settings)


def multi_head_attention() -> Iterator[Node]:
    op, q = "MultiHeadAttention", floats(BATCH, QUERIES, HIDDEN)
    for (keys, past), causal in itertools.product([(QUERIES, 0), (7, 0), (QUERIES, PAST)], [0, 1]):
        k, v = floats(BATCH, keys, HIDDEN), floats(BATCH, keys, HIDDEN)
        earlier = [floats(BATCH, HEADS, past, WIDTH) for _ in "kv" if past]
        for mask, has_bias in zip(masks(past + keys), itertools.cycle([False, True]), strict=False):
            bias = floats(1, HEADS, QUERIES, past + keys) if has_bias else None
            settings = {"num_heads": HEADS, "unidirectional": causal}
            yield Node(op, [q, k, v, floats(3 * HIDDEN), mask, bias, *earlier], settings, "fff")
    k, v = floats(BATCH, 7, HIDDEN), floats(BATCH, 7, 12)
    yield Node(op, [q, k, v, floats(2 * HIDDEN + 12)], {"num_heads": HEADS, "scale": 1.0})
    yield Node(op, [q, k, k, None, masks(7)[-1]], {"num_heads": HEADS, "mask_filter_value": -5.0}, "ffff")
    cached = [floats(BATCH, HEADS, 7, WIDTH) for _ in "kv"]
    yield Node(op, [q, *cached, floats(3 * HIDDEN)], {"num_heads": HEADS})


def group_query_attention() -> Iterator[Node]:
    """A first prompt that is padded, a later prompt, and single tokens at different positions."""
    groups, width = 2, 16
    variants: list[dict[str, Any]] = [
        {},
        {"do_rotary": 1, "scale": 0.3},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 3},
        {"softcap": 2.0},
        {"smooth_softmax": 1, "local_window_size": 2},
    ]
    steps = [(QUERIES, 0, [QUERIES, QUERIES]), (QUERIES, PAST, [QUERIES + PAST]), (1, PAST, [PAST + 1, 3])]
    for (count, past, lengths), settings, is_packed in itertools.product(steps, variants, [False, True]):
        batch = len(lengths)
        parts = [floats(batch, count, heads * width) for heads in [HEADS * groups, groups, groups]]
        inputs: list[np.ndarray | None] = [np.concatenate(parts, 2), None, None] if is_packed else [*parts]
        inputs += [floats(batch, groups, past, width) if past else None for _ in range(2)]
        inputs += [np.array(lengths, np.int32) - 1, np.array(max(lengths), np.int32)]
        inputs += [floats(12, width // 2) if "do_rotary" in settings else None for _ in range(2)]
        if is_packed:
            inputs += [None, floats(batch, 1, count, max(lengths))]
            inputs += [floats(HEADS * groups)] if "smooth_softmax" in settings else []
        yield Node(
            "GroupQueryAttention", inputs, {"num_heads": HEADS * groups, "kv_num_heads": groups, **settings}, "fff"
        )


def rotary_embedding() -> Iterator[Node]:
    inputs = [floats(BATCH, QUERIES, HIDDEN), floats(BATCH, HEADS, QUERIES, WIDTH)]
    positions = [np.array([3]), integers(9, BATCH, QUERIES).astype(np.int64)]
    for x, at, interleaved, turned in itertools.product(inputs, positions, [0, 1], [0, 4]):
        tables = [floats(9, (turned or WIDTH) // 2) for _ in range(2)]
        settings = {"interleaved": interleaved, "rotary_embedding_dim": turned, "num_heads": HEADS if turned else 0}
        yield Node("RotaryEmbedding", [x, at, *tables], settings)


def norms() -> Iterator[Node]:
    x = floats(BATCH, QUERIES, 37)
    scale, shift, bias = floats(3, 37)
    for skip in [floats(*x.shape), floats(1, QUERIES, 37), floats(QUERIES, 37)]:
        yield Node("SkipLayerNormalization", [x, skip, scale, shift, bias], {"epsilon": 0.1}, "ffff")
        yield Node("SkipSimplifiedLayerNormalization", [x, skip, scale, bias], {"epsilon": 0.1}, "ffff")
    for op in ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"]:
        yield Node(op, [x[0] * 1e-6, x[1] * 1e-6, scale], outputs="f--f")
    yield Node("SimplifiedLayerNormalization", [x, scale], {"epsilon": 0.1}, "ff", "", 14)
    yield Node("SimplifiedLayerNormalization", [x, floats(QUERIES, 37)], {"axis": 1}, "f", "", 14)
    yield Node("LayerNormalization", [x, scale, shift], {}, "fff", "", 11)
    tokens, segments, mask = (integers(limit, BATCH, QUERIES) for limit in (11, 2, 2))
    words, places, kinds = floats(11, 37), floats(8, 37), floats(2, 37)
    for positions in [None, integers(8, 1, QUERIES), integers(8, BATCH, QUERIES)]:
        inputs = [tokens, segments, words, places, kinds, scale, shift, mask, positions]
        yield Node("EmbedLayerNormalization", inputs, {"epsilon": 0.1}, "fif")
    yield Node("EmbedLayerNormalization", [tokens, None, words, places, None, scale, shift], outputs="fi")


def activations() -> Iterator[Node]:
    x, bias = 2 * floats(BATCH, QUERIES, 37), floats(37)
    yield from (Node(op, [x]) for op in ["Gelu", "FastGelu", "QuickGelu"])
    yield from (Node(op, [x, bias]) for op in ["BiasGelu", "FastGelu"])
    yield from (Node("QuickGelu", [x], {"alpha": alpha}) for alpha in [1.0, -0.5])


def products() -> Iterator[Node]:
    def stored(matrices: np.ndarray, transposed: int, rows_first: int) -> np.ndarray:
        matrices = matrices.swapaxes(-1, -2) if transposed else matrices
        return np.moveaxis(matrices, -2, 0) if rows_first else matrices

    for flags in itertools.product([0, 1], repeat=4):
        inputs: list[np.ndarray | None] = [
            stored(floats(2, 3, 5, 7), *flags[:2]),
            stored(floats(2, 3, 7, 4), *flags[2:]),
        ]
        settings = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags, strict=True))
        yield Node("FusedMatMul", inputs, {**settings, "alpha": 0.3})
    yield Node("FusedMatMul", [floats(7), floats(2, 4, 7)], {"transA": 1, "transB": 1})
    names = "Relu Tanh Sigmoid LeakyRelu HardSigmoid Elu Selu Celu Softplus Softsign ScaledTanh ParametricSoftplus"
    for name in [*names.split(), "ThresholdedRelu"]:
        parameters = {"activation_alpha": 0.4, "activation_beta": 0.3, "activation_gamma": 1.5}
        scales = {"transB": 1, "alpha": 0.5, "beta": 2.0}
        yield Node("FusedGemm", [floats(5, 7), floats(3, 7), floats(3)], {"activation": name, **parameters, **scales})
    lists = {"Relu": [], "Tanh": [], "Sigmoid": [], "HardSwish": [], "LeakyRelu": [0.2], "HardSigmoid": [0.2, 0.4]}
    for (name, numbers), has_sum in itertools.product([*lists.items(), ("Clip", [-0.5, 2.0])], [False, True]):
        inputs = [floats(2, 4, 7, 5), floats(6, 2, 3, 3) / 2, floats(6), floats(2, 6, 4, 5) if has_sum else None]
        window = {"group": 2, "pads": [1] * 4, "strides": [2, 1], "activation": name}
        yield Node("FusedConv", inputs, window | ({"activation_params": numbers} if numbers else {}))


def sampling() -> Iterator[Node]:
    # Some boxes overhang the image, lie outside it, are empty, or have their corners swapped.
    odd = [[4, 4, 4, 4], [-300, -200, 250, 400], [50, 50, 70, 60], [12, 10, 3, 2]]
    corners = RANDOM.uniform(-6, 14, (20, 2))
    boxes = np.array([*np.hstack([corners, corners + RANDOM.uniform(0, 22, (20, 2))]), *odd], np.float32)
    inputs: list[np.ndarray | None] = [floats(2, 147, 9, 11), boxes, integers(2, len(boxes)).astype(np.int64)]
    bins = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    for mode, coordinates, ratio in itertools.product(["avg", "max"], ["half_pixel", "output_half_pixel"], [0, 1, 3]):
        settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "sampling_ratio": ratio}
        yield Node("RoiAlign", inputs, {**bins, **settings}, domain="")
    yield Node("RoiAlign", inputs, bins, domain="", opset=10)
    yield Node("RoiAlign", [inputs[0], boxes[:0], np.zeros(0, np.int64)], bins, domain="")
    for groups, offset_groups, is_full in itertools.product([1, 2], [1, 3], [False, True]):
        taps = offset_groups * 6
        inputs = [floats(2, 6, 7, 8), floats(4, 6 // groups, 3, 2), 2 * floats(2, 2 * taps, 4, 7)]
        inputs += [floats(4), floats(2, taps, 4, 7)] if is_full else []
        window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
        yield Node("DeformConv", inputs, {"group": groups, "offset_group": offset_groups, **window}, domain="")


def determinants() -> Iterator[Node]:
    for matrices in [floats(1, 1), floats(2, 3, 7, 7), np.eye(4, dtype=np.float32)[[2, 0, 3, 1]], np.ones((3, 3), "f")]:
        yield Node("Det", [matrices], domain="")


def write(node: Node, path: Path, stores_weights: bool = False) -> None:
    """With `stores_weights`, all inputs but the first are initializers. So is any that a tensor file cannot hold."""
    names = [f"x{index}" if x is not None else "" for index, x in enumerate(node.inputs)]
    inputs = {name: x for name, x in zip(names, node.inputs, strict=True) if x is not None}
    given = [name for name, x in inputs.items() if x.dtype in DTYPE_NAMES][: 1 if stores_weights else None]
    stored = [numpy_helper.from_array(inputs.pop(name), name) for name in list(inputs) if name not in given]
    results = [f"y{index}" if kind != "-" else "" for index, kind in enumerate(node.outputs)]
    types = {
        "f": onnx.TensorProto.FLOAT,
        "i": onnx.TensorProto.INT32,
        "u": onnx.TensorProto.UINT8,
        "s": onnx.TensorProto.INT8,
    }
    graph = helper.make_graph(
        [helper.make_node(node.op, names, results, domain=node.domain, **node.attributes)],
        "main",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in inputs.items()
        ],
        [
            helper.make_tensor_value_info(y, types[kind], None)
            for y, kind in zip(results, node.outputs, strict=True)
            if y
        ],
        stored,
    )
    opsets = [helper.make_opsetid("", node.opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), path)
    save(path.with_suffix(".inputs.safetensors"), inputs)
    if node.tolerance:
        path.with_suffix(".json").write_text(json.dumps({"tolerance": node.tolerance}))


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    families = [attention, multi_head_attention, group_query_attention, rotary_embedding]
    families += [norms, activations, products, sampling, determinants]
    for family in families:
        for index, node in enumerate(family()):
            write(node, folder / f"{node.op}_{index}.onnx")


if __name__ == "__main__":
    main()
