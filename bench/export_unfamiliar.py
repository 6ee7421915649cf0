#!/usr/bin/env python3
"""Write six networks from families that Tilewright was not tuned on: `export_unfamiliar.py DIR`.

Each is NAME.onnx with NAME.inputs.safetensors beside it. Their weights are random, which changes no time.
"""

import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import T5Config, T5EncoderModel, Wav2Vec2Config, Wav2Vec2Model

PICTURES = {
    "convnext": "convnext_nano",
    "swin": "swin_tiny_patch4_window7_224",
    "regnet": "regnety_004",
    "densenet": "densenet121",
}


class States(nn.Module):
    """A model of Transformers that gives only its last hidden states."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def export(path: Path, model: nn.Module, x: torch.Tensor) -> None:
    torch.onnx.export(model.eval(), (x,), path.with_suffix(".onnx"), input_names=["x"], dynamo=False, opset_version=17)
    save_file({"x": x}, path.with_suffix(".inputs.safetensors"))


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    picture = torch.randn(1, 3, 224, 224)
    for name, architecture in PICTURES.items():
        model = timm.create_model(architecture)
        # With batch statistics taken from the picture, an untrained network's signal does not die out.
        torch.optim.swa_utils.update_bn([picture], model)
        export(folder / name, model, picture)
    export(folder / "wav2vec2", States(Wav2Vec2Model(Wav2Vec2Config())), torch.randn(1, 32000))
    export(folder / "t5", States(T5EncoderModel(T5Config())), torch.randint(32000, (1, 128)))


if __name__ == "__main__":
    main()
