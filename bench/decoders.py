#!/usr/bin/env python3
"""Compare the examples `llm`, `lora` and `transcribe` with Transformers, PEFT and ONNX Runtime.

decoders.py tokens FOLDER            64 greedy tokens against PyTorch's
decoders.py onnx FOLDER FILE         the tokens and the time of FILE against ONNX Runtime's. It exports FILE if that is missing
decoders.py lora FOLDER TEXT         the held-out loss against PEFT's, from the same first adapters and batches
decoders.py transcribe FOLDER WAV    the words and the time against Transformers'
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

PROMPT = "Once upon a time, in a land far away,"
TOKENS = 64


def example(job: argparse.Namespace, name: str, *arguments: object) -> str:
    command = [job.bin_dir / "examples" / name, job.folder, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.removesuffix("\n")


def our_time(job: argparse.Namespace, name: str, *arguments: object) -> float:
    return json.loads(example(job, name, "--bench", *arguments).splitlines()[-1])["median_ms"]


def peer_time(run: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e3


def race(ours: Callable[[], float], peer: Callable[[], object]) -> None:
    rounds = [(ours(), peer_time(peer)) for _ in range(3)]
    own, other = (min(times) for times in zip(*rounds, strict=True))
    print(f"ms: ours {own:.1f}, peer {other:.1f}, speed-up {other / own:.2f}")


def expect(ours: str, peer: str) -> None:
    if ours != peer:
        sys.exit(f"the texts differ:\nours: {ours!r}\npeer: {peer!r}")
    print(f"the same text: {ours!r}")


def load(folder: Path) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def export(model: torch.nn.Module, path: Path, takes_positions: bool = True, dynamo: bool = False) -> None:
    """Writes a language model with its cache, under the names that Hugging Face's Optimum gives."""
    first = {"input_ids": torch.ones(2, 3, dtype=torch.long), "attention_mask": torch.ones(2, 8, dtype=torch.long)}
    first |= {"position_ids": torch.arange(5, 8).repeat(2, 1)} if takes_positions else {}
    pasts = [
        past for pair in model(torch.ones(2, 5, dtype=torch.long), use_cache=True).past_key_values for past in pair
    ]
    parts = [f"{layer}.{part}" for layer in range(len(pasts) // 2) for part in ("key", "value")]

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            rest = tensors[len(first) :]
            past = tuple(zip(rest[::2], rest[1::2], strict=True))
            result = self.model(**dict(zip(first, tensors, strict=False)), past_key_values=past, use_cache=True)
            return [result.logits, *(present for pair in result.past_key_values for present in pair)]

    axes = {name: {0: "batch", 1: "total" if name == "attention_mask" else "new"} for name in first}
    axes |= {f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts}
    dynamic = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values()]
    sizes: dict[str, Any] = {"dynamic_shapes": (dynamic,), "external_data": False} if dynamo else {"dynamic_axes": axes}
    names = {"input_names": list(axes), "output_names": ["logits", *(f"present.{part}" for part in parts)]}
    inputs = [*first.values(), *(past.detach() for past in pasts)]
    torch.onnx.export(Flat().eval(), (inputs,), path, dynamo=dynamo, **names, **sizes)


def tokens(job: argparse.Namespace) -> None:
    model, tokenizer = load(job.folder)
    message = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True)
    for flags, ids in [(["--raw"], tokenizer(PROMPT).input_ids), ([], message)]:
        new = model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)[0, len(ids) :]
        ours = example(job, "llm", "--prompt", PROMPT, "--max-tokens", TOKENS, *flags)
        expect(ours, tokenizer.decode(new, skip_special_tokens=True))


def onnx(job: argparse.Namespace) -> None:
    import onnxruntime

    model, tokenizer = load(job.folder)
    if not job.file.exists():
        export(model, job.file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(job.file, options)
    names = [port.name for port in session.get_inputs()]
    pasts = [name for name in names if name.startswith("past")]
    heads, width = model.config.num_key_value_heads, model.config.hidden_size // model.config.num_attention_heads

    def feed(ids: list[int], cache: list[np.ndarray]) -> tuple[int, list[np.ndarray]]:
        total = cache[0].shape[2] + len(ids)
        known = {"input_ids": ids, "attention_mask": [1] * total, "position_ids": range(total - len(ids), total)}
        inputs = {name: np.array([row], np.int64) for name, row in known.items() if name in names}
        logits, *cache = session.run(None, inputs | dict(zip(pasts, cache, strict=True)))
        return int(logits[0, -1].argmax()), cache

    def generate(token: int, cache: list[np.ndarray], count: int) -> list[int]:
        new = [token]
        for _ in range(count):
            token, cache = feed([token], cache)
            new.append(token)
        return new

    empty = [np.zeros((1, heads, 0, width), np.float32)] * len(pasts)
    new = generate(*feed(tokenizer(PROMPT).input_ids, empty), TOKENS - 1)
    new = new[: (new + [tokenizer.eos_token_id]).index(tokenizer.eos_token_id)]
    ours = example(job, "llm", "--onnx", job.file, "--raw", "--prompt", PROMPT, "--max-tokens", TOKENS)
    expect(ours, tokenizer.decode(new, skip_special_tokens=True))
    for past in [64, 1000]:
        start = feed([100] * past, empty)
        print(f"32 tokens after {past}, ", end="")
        race(partial(our_time, job, "llm", "--onnx", job.file, "--past", past), partial(generate, *start, 32))


def lora(job: argparse.Namespace) -> None:
    import peft

    steps, rows, length = 40, 2, 128
    model, tokenizer = load(job.folder)
    text = torch.tensor(tokenizer(job.file.read_text(), add_special_tokens=False).input_ids)
    training, held_out = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]

    def loss(adapted: torch.nn.Module, text: torch.Tensor, index: int) -> torch.Tensor:
        pieces = range(index * rows, (index + 1) * rows)
        starts = [int(piece * 0.618_033_988_749_895 % 1 * (len(text) - length)) for piece in pieces]
        batch = torch.stack([text[start : start + length + 1] for start in starts])
        return torch.nn.functional.cross_entropy(adapted(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())

    @torch.no_grad()
    def held_out_loss(adapted: torch.nn.Module) -> float:
        return statistics.mean(loss(adapted, held_out, index).item() for index in range(8))

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as last:
        example(job, "lora", "--text", job.file, "--steps", 0, "--output", first)
        print("ours:", example(job, "lora", "--text", job.file, "--steps", steps, "--output", last))
        loaded = peft.PeftModel.from_pretrained(load(job.folder)[0], last)
        print(f"PEFT, with our adapters: {held_out_loss(loaded):.4f}")
        adapted = peft.PeftModel.from_pretrained(model, first, is_trainable=True)
    before = held_out_loss(adapted)
    adam = torch.optim.Adam([weight for weight in adapted.parameters() if weight.requires_grad], 1e-3)
    for index in range(steps):
        loss(adapted, training, index).backward()
        adam.step()
        adam.zero_grad()
    print(f"PEFT: held-out loss {before:.4f} before, {held_out_loss(adapted):.4f} after")


def transcribe(job: argparse.Namespace) -> None:
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    model = transformers.WhisperForConditionalGeneration.from_pretrained(job.folder)
    processor = transformers.WhisperProcessor.from_pretrained(job.folder)
    rate, samples = wavfile.read(job.file)
    samples = resample_poly(samples / 32768, 16000, rate).astype(np.float32)

    def run() -> torch.Tensor:
        return model.generate(processor(samples, sampling_rate=16000, return_tensors="pt").input_features)

    expect(example(job, "transcribe", job.file), processor.decode(run()[0], skip_special_tokens=True).strip())
    race(lambda: our_time(job, "transcribe", job.file), run)


def main() -> None:
    checks = {check.__name__: check for check in [tokens, onnx, lora, transcribe]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--bin-dir", type=Path, default=Path("target/release"))
    job = parser.parse_args()
    checks[job.check](job)


if __name__ == "__main__":
    main()
