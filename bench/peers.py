#!/usr/bin/env python3
"""Time one workload in one peer: `peers.py PEER WORKLOAD [FLAGS]`.

The workload is spelled as the project's own command line. The last line printed
is `{"median_ms": ...}`; exit status 3 says that the peer does not run this job.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Step = Callable[[], object]
THREADS = len(os.sched_getaffinity(0))
NOT_APPLICABLE = 3
DTYPES = {"float": "float32", "half": "float16", "bfloat16": "bfloat16"}


def shape(text: str) -> list[int]:
    return [int(n) for n in text.strip("{}").split(",")]


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("model", nargs="?")
    parser.add_argument("--data-type", default="float")
    parser.add_argument("--phase", default="fwd")
    parser.add_argument("--inference-only", action="store_true")
    parser.add_argument("--dim", action="append", default=[])
    parser.add_argument("--inputs", type=Path)
    parser.add_argument("--weights", default="float")
    parser.add_argument("--past", type=int, default=0)
    for flag in ("field", "kernel-size", "stride"):
        parser.add_argument(f"--{flag}", type=shape, default=[1])
    parser.add_argument("--padding", type=shape, default=[0])
    for flag in [
        "batch-size",
        "input-channels",
        "output-channels",
        "conv-groups",
        "sequence-size",
        "input-size",
        "output-size",
        "reset-after",
        "m",
        "n",
        "k",
        "tokens",
        "steps",
    ]:
        parser.add_argument(f"--{flag}", type=int, default=1)
    job = parser.parse_args(words)
    for name in ("kernel_size", "stride", "padding"):
        if len(getattr(job, name)) == 1:
            setattr(job, name, getattr(job, name) * len(job.field))
    job.training = {
        "conv-layer": not job.inference_only,
        "gru-layer": job.phase == "all",
        "matmul": False,
        "run": False,
        "examples/llm": False,
    }.get(job.workload, True)
    return job


def random(*dims: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.1, 0.1, dims).astype(np.float32)


def conv_shapes(job: argparse.Namespace) -> tuple[list[int], list[int]]:
    groups = job.conv_groups
    return (
        [job.batch_size, groups * job.input_channels, *job.field],
        [groups * job.output_channels, job.input_channels, *job.kernel_size],
    )


def torch_step(job: argparse.Namespace, compiled: bool) -> Step | None:
    whole_model = job.workload.startswith("examples/")
    if job.workload in ("run", "examples/llm") or (compiled and not whole_model):
        return None
    import torch
    import torch_models
    from torch import nn

    torch.set_num_threads(THREADS)
    torch.set_flush_denormal(True)
    dtype = getattr(torch, DTYPES[job.data_type])
    if job.workload in torch_models.STEPS:
        return torch_models.STEPS[job.workload](job, dtype, compiled)
    if whole_model:
        return torch_training_step(job.workload.removeprefix("examples/"), job.data_type, compiled)
    if job.workload == "matmul":
        a, b = torch.randn(job.m, job.k).to(dtype), torch.randn(job.k, job.n).to(dtype)
        out = a @ b
        return lambda: torch.mm(a, b, out=out)

    if job.workload == "conv-layer":
        x_shape, w_shape = conv_shapes(job)
        layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(job.field) - 1](
            x_shape[1], w_shape[0], job.kernel_size, job.stride, job.padding, groups=job.conv_groups
        )
        layout = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)[len(job.field) - 1]
        layer = layer.to(dtype, memory_format=layout)
        x = torch.randn(x_shape).to(dtype, memory_format=layout)
        forward = lambda: layer(x)
    else:
        layer = nn.GRU(job.input_size, job.output_size).to(dtype)
        x = torch.randn(job.sequence_size, job.batch_size, job.input_size).to(dtype)
        forward = lambda: layer(x)[0]
    if not job.training:
        return torch.inference_mode()(forward)
    x.requires_grad_()
    output_grad = torch.randn_like(forward())
    wanted = [x, *layer.parameters()]
    return lambda: torch.autograd.grad(forward(), wanted, output_grad)


def torch_tuned_step(job: argparse.Namespace) -> Step | None:
    """What an expert would do: run 1-D as channels-last 1×N, and pack constant weights once."""
    if job.workload not in ("matmul", "conv-layer") or (job.training and len(job.field) > 1):
        return None
    if len(job.field) == 1:
        job.field, job.kernel_size, job.stride = [1, *job.field], [1, *job.kernel_size], [1, *job.stride]
        job.padding = [0, *job.padding]
    if job.training:
        return torch_step(job, compiled=False)
    import torch

    torch.set_num_threads(THREADS)
    dtype, ops = getattr(torch, DTYPES[job.data_type]), torch.ops.mkldnn
    if job.data_type == "bfloat16" and not ops._is_mkldnn_bf16_supported():
        return None
    if job.workload == "matmul":
        a, b = (
            torch.randn(job.m, job.k).to(dtype),
            ops._reorder_linear_weight(torch.randn(job.n, job.k).to(dtype), job.m),
        )
        return lambda: ops._linear_pointwise(a, b, None, "none", [], "")
    x_shape, w_shape = conv_shapes(job)
    x = torch.randn(x_shape).to(
        dtype, memory_format=torch.channels_last if len(x_shape) == 4 else torch.channels_last_3d
    )
    geometry = (job.padding, job.stride, [1] * len(job.field), job.conv_groups)
    weights = ops._reorder_convolution_weight(torch.randn(w_shape).to(dtype), *geometry, x_shape)
    bias = torch.randn(w_shape[0]).to(dtype)
    return lambda: ops._convolution_pointwise(x, weights, bias, *geometry, "none", [], "")


def torch_training_step(example: str, data_type: str, compiled: bool) -> Step:
    import torch
    from torch import nn
    from torch.nn import functional

    class CharGru(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.gru, self.head = nn.Embedding(65, 64), nn.GRU(64, 256), nn.Linear(256, 65)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.head(self.gru(self.embed(x))[0])

    class Transformer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.position = nn.Embedding(65, 128), nn.Parameter(torch.zeros(128, 128))
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
                for _ in range(4)
            )
            self.norm, self.head = nn.LayerNorm(128), nn.Linear(128, 65)
            self.mask = nn.Transformer.generate_square_subsequent_mask(128)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = self.embed(x) + self.position
            for block in self.blocks:
                x = block(x, self.mask, is_causal=True)
            return self.head(self.norm(x))

    if example == "mnist":
        model = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
            nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10),
        ).to(memory_format=torch.channels_last)  # fmt: skip
        x, y = torch.randn(64, 1, 28, 28), torch.randint(10, (64,))
    elif example == "char_gru":
        model, x, y = CharGru(), torch.randint(65, (100, 32)), torch.randint(65, (100, 32))
    else:
        model, x, y = Transformer(), torch.randint(65, (16, 128)), torch.randint(65, (16, 128))
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

    def loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=data_type == "bfloat16"):
            return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    objective = torch.compile(loss) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        objective().backward()
        optimizer.step()

    return step


def jax_step(job: argparse.Namespace) -> Step | None:
    if job.workload not in ("gru-layer", "examples/mnist", "examples/char_gru", "examples/transformer"):
        return None
    import jax_models

    dtype = DTYPES[job.data_type]
    if job.workload == "gru-layer":
        return jax_models.gru_step(
            job.sequence_size, job.batch_size, job.input_size, job.output_size, dtype, job.training
        )
    return jax_models.training_step(job.workload.removeprefix("examples/"), dtype)


def onnx_model(job: argparse.Namespace) -> tuple[bytes, list[dict[str, np.ndarray]]]:
    """The job as an ONNX model with constant weights, and the inputs of each call in one timed run."""
    from safetensors.numpy import load_file

    import onnx
    from onnx import helper, numpy_helper

    if job.inputs and job.inputs.is_dir():
        return Path(job.model).read_bytes(), [load_file(path) for path in sorted(job.inputs.iterdir())]
    if job.inputs:
        model, feeds = onnx.load(job.model), load_file(job.inputs)
        for value in model.graph.input:
            for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True):
                dim.dim_value = size
        return model.SerializeToString(), [feeds]
    if job.workload == "run":
        model, sizes = onnx.load(job.model), dict(d.split("=") for d in job.dim)
        feeds = {}
        for value in model.graph.input:
            kind = value.type.tensor_type
            for dim in kind.shape.dim:
                dim.dim_value = dim.dim_value or int(sizes[dim.dim_param])
            dims = [dim.dim_value for dim in kind.shape.dim]
            feeds[value.name] = random(*dims) if kind.elem_type == 1 else np.ones(dims, np.int64)
        return model.SerializeToString(), [feeds]

    if job.workload == "conv-layer":
        x_shape, w_shape = conv_shapes(job)
        weights = {"w": random(*w_shape), "b": random(w_shape[0])}
        op, options = "Conv", {"strides": job.stride, "pads": job.padding * 2, "group": job.conv_groups}
    elif job.workload == "gru-layer":
        size, x_shape = job.output_size, [job.sequence_size, job.batch_size, job.input_size]
        weights = {"w": random(1, 3 * size, job.input_size), "r": random(1, 3 * size, size), "b": random(1, 6 * size)}
        op, options = "GRU", {"hidden_size": size, "linear_before_reset": 1}
    else:
        x_shape, weights, op, options = [job.m, job.k], {"w": random(job.k, job.n)}, "MatMul", {}
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *weights], ["y"], **options)],
        "layer",
        [helper.make_tensor_value_info("x", 1, x_shape)],
        [helper.make_tensor_value_info("y", 1, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), [{"x": random(*x_shape)}]


def onnxruntime_step(job: argparse.Namespace) -> Step | None:
    if job.training or job.data_type != "float" or job.workload == "examples/llm":
        return None
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    model, calls = onnx_model(job)
    session = onnxruntime.InferenceSession(model, options)
    return lambda: [session.run(None, feeds) for feeds in calls]


def openvino_step(job: argparse.Namespace) -> Step | None:
    if job.training or job.workload == "examples/llm":
        return None
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Keeps its usage reports off.
    import openvino
    import openvino.frontend

    model, calls = onnx_model(job)
    core = openvino.Core()
    precision = {"float": "f32", "half": "f16", "bfloat16": "bf16"}[job.data_type]
    config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": THREADS, "PERFORMANCE_HINT": "LATENCY"}
    try:
        request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
        request.infer(calls[0])
    except (RuntimeError, openvino.frontend.OpConversionFailure, openvino.frontend.GeneralFailure):
        return None  # It lacks an operator of this model.
    return lambda: [request.infer(feeds, share_inputs=True, share_outputs=True) for feeds in calls]


def llama_step(job: argparse.Namespace) -> Step | None:
    if job.workload != "examples/llm":
        return None
    import llama

    return llama.step(Path(job.model), job.weights, job.past, job.tokens, job.steps, THREADS)


PEERS: dict[str, Callable[[argparse.Namespace], Step | None]] = {
    "torch": lambda job: torch_step(job, compiled=False),
    "torch.tuned": torch_tuned_step,
    "torch.compile": lambda job: torch_step(job, compiled=True),
    "jax": jax_step,
    "onnxruntime": onnxruntime_step,
    "openvino": openvino_step,
    "llama.cpp": llama_step,
}


def times_ms(step: Step, seconds: float, least: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def main() -> None:
    step = PEERS[sys.argv[1]](parse(sys.argv[2:]))
    if step is None:
        sys.exit(NOT_APPLICABLE)
    times_ms(step, 0.3, least=3)
    print(json.dumps({"median_ms": statistics.median(times_ms(step, 1.0, least=5))}))


if __name__ == "__main__":
    main()
