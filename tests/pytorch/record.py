"""Records PyTorch's outputs and gradients beside this file, for the tests to compare with.

Run it with torch and safetensors installed. The layers run in float64 on float32 values.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


def record(name: str, layer: nn.Module, shape: list[int], forward: Callable[[nn.Module, Tensor], Tensor]) -> None:
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    leaves = {"input": torch.randn(shape).double().requires_grad_(), **dict(layer.double().named_parameters())}
    output = forward(layer, leaves["input"])
    seed = torch.randn(output.shape).double()
    output.backward(seed)
    tensors = leaves | {f"{key}.grad": leaf.grad for key, leaf in leaves.items()}
    tensors |= {"output": output, "output.grad": seed}
    stored = {key: tensor.detach().float().contiguous() for key, tensor in tensors.items()}
    save_file(stored, Path(__file__).with_name(f"{name}.safetensors"))


def recur(layer: nn.Module, x: Tensor) -> Tensor:
    packed, state = layer(nn.utils.rnn.pack_padded_sequence(x, [6, 2, 4], enforce_sorted=False))
    hidden, cell = state if isinstance(state, tuple) else (state, state)
    return nn.utils.rnn.pad_packed_sequence(packed)[0] + torch.cat([*hidden[2:]], 1) + torch.cat([*cell[:2]], 1)


def attend(layer: nn.Module, x: Tensor) -> Tensor:
    is_padding, is_later = torch.arange(14).view(2, 7) >= 11, torch.ones(7, 7).triu(1).bool()
    return layer(x, x, x, key_padding_mask=is_padding, attn_mask=is_later)[0]


def attend_in_window(_: nn.Module, x: Tensor) -> Tensor:
    distance = torch.arange(70).view(70, 1) - torch.arange(70)
    return nn.functional.scaled_dot_product_attention(x[0], x[1], x[2], (distance >= 0) & (distance < 21))


def main() -> None:
    torch.manual_seed(0)
    record("gru", nn.GRU(3, 5, 2, bidirectional=True), [6, 3, 3], recur)
    record("lstm", nn.LSTM(3, 5, 2, bidirectional=True), [6, 3, 3], recur)
    record("rnn", nn.RNN(3, 5, 2, nonlinearity="relu", bidirectional=True), [6, 3, 3], recur)
    record("attention", nn.MultiheadAttention(12, 3, batch_first=True), [2, 7, 12], attend)
    record("window", nn.Identity(), [3, 2, 70, 18], attend_in_window)


if __name__ == "__main__":
    main()
