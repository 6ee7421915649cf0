"""Exports untrained networks, whose equal tensors the exporters merge, and records two steps of SGD on each.

Run it with torch, onnxscript and safetensors installed. The steps are taken in float64 on float32 values.
"""

import copy
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import onnx

FOLDER = Path(__file__).with_name("merged")
# At 0.05, two steps of `Mixed` turn a rounding of its input into a change of 1e-3 in its output.
RATE = 0.01


class Gain(nn.Module):
    """The exporters fold the view into the parameter, which then loses its name."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((4,), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain.view(1, 4, 1)


class Norms(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.LayerNorm(4)
        self.second = nn.LayerNorm(4)
        self.batch = nn.BatchNorm1d(4)

    def forward(self, x: Tensor) -> Tensor:
        return self.batch(self.second(self.first(x).tanh()).sin())


class Mixed(nn.Module):
    """Layers that are only equal, beside layers that really share their weights."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = Norms()
        self.twice = nn.LayerNorm(4)
        self.tied = nn.LayerNorm(4)
        self.tied.weight = self.twice.weight
        self.linear = nn.Linear(4, 4)
        nn.init.zeros_(self.linear.bias)
        self.copied = copy.deepcopy(self.linear)
        self.conv = nn.Conv1d(4, 4, 1)
        self.copied_conv = copy.deepcopy(self.conv)
        self.tied_conv = nn.Conv1d(4, 4, 1)
        self.tied_conv.weight = self.conv.weight
        self.each = nn.ModuleList(
            [
                *(nn.GroupNorm(2, 4) for _ in range(2)),
                nn.InstanceNorm1d(4),
                nn.InstanceNorm1d(4, affine=True),
                nn.BatchNorm1d(4, affine=False),
                nn.LayerNorm(4, bias=False),
                *(nn.PReLU(4) for _ in range(2)),
                *(Gain() for _ in range(2)),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        layers = [self.norms, self.twice, self.linear, self.twice, self.copied, self.tied]
        for layer in [*layers, self.conv, self.copied_conv, self.tied_conv, *self.each]:
            x = x + layer(x).sin()
        return x


class Buffered(nn.Module):
    """Only the newer exporter has RMS norms, and tells buffers from parameters."""

    offset: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.RMSNorm(4, eps=1e-5)
        self.second = nn.RMSNorm(4, eps=1e-5)
        self.register_buffer("offset", torch.ones(4))

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).tanh() + self.offset)


def export(network: nn.Module, x: Tensor, name: str, exporter: str) -> None:
    """The exporter is `script`, `dynamo`, or `bare` for the latter without its notes on the nodes."""
    path = FOLDER / f"{name}_{exporter}.onnx"
    torch.onnx.export(network, (x,), path, dynamo=exporter != "script", external_data=False, input_names=["input"])
    model = onnx.load(path)
    for part in [model.graph, *model.graph.node]:
        # A stack trace holds paths of the machine that exported.
        kept = [note for note in part.metadata_props if exporter != "bare" and "stack_trace" not in note.key]
        part.ClearField("metadata_props")
        part.metadata_props.extend(kept)
    model.graph.ClearField("value_info")
    onnx.save(model, path)


def record(name: str, network: nn.Module, exporters: list[str]) -> None:
    x = torch.randn(2, 4, 4)
    seed = torch.randn(2, 4, 4) / 8
    for exporter in exporters:
        export(network.eval(), x, name, exporter)
    optimiser = torch.optim.SGD(network.double().parameters(), RATE)
    for _ in range(2):
        optimiser.zero_grad()
        network(x.double()).backward(seed.double())
        optimiser.step()
    tensors = {"input": x, "output.grad": seed, "output": network(x.double()), **network.state_dict()}
    save_file({key: tensor.detach().float() for key, tensor in tensors.items()}, FOLDER / f"{name}.safetensors")


def main() -> None:
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    record("norms", Norms(), ["script", "dynamo", "bare"])
    record("mixed", Mixed(), ["script", "dynamo"])
    record("buffered", Buffered(), ["dynamo"])


if __name__ == "__main__":
    main()
