"""llama.cpp on the generated Llama. It maps the file and takes no budget, so it may use all of the machine's RAM."""

import json
import math
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from . import pagecache
from .cases import Result
from .llama import Llama, pieces

TOKENS = 4


def write_gguf(llama: Llama, path: Path) -> None:
    import gguf  # No other contender needs it.

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(llama.layers)
    writer.add_embedding_length(llama.hidden)
    writer.add_feed_forward_length(llama.mlp)
    writer.add_head_count(llama.heads)
    writer.add_head_count_kv(llama.heads)
    writer.add_context_length(llama.positions)
    writer.add_layer_norm_rms_eps(llama.norm_epsilon)
    writer.add_vocab_size(llama.vocab)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, llama.layers)
    for name, shape in llama.shapes.items():
        # llama.cpp wants its norms in fp32.
        kind = gguf.GGMLQuantizationType.F32 if len(shape) == 1 else gguf.GGMLQuantizationType.BF16
        _, width = gguf.GGML_QUANT_SIZES[kind]
        renamed = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor_info(renamed, shape, np.dtype(f"u{width}"), width * math.prod(shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in llama.shapes.items():
        weight = np.ones(shape, np.float32) if len(shape) == 1 else np.concatenate(list(pieces(name, shape)))
        writer.write_tensor_data(weight)
    writer.close()
    pagecache.flush([path])


def measure(llama_bench: str, path: Path, timeout: float) -> Iterator[Result]:
    """The median of single tokens, after llama-bench's own warm-up token."""
    pagecache.evict([path])
    command = [llama_bench, "-m", str(path), "-p", "0", "-n", "1", "-r", str(TOKENS), "-ngl", "0", "-o", "json"]
    try:
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=timeout).stdout
    except subprocess.SubprocessError as error:
        yield Result(failures=[f"llamacpp: {error}"])
    else:
        yield Result({"llamacpp.decode_seconds": statistics.median(json.loads(output)[0]["samples_ns"]) / 1e9})
