"""Records tiny decoders with random weights in `decoders/`, with what Transformers makes of them.

Run it with torch, transformers 4.46, onnxscript and safetensors installed. With the argument `qwen3` it records only
that model, which needs transformers 4.51.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn

import onnx

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from decoders import export

FOLDER = Path(__file__).with_name("decoders")
WORDS = 40
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "eos_token_id": None}
PROMPT = [3, 17, 9, 30, 22]


def randomised(model: nn.Module) -> nn.Module:
    """The weights are whole in bf16 and f16."""
    for name, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) / 4 + ("norm.weight" in name)).bfloat16().half().float()
    return model.eval()


def save(model: nn.Module, name: str, expected: list[int], **settings: object) -> None:
    model.save_pretrained(FOLDER / name, **settings)
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(FOLDER / name / "tokenizer.json"), pretty=False)
    (FOLDER / name / "expected.txt").write_text(" ".join(f"w{token}" for token in expected) + "\n")


def without_notes(path: Path) -> None:
    model = onnx.load(path)
    for node in model.graph.node:
        node.ClearField("metadata_props")
        node.ClearField("name")
    model.graph.ClearField("value_info")
    model.graph.ClearField("metadata_props")
    onnx.save(model, path)


def language_model(name: str, config: transformers.PretrainedConfig) -> None:
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    tokens = list(PROMPT)
    for _ in range(20):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    save(model.bfloat16(), name, tokens[len(PROMPT) :], max_shard_size="20KB" if name == "qwen2" else "1MB")


def language_models() -> None:
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 32}
    configs = {
        "llama": transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, rope_scaling=rope, head_dim=16),
        "qwen2": transformers.Qwen2Config(**SIZES, **HEADS),
        "mistral": transformers.MistralConfig(**SIZES, **HEADS, sliding_window=4),
    }
    for name, config in configs.items():
        language_model(name, config)
    template = "{{ bos_token }} {% for message in messages %}{{ message.content.strip() }}{% endfor %} w22"
    (FOLDER / "llama/tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "w3"}))


def exported_models() -> None:
    """The second sequence is padded at its start."""
    tokens = torch.randint(WORDS, (2, 12))
    mask = torch.tensor([[1] * 12, [0, 0] + [1] * 10])
    recorded = {"input_ids": tokens, "attention_mask": mask}
    llama = transformers.LlamaConfig(**SIZES | {"hidden_size": 16}, **HEADS)
    gpt2 = transformers.GPT2Config(vocab_size=WORDS, n_positions=16, n_embd=8, n_layer=2, n_head=2)
    for name, config, attention in [("llama", llama, "sdpa"), ("llama_dynamo", llama, "sdpa"), ("gpt2", gpt2, "eager")]:
        model = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention))
        export(model, FOLDER / f"{name}.onnx", takes_positions=name != "gpt2", dynamo=name.endswith("dynamo"))
        without_notes(FOLDER / f"{name}.onnx")
        recorded[name] = model(input_ids=tokens, attention_mask=mask).logits
    save_file({name: tensor.contiguous() for name, tensor in recorded.items()}, FOLDER / "exported.safetensors")


def whisper() -> None:
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_target_positions": 20}
    special = {"decoder_start_token_id": 38, "eos_token_id": 37, "pad_token_id": 37, "bos_token_id": 37}
    model = randomised(
        transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(WORDS, **sizes, **special))
    )
    samples = (np.sin(np.arange(4000) ** 2 / 9000) * 20000).astype(np.int16)
    heard = transformers.WhisperFeatureExtractor()(samples / 32768, sampling_rate=16000, return_tensors="pt")
    tokens = [38, 39]
    while len(tokens) < 20:
        logits: Tensor = model(heard.input_features, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]
        tokens.append(int(logits[:37].argmax()))
    model.generation_config = transformers.GenerationConfig(**special, no_timestamps_token_id=39, suppress_tokens=[37])
    save(model.half(), "whisper", tokens[2:])
    with wave.open(str(FOLDER / "whisper/sound.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


torch.manual_seed(0)
torch.set_grad_enabled(False)
if sys.argv[1:] == ["qwen3"]:
    language_model("qwen3", transformers.Qwen3Config(**SIZES, **HEADS, head_dim=12))
else:
    language_models()
    exported_models()
    whisper()
