"""Training steps of the examples `unet`, `recommender` and `lora`, as PyTorch runs them."""

import argparse
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

Step = Callable[[], None]


def stepper(
    loss: Callable[[], torch.Tensor], dtype: torch.dtype, compiled: bool, *optimisers: torch.optim.Optimizer
) -> Step:
    def objective() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return loss()

    forward = torch.compile(objective) if compiled else objective

    def step() -> None:
        forward().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()

    return step


def unet(_job: argparse.Namespace, dtype: torch.dtype, compiled: bool) -> Step:
    """Four pictures of 128×128, and three classes for each pixel."""

    def block(inputs: int, outputs: int) -> nn.Module:
        def layer(inputs: int) -> list[nn.Module]:
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect", bias=False)
            return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

        return nn.Sequential(*layer(inputs), *layer(outputs))

    def joined(low: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return torch.cat([functional.interpolate(low, skip.shape[2:], mode="bilinear"), skip], 1)

    blocks = [block(3, 16), block(16, 32), block(32, 64), block(96, 32), block(48, 16), nn.Conv2d(16, 3, 1)]
    down1, down2, middle, up2, up1, head = model = nn.ModuleList(blocks).to(memory_format=torch.channels_last)
    x, y = torch.randn(4, 3, 128, 128).to(memory_format=torch.channels_last), torch.randint(3, (4, 128, 128))

    def loss() -> torch.Tensor:
        a = down1(x)
        b = down2(functional.max_pool2d(a, 2))
        c = middle(functional.max_pool2d(b, 2))
        return functional.cross_entropy(head(up1(joined(up2(joined(c, b)), a))), y)

    return stepper(loss, dtype, compiled, torch.optim.Adam(model.parameters(), 1e-5, fused=True))


def recommender(_job: argparse.Namespace, dtype: torch.dtype, compiled: bool) -> Step | None:
    """1,024 pairs of a user and an item, drawn anew for each step. Adam touches only their rows."""
    if compiled:
        return None
    users, items = nn.Embedding(1_000_000, 64, sparse=True), nn.Embedding(100_000, 64, sparse=True)
    head = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))
    clicked = torch.rand(1024, 1).round()

    def loss() -> torch.Tensor:
        rows = [table(torch.randint(table.num_embeddings, (1024,))) for table in (users, items)]
        return functional.binary_cross_entropy_with_logits(head(torch.cat(rows, 1)), clicked)

    lazy = torch.optim.SparseAdam([users.weight, items.weight], 1e-5)
    return stepper(loss, dtype, compiled, lazy, torch.optim.Adam(head.parameters(), 1e-5, fused=True))


def lora(job: argparse.Namespace, dtype: torch.dtype, compiled: bool) -> Step | None:
    """Two texts of 128 tokens. The model is frozen, with adapters of rank 8 on every query and value projection."""
    from transformers import AutoModelForCausalLM

    class Adapted(nn.Module):
        def __init__(self, base: nn.Linear) -> None:
            super().__init__()
            self.base, self.down = base, nn.Linear(base.in_features, 8, bias=False)
            self.up = nn.Linear(8, base.out_features, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.base(x) + 2 * self.up(self.down(x))

    model = AutoModelForCausalLM.from_pretrained(job.model, torch_dtype=dtype).requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    x, y = torch.randint(model.config.vocab_size, (2, 2, 128))

    def loss() -> torch.Tensor:
        return functional.cross_entropy(model(x, use_cache=False).logits.flatten(0, 1), y.flatten())

    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    return stepper(loss, dtype, False, torch.optim.Adam(adapters, 1e-5, fused=True)) if not compiled else None


STEPS = {"examples/unet": unet, "examples/recommender": recommender, "examples/lora": lora}
