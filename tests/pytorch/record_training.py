"""Records PyTorch's values and gradients of operations, losses and optimisers in `training.safetensors`.

Run it with torch, transformers and safetensors installed. Everything runs in float64 on float32 values. A case stores
its inputs as `x0`, `x1`…, its result as `output`, and the gradient of each under that name with `.grad`.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank

TENSORS: dict[str, Tensor] = {}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape).double().requires_grad_()


def chances(*shape: int, axis: int) -> Tensor:
    return torch.randn(shape).softmax(axis).double().requires_grad_()


def record(case: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
    output = function(*inputs)
    seed = torch.randn(output.shape).double()
    output.backward(seed)
    TENSORS.update({f"{case}/output": output, f"{case}/output.grad": seed})
    for index, tensor in enumerate(inputs):
        TENSORS[f"{case}/x{index}"] = tensor
        if tensor.grad is not None:
            TENSORS[f"{case}/x{index}.grad"] = tensor.grad


def everyday() -> None:
    record("cumsum", lambda x: x.cumsum(0) + x.cumsum(1) + x.cumsum(2), normal(3, 5, 19))
    record("logsumexp", lambda x: (x * 50).logsumexp((0, 2)) + x.logsumexp(1).sum(), normal(3, 5, 19))
    record("variance", lambda x: x.var(2) * x.var((0, 2), correction=0) + x.var(), normal(3, 5, 19))
    record("sort", lambda x: x.sort(0)[0] + x.sort(1, descending=True)[0], normal(7, 19))
    record("take_along", lambda x, at: x.gather(1, at), normal(3, 5, 7), torch.randint(5, (3, 9, 7)))
    record("triangles", lambda x: x.tril(-1) + 2 * x.triu(2), normal(2, 5, 7))
    for mode in ("reflect", "replicate", "circular"):
        record(f"pad {mode}", lambda x, mode=mode: functional.pad(x, (4, 2), mode), normal(2, 3, 5))


def resizing() -> None:
    def resize(size: tuple[int, ...], mode: str, **settings: bool) -> Callable[[Tensor], Tensor]:
        return lambda x: functional.interpolate(x, size, mode=mode, **settings)

    record("nearest", resize((11, 4), "nearest"), normal(2, 3, 5, 7))
    record("linear", resize((23,), "linear"), normal(2, 70, 5))
    record("bilinear", resize((10, 3), "bilinear"), normal(2, 19, 5, 7))
    record("trilinear", resize((4, 1, 5), "trilinear", align_corners=True), normal(1, 2, 3, 4, 2))
    record("adaptive mean", lambda x: functional.adaptive_avg_pool2d(x, (3, 9)), normal(2, 5, 11, 7))
    record("adaptive max", lambda x: functional.adaptive_max_pool2d(x, (3, 9)), normal(2, 5, 11, 7))


def convolutions() -> None:
    for mode in ("reflect", "replicate", "circular"):

        def strided(x: Tensor, weight: Tensor, mode: str = mode) -> Tensor:
            return functional.conv2d(functional.pad(x, (2, 2, 2, 2), mode), weight, stride=2, dilation=2, groups=2)

        record(f"conv {mode}", strided, normal(2, 4, 5, 8), normal(6, 2, 3, 3))


def losses() -> None:
    labels = torch.randint(5, (3, 7))
    ignored = labels.masked_fill(torch.rand(3, 7) < 0.3, -100)
    weights = torch.rand(5).double()
    entropy = functional.cross_entropy
    record("ignored", entropy, normal(3, 5, 7), ignored)
    record("weighted", lambda x, y, w: entropy(x, y, w, label_smoothing=0.2), normal(3, 5, 7), ignored, weights)
    record(
        "each",
        lambda x, y: entropy(x, y, ignore_index=2, label_smoothing=0.1, reduction="none"),
        normal(3, 5, 7),
        labels,
    )
    record(
        "soft",
        lambda x, y, w: entropy(x, y, w, label_smoothing=0.2),
        normal(3, 5, 7),
        chances(3, 5, 7, axis=1),
        weights,
    )
    record("huber", lambda x, y: functional.huber_loss(x, y, delta=0.7), normal(3, 19), normal(3, 19))
    record("l1", functional.l1_loss, normal(3, 19), normal(3, 19))
    record("kl", lambda x, y: functional.kl_div(x, y, reduction="batchmean"), normal(3, 19), chances(3, 19, axis=1))

    def ctc(blank: int, reduction: str) -> Callable[..., Tensor]:
        return lambda x, *rest: functional.ctc_loss(x.log_softmax(2), *rest, blank, reduction, zero_infinity=True)

    # The samples have repeats, no labels, too few steps, and just enough.
    lengths = [torch.tensor([40, 17, 3, 5]), torch.tensor([13, 0, 4, 3])]
    targets = torch.randint(1, 4, (4, 13))
    targets[3, :3] = 2
    record("ctc", ctc(0, "none"), normal(40, 4, 5), targets, *lengths)
    record("ctc mean", ctc(4, "mean"), normal(40, 4, 5), targets, *lengths)
    record(
        "ctc long",
        ctc(0, "none"),
        normal(900, 1, 3),
        torch.randint(1, 3, (1, 200)),
        torch.tensor([900]),
        torch.tensor([200]),
    )


def attention() -> None:
    attend = functional.scaled_dot_product_attention
    is_later = torch.ones(5, 7).triu(1).bool()

    def biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        hidden = is_later | (torch.arange(7) == 2)
        return attend(q, k, v, bias.masked_fill(hidden, -math.inf), enable_gqa=True)

    record("biased", biased, normal(2, 6, 5, 3), normal(2, 2, 7, 3), normal(2, 2, 7, 4), normal(6, 5, 7))

    def grouped(x: Tensor, memory: Tensor, *weights: Tensor) -> Tensor:
        q, k, v = [
            functional.linear(source, *weights[2 * index :][:2]).unflatten(2, (-1, 2)).transpose(1, 2)
            for index, source in enumerate((x, memory, memory))
        ]
        return functional.linear(attend(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2), *weights[6:])

    shapes = [(8, 8), (8,), (4, 3), (4,), (4, 3), (4,), (8, 8), (8,)]
    weights = [normal(*shape) for shape in shapes]
    # The keys' bias cancels in the softmax, so its gradient is only rounding.
    weights[3].requires_grad_(False)
    record("grouped", grouped, normal(2, 5, 8), normal(2, 7, 3), *weights)

    def unbiased(x: Tensor, scale: Tensor, inward: Tensor, outward: Tensor) -> Tensor:
        layer = nn.MultiheadAttention(6, 2, bias=False, batch_first=True)
        x = functional.layer_norm(x, (6,), scale)
        return torch.func.functional_call(layer, {"in_proj_weight": inward, "out_proj.weight": outward}, (x, x, x))[0]

    record("unbiased", unbiased, normal(2, 5, 6), normal(6), normal(18, 6), normal(6, 6))


def spectra() -> None:
    def stft(x: Tensor, size: int, hop: int, window: Tensor | None = None, center: bool = True) -> Tensor:
        window = torch.hann_window(size, dtype=torch.float64) if window is None else window
        return torch.stft(x, size, hop, len(window), window, center, return_complex=True)

    def parts(*settings: object) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.view_as_real(stft(x, *settings))

    record("stft 400", parts(400, 160), normal(2, 700))
    record("stft 512", parts(512, 600), normal(1, 1300))
    record("stft 69", parts(69, 7, torch.linspace(0.5, 1, 5).double(), False), normal(3, 100))
    for name, scale, norm in (("htk", "htk", None), ("slaney", "slaney", "slaney")):
        filters = torch.from_numpy(mel_filter_bank(101, 12, 50.0, 3800.0, 8000, norm, scale)).T
        record(f"mel {name}", lambda x, filters=filters: filters @ stft(x, 200, 80).abs().square(), normal(2, 450))


def optimisers() -> None:
    """Four steps of a table and a head. The table is read twice, and some of its rows only in some steps."""
    batches = torch.randint(40, (4, 2, 6))
    first = [torch.randn(40, 3).double(), torch.randn(2, 3).double(), torch.randn(2).double()]
    TENSORS.update({"optimisers/batches": batches} | {f"optimisers/x{index}": x for index, x in enumerate(first)})

    def train(
        case: str, make: Callable[..., list[torch.optim.Optimizer]], is_lazy: bool = False, runs: int = 1
    ) -> None:
        table, weight, bias = parameters = [x.clone().requires_grad_() for x in first]
        chosen = make(table, weight, bias)
        for group in batches.split(runs):
            for a, b in group:
                (functional.linear(table[a] * table[b], weight, bias).square().mean() / runs).backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            if is_lazy:
                table.grad = table.grad.to_sparse(1)
            for optimiser in chosen:
                optimiser.step()
                optimiser.zero_grad()
        TENSORS.update({f"{case}/x{index}": x for index, x in enumerate(parameters)})

    def groups(table: Tensor, weight: Tensor, bias: Tensor) -> list[torch.optim.Optimizer]:
        settings = [{"params": [table], "lr": 0.3}, {"params": [bias], "weight_decay": 0.0}, {"params": [weight]}]
        return [torch.optim.AdamW(settings, 0.1, weight_decay=0.5)]

    def lazy(table: Tensor, *head: Tensor) -> list[torch.optim.Optimizer]:
        return [torch.optim.SparseAdam([table], 0.1, eps=1e-3), torch.optim.Adam(head, 0.1, eps=1e-3)]

    train("groups", groups)
    train("sgd", lambda *all_: [torch.optim.SGD(all_, 0.5)])
    train("sgd with decay", lambda *all_: [torch.optim.SGD(all_, 0.5, weight_decay=0.2)])
    train("accumulated sgd", lambda *all_: [torch.optim.SGD(all_, 0.5)], runs=2)
    train("lazy", lazy, is_lazy=True)
    train("accumulated lazy", lazy, is_lazy=True, runs=2)
    train("rms_prop", lambda *all_: [torch.optim.RMSprop(all_, 0.01)])


def main() -> None:
    for group in (everyday, resizing, convolutions, losses, attention, spectra, optimisers):
        torch.manual_seed(0)
        group()
    stored = {name: tensor.detach().float().contiguous().clone() for name, tensor in TENSORS.items()}
    save_file(stored, Path(__file__).with_name("training.safetensors"))


if __name__ == "__main__":
    main()
