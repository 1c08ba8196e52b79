"""What `outsize run` does with a loaded model: a prompt in, a streamed reply and its cost out."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TextStreamer

import outsize
from outsize.cli.terminal import print_note, print_output
from outsize.errors import CheckpointError, OutsizeError
from outsize.planning.sizes import format_size


def stream_reply(model: Any, prompt: str, *, name: str, revision: str | None, max_new_tokens: int) -> None:
    _require_text_generation(model, name)
    tokenizer = _load_tokenizer(name, revision)
    input_ids = torch.tensor([_encode(tokenizer, prompt)], device=model.device)
    allowed_tokens = _fit_to_context(model.config, input_ids.shape[1], max_new_tokens)
    streamer = _TimedStreamer(tokenizer)
    model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=allowed_tokens,
        do_sample=False,
        num_beams=1,
        streamer=streamer,
    )
    if len(streamer.token_seconds) == allowed_tokens < max_new_tokens:
        print_note("Stopped at the end of the model's context.")
    print_note(_describe_cost(model, streamer.token_seconds))


class _TimedStreamer(TextStreamer):
    """Prints the reply as it comes, and notes how long after the start each token came."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.token_seconds: list[float] = []
        self._start = time.perf_counter()

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.token_seconds += [time.perf_counter() - self._start] * value.numel()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print_output(text, end="\n" if stream_end else "")


def _require_text_generation(model: Any, name: str) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate() and model.main_input_name == "input_ids"):
        raise OutsizeError(
            f'"{name}" is a {type(model).__name__}, which cannot generate text from a prompt. '
            "Choose a language model, or call this one from Python with outsize.from_pretrained."
        )


def _load_tokenizer(name: str, revision: str | None) -> PreTrainedTokenizerBase:
    folder = Path(name).expanduser()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder if folder.is_dir() else name, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise CheckpointError(f'The tokenizer of "{name}" cannot be loaded: {error}') from error
    # Without its files, transformers may build a tokenizer that knows only its special tokens and a space.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise CheckpointError(f'The tokenizer of "{name}" has no vocabulary. Save its files beside the weights.')
    return tokenizer


def _encode(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise OutsizeError("--prompt holds bytes that are not text. Convert it to UTF-8.") from None
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        text = str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        tokens = tokenizer.encode(text, add_special_tokens=False)  # The template has written them.
    else:
        tokens = tokenizer.encode(prompt)
    if not tokens:
        raise OutsizeError(f'--prompt "{prompt}" gives this model no tokens to start from. Write some text.')
    return tokens


def _fit_to_context(config: Any, prompt_tokens: int, max_new_tokens: int) -> int:
    """Return how many tokens can be generated. Past its context, a model with learned positions would crash."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context is None or context <= 0:
        return max_new_tokens
    if prompt_tokens > context:
        raise OutsizeError(f"--prompt has {prompt_tokens} tokens, but this model takes at most {context}. Shorten it.")
    taken = 1 if config.is_encoder_decoder else prompt_tokens
    return min(max_new_tokens, max(context - taken, 1))


def _describe_cost(model: Any, token_seconds: list[float]) -> str:
    stats = outsize.stats(model)
    count, first, last = len(token_seconds), token_seconds[0], token_seconds[-1]
    # The first token also pays for the prompt, so the speed is that of the others.
    speed = (count - 1) / (last - first) if last > first else count / last
    peaks = ", ".join(
        f"{format_size(nbytes)} on {f'GPU {device}' if isinstance(device, int) else device}"
        for device, nbytes in stats.peak_bytes.items()
    )
    return (
        f"{count} {'token' if count == 1 else 'tokens'}, {speed:.2f} tokens/s (the first after {first:.2f} s), "
        f"{format_size(stats.bytes_read // count)} read per token, peak memory {peaks}"
    )
