"""Streams models from disk to the CPU. Without CASE it runs every case but `large`, which writes 31 GB."""

import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from . import llamacpp, pagecache
from .cases import (
    GB,
    MB,
    Cache,
    Case,
    Job,
    Ratio,
    Result,
    Workload,
    disk_share,
    host_limit,
    host_peak,
    overhead,
    speedup,
)
from .llama import Llama, write_checkpoint
from .options import Options, parse, parser_for
from .report import Report, collect, log
from .runner import Runner

DECODE = Workload("decode", new_tokens=16)
BATCH = replace(DECODE, batch=8)
PROMPT = Workload("prompt", new_tokens=1, length=512, calls=4)


def per_token(over_accelerate: float | None = None, over_loaded: float | None = None) -> tuple[Ratio, ...]:
    return (
        speedup("per token", "decode_seconds", "accelerate", over_accelerate),
        overhead("per token", "decode_seconds", over_loaded),
    )


@dataclass(frozen=True)
class Setup:
    model: str
    budget: int
    cache: Cache
    dtype: str = "bfloat16"
    workload: Workload = DECODE
    ratios: tuple[Ratio, ...] = (*per_token(), disk_share())
    slow_workload: Workload | None = None  # A beginning of the workload, for Accelerate.

    def case(self, name: str, folder: Path, fits_in_ram: bool = True) -> Case:
        ours = Job("outsize", folder, self.cache, (self.workload,), self.dtype, budget=(("cpu", self.budget),))
        loaded = replace(ours, contender="loaded", cache="warm" if self.cache == "warm" else "cold-start", budget=())
        accelerate = replace(ours, contender="accelerate", workloads=(self.slow_workload or self.workload,))
        jobs = (*([loaded] if fits_in_ram else []), ours, accelerate)
        shape = f"prompt of {self.workload.batch} x {self.workload.length} tokens"
        prompts = f"{len(self.workload.prompts)} prompts" if self.workload.prompts else shape
        title = f"{self.model} in {self.budget / MB:,.0f} MB, {self.cache}, {prompts}"
        return Case(name, title, jobs, (*self.ratios, host_peak(self.workload.name)), host_limit(self.budget))


SMOLLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"

FIRST_TOKEN = speedup("call to first token", "first_token_seconds", "accelerate", 2)
PROMPT_RATIOS = (overhead("prompt", "prompt_seconds", 1.15), speedup("prompt", "prompt_seconds", "accelerate"))
LARGE_RATIOS = (*per_token(over_accelerate=3), speedup("per token", "decode_seconds", "llamacpp", 4), disk_share())

SETUPS = {
    "cold": Setup(SMOLLM, GB, "cold", ratios=(*per_token(over_accelerate=3), disk_share(0.85), FIRST_TOKEN)),
    "warm": Setup(SMOLLM, GB, "warm", ratios=per_token(over_loaded=1.25)),
    "prompt": Setup(SMOLLM, GB, "cold", workload=PROMPT, ratios=PROMPT_RATIOS),
    "batch": Setup(SMOLLM, GB, "cold", workload=BATCH),
    "small-cold": Setup(SMALL_SMOLLM, 250 * MB, "cold"),
    "small-warm": Setup(SMALL_SMOLLM, 250 * MB, "warm"),
    "gpt2-cold": Setup(GPT2, 250 * MB, "cold", "float32"),
    "gpt2-warm": Setup(GPT2, 250 * MB, "warm", "float32"),
    "t5-cold": Setup(T5, 120 * MB, "cold", "float32"),
    "t5-warm": Setup(T5, 120 * MB, "warm", "float32"),
}
COMPILED: dict[str, Cache] = {"compiled-warm": "warm", "compiled-cold": "cold"}
CONTENDERS = ["loaded", "accelerate", "outsize", "llamacpp", "loaded_compiled", "outsize_compiled"]


def compiled_case(cache: Cache) -> Case:
    case = Setup(SMOLLM, GB, cache).case(f"compiled-{cache}", snapshot(SMOLLM))
    loaded, eager, _ = case.jobs
    jobs = [loaded, eager, replace(eager, contender="outsize_compiled")]
    step = "outsize_compiled.decode_seconds"
    ratios = [Ratio("per token, time over eager", step, "outsize.decode_seconds", at_most=1)]
    if cache == "warm":
        jobs.append(replace(loaded, contender="loaded_compiled"))
        ratios += [
            Ratio("per token, time over fully loaded", step, "loaded_compiled.decode_seconds", at_most=1.25),
            Ratio("compile time", "outsize_compiled.compile_seconds", "loaded_compiled.compile_seconds", at_most=1.5),
        ]
    return replace(case, title=f"{case.title}, compiled", jobs=tuple(jobs), ratios=tuple(ratios))


def snapshot(model: str) -> Path:
    """A local folder, so that the network plays no part in any timing."""
    files = {"allow_patterns": ["*config.json", "model*.safetensors*"], "ignore_patterns": ["*/*"]}
    try:
        folder = Path(snapshot_download(model, local_files_only=True, **files))
        if pagecache.weight_files(folder):
            return folder
    except LocalEntryNotFoundError:
        pass
    folder = Path(snapshot_download(model, **files))
    pagecache.flush(pagecache.weight_files(folder))
    return folder


def run_large(runner: Runner, options: Options) -> tuple[Case, list[Result]]:
    llama = Llama(options.layers)
    model = f"a generated {llama.nbytes / GB:.1f} GB Llama"
    setup = Setup(model, llama.scaled(16 * GB), "cold-start", ratios=LARGE_RATIOS)
    return run_generated("large", llama, setup, runner, llamacpp_tokens=5)


def run_generated(
    name: str, llama: Llama, setup: Setup, runner: Runner, llamacpp_tokens: int
) -> tuple[Case, list[Result]]:
    """Meant for a machine with less RAM than the model, so nothing is evicted between passes."""
    options = runner.options
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        case = setup.case(name, Path(folder), fits_in_ram=False)
        if any(job.contender in options.contenders for job in case.jobs):
            log(f"writing {setup.model}")
            write_checkpoint(llama, Path(folder))
        rounds = runner.run(case)
    # Afterwards, not in alternation: the disk then needs room for only one copy.
    if "llamacpp" in options.contenders:
        add_llamacpp(llama, llamacpp_tokens, rounds, options)
    return case, rounds


def add_llamacpp(llama: Llama, tokens: int, rounds: list[Result], options: Options) -> None:
    llama_bench = shutil.which(options.llama_bench)
    if llama_bench is None:
        log(f"skipping llama.cpp: {options.llama_bench} was not found. Put it on PATH or give --llama-bench.")
        return
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        log("writing the same model as GGUF")
        path = Path(folder) / "model.gguf"
        llamacpp.write_gguf(llama, path)
        for result in rounds:
            result.update(collect(llamacpp.measure(llama_bench, path, tokens, options.timeout)))


def main() -> int:
    parser = parser_for(__doc__, [*SETUPS, *COMPILED, "large"], CONTENDERS, timeout=900)
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's benchmark program")
    options = parse(parser)
    runner, report = Runner(options), Report(options.json)
    for name in options.cases or [*SETUPS, *COMPILED]:
        if name == "large":
            report.add(*run_large(runner, options))
        else:
            setup = SETUPS.get(name)
            case = setup.case(name, snapshot(setup.model)) if setup else compiled_case(COMPILED[name])
            report.add(case, runner.run(case))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
