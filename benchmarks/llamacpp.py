"""llama.cpp on the generated model. It maps the file and takes no budget, so it may use all of the machine's RAM."""

import json
import math
import re
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from . import pagecache
from .cases import Result
from .llama import Llama, Mixture, Shapes, pieces

EXPERT_NUMBER = re.compile(r"(?<=experts\.)[0-9]+\.")


def write_gguf(llama: Llama, path: Path) -> None:
    import gguf  # No other contender needs it.

    architecture = gguf.MODEL_ARCH.QWEN3MOE if isinstance(llama, Mixture) else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(llama.layers)
    writer.add_embedding_length(llama.hidden)
    writer.add_feed_forward_length(llama.mlp)
    writer.add_head_count(llama.heads)
    writer.add_head_count_kv(llama.config["num_key_value_heads"])
    if isinstance(llama, Mixture):
        writer.add_key_length(llama.head_size)
        writer.add_value_length(llama.head_size)
        writer.add_expert_count(llama.experts)
        writer.add_expert_used_count(llama.active)
        writer.add_expert_feed_forward_length(llama.mlp)
    writer.add_context_length(llama.positions)
    writer.add_layer_norm_rms_eps(llama.norm_epsilon)
    writer.add_vocab_size(llama.vocab)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, llama.layers)
    stacks: dict[str, Shapes] = {}  # llama.cpp keeps one matrix of all experts in one tensor.
    for name, shape in llama.shapes.items():
        stacks.setdefault(EXPERT_NUMBER.sub("", name), {})[name] = shape
    for name, parts in stacks.items():
        shape = next(iter(parts.values())) if len(parts) == 1 else (len(parts), *next(iter(parts.values())))
        # llama.cpp wants its norms in fp32.
        kind = gguf.GGMLQuantizationType.F32 if len(shape) == 1 else gguf.GGMLQuantizationType.BF16
        _, width = gguf.GGML_QUANT_SIZES[kind]
        renamed = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor_info(renamed, shape, np.dtype(f"u{width}"), width * math.prod(shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for parts in stacks.values():
        bits = np.concatenate([piece for part in parts.items() for piece in pieces(*part)])
        is_norm = all(len(shape) == 1 for shape in parts.values())
        writer.write_tensor_data(np.ones(len(bits), np.float32) if is_norm else bits)
    writer.close()
    pagecache.flush([path])


def measure(llama_bench: str, path: Path, tokens: int, timeout: float) -> Iterator[Result]:
    """The median of single tokens, without the first third, which fills the page cache."""
    pagecache.evict([path])
    command = [llama_bench, "-m", str(path), "-p", "0", "-n", "1", "-r", str(tokens), "-ngl", "0", "-o", "json"]
    try:
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=timeout).stdout
    except subprocess.SubprocessError as error:
        yield Result(failures=[f"llamacpp: {error}"])
    else:
        steady = json.loads(output)[0]["samples_ns"][tokens // 3 :]
        yield Result({"llamacpp.decode_seconds": statistics.median(steady) / 1e9})
