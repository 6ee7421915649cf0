"""Saves one small network with tied weights in each of the ways that people do.

Run it with torch and safetensors installed.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file, save_model
from torch import nn

FOLDER = Path(__file__).with_name("weights")


class Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(3, 2)
        self.norm = nn.BatchNorm1d(2)
        self.head = nn.Linear(2, 3, bias=False)
        self.head.weight = self.tokens.weight


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    network = Tied()
    state = network.state_dict()
    state["tokens.weight"].copy_(torch.arange(1, 7).view(3, 2))
    state["norm.bias"].copy_(torch.tensor([0.5, -0.25]))
    state["norm.num_batches_tracked"].fill_(7)
    copies = {name: tensor.clone() for name, tensor in state.items()}

    save_model(network, str(FOLDER / "save_model.safetensors"))
    save_file(copies, FOLDER / "both_names.safetensors")
    save_file({name: tensor.half() for name, tensor in copies.items()}, FOLDER / "half.safetensors")
    torch.save(state, FOLDER / "state.pt")
    torch.save(state, FOLDER / "old_state.pt", _use_new_zipfile_serialization=False)

    shards = {name: f"model-0000{1 + name.startswith('norm')}-of-00002.safetensors" for name in copies}
    for shard in set(shards.values()):
        save_file({name: copies[name] for name in copies if shards[name] == shard}, FOLDER / shard)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in copies.values())}, "weight_map": shards}
    (FOLDER / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


if __name__ == "__main__":
    main()
