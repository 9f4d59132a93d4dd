"""Download SmolLM2-135M-Instruct and write it as an 8-bit GGUF file for llama.cpp.

Usage: make_model.py DOWNLOAD_FOLDER OUTPUT_FILE

llama.cpp's own converter needs PyTorch, a download many times the size of this model.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_name(MODEL)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(sorted(by_id), gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        if added["special"]:
            kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in kinds])
    writer.add_token_types(list(kinds.values()))
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bit = gguf.GGMLQuantizationType.Q8_0
    tensors = dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))
    for source_name, tensor in sorted(tensors.items()):
        stored = np.frombuffer(tensor["data"], np.uint8)
        weights = gguf.dequantize(stored, gguf.GGMLQuantizationType[tensor["dtype"]])
        weights = weights.reshape(tensor["shape"])
        if source_name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = weights[rotary_order(len(weights), head_size(config))]
        name = names.get_name(source_name, try_suffixes=[".weight"])
        if weights.ndim == 1:  # llama.cpp wants its norms in full precision
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, eight_bit), raw_dtype=eight_bit)


def head_size(config: dict[str, Any]) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def rotary_order(rows: int, size: int) -> list[int]:
    """Transformers rotates row i of a head with row i + size/2; llama.cpp rotates neighbours."""
    half = size // 2
    return [
        head + row + offset
        for head in range(0, rows, size)
        for row in range(half)
        for offset in (0, half)
    ]


def main(folder: Path, output: Path) -> None:
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    snapshot_download(MODEL, local_dir=folder, allow_patterns=needed)
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
