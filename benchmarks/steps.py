"""Times the steps of the real `generate`, its own overhead included."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

from . import pagecache
from .cases import Device, Figures, Tokens, Workload


class StepTimer(BaseStreamer):
    """A step ends when its token reaches the host, so a GPU needs no further synchronisation."""

    def __init__(self, cold_files: list[Path], counters: Callable[[], Figures]) -> None:
        self.cold_files = cold_files
        self.counters = counters
        self.steps: list[Figures] = []
        self.tokens: Tokens = []

    def run(self, model: PreTrainedModel, workload: Workload, device: Device) -> None:
        random = torch.Generator().manual_seed(0)
        prompt = torch.randint(100, model.config.vocab_size, (workload.batch, workload.length), generator=random)
        prompts = [torch.tensor([tokens]) for tokens in workload.prompts] or [prompt] * workload.calls
        for prompt in (prompt.to(device) for prompt in prompts):
            self._awaiting_prompt = True
            self._start_step(self.counters())
            model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                min_new_tokens=workload.new_tokens,
                max_new_tokens=workload.new_tokens,
                use_cache=workload.use_cache,
                pad_token_id=0,
                streamer=self,
            )

    def put(self, value: torch.Tensor) -> None:
        if self._awaiting_prompt:  # `generate` streams the prompt before any token.
            self._awaiting_prompt = False
            return
        now = time.perf_counter()
        totals = self.counters()
        step = {name: total - self._totals[name] for name, total in totals.items()}
        # A prefetcher keeps working during eviction, so rates are taken over that time too.
        elapsed = now - self._eviction_start
        rates = {name.replace("_bytes", "_rate"): size / elapsed for name, size in step.items() if "_bytes" in name}
        self.steps.append({"seconds": now - self._start} | step | rates)
        self.tokens.append(value.flatten().tolist())
        self._start_step(totals)

    def end(self) -> None:
        pass

    def steady_step(self, workload: Workload) -> Figures:
        """The median step, without the first few: they take the prompt, and warm up kernels and prefetchers.

        On real prompts steps differ for good reason, so there it is the mean of all but those that take a prompt.
        """
        if workload.prompts:
            later = [step for index, step in enumerate(self.steps) if index % workload.new_tokens]
            return {name: statistics.mean(step[name] for step in later) for name in later[0]}
        steady = self.steps[min(3, len(self.steps) // 3) :]
        return {name: statistics.median(step[name] for step in steady) for name in steady[0]}

    def _start_step(self, totals: Figures) -> None:
        self._totals = totals
        self._eviction_start = time.perf_counter()
        pagecache.evict(self.cold_files)
        self._start = time.perf_counter()
