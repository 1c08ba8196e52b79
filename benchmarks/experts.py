"""Mixtures of experts. Without CASE it runs `granite`; `large` and `gpu` write 30 GB."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from .cases import GB, Cache, Case, Job, Ratio, Result, Workload, disk_share, host_limit, speedup
from .cpu import Setup, per_token, run_generated, snapshot
from .gpu import GPU, decode, peaks
from .llama import Mixture, write_checkpoint
from .options import parse, parser_for
from .prompts import tokenized
from .report import Report
from .runner import Runner

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REAL: dict[str, tuple[Cache, str]] = {
    "granite": ("cold", "held-out"),
    "granite-warm": ("warm", "held-out"),
    "granite-tuning": ("cold", "tuning"),
}
READ = Ratio("read per token, over 0.40 GB", "outsize.decode_read_bytes", "limit.read_bytes", at_most=1)


def run_granite(name: str, runner: Runner) -> tuple[Case, list[Result]]:
    cache, prompts = REAL[name]
    workload = Workload("decode", new_tokens=24, prompts=tuple(map(tuple, tokenized(GRANITE, prompts))))
    ratios = (*per_token(over_accelerate=4), READ, disk_share()) if cache == "cold" else per_token()
    setup = Setup(GRANITE, GB, cache, workload=workload, ratios=ratios)
    case = replace(setup, slow_workload=replace(workload, prompts=workload.prompts[:1])).case(name, snapshot(GRANITE))
    case = replace(case, limits=case.limits | {"limit.read_bytes": 0.4 * GB})
    return case, runner.run(case)


def run_large(mixture: Mixture, runner: Runner) -> tuple[Case, list[Result]]:
    ratios = (*per_token(over_accelerate=4), speedup("per token", "decode_seconds", "llamacpp", 2), disk_share())
    model = f"a generated {mixture.nbytes / GB:.1f} GB mixture"
    (workload,), (slow,) = decode(48), decode(4)
    setup = Setup(model, mixture.scaled(16 * GB), "cold-start", workload=workload, ratios=ratios, slow_workload=slow)
    return run_generated("large", mixture, setup, runner, llamacpp_tokens=90)


def run_gpu(mixture: Mixture, runner: Runner) -> tuple[Case, list[Result]]:
    gpu, host = mixture.nbytes // 4, mixture.nbytes + 4 * GB
    with tempfile.TemporaryDirectory(dir=runner.options.scratch) as folder:
        write_checkpoint(mixture, Path(folder))
        ours = Job("outsize", Path(folder), "warm", decode(48), device=GPU, budget=((GPU, gpu), ("cpu", host)))
        jobs = (
            replace(ours, contender="loaded", budget=()),
            ours,
            replace(ours, contender="accelerate", workloads=decode(4)),
        )
        title = f"a generated {mixture.nbytes / GB:.1f} GB mixture, a quarter on the GPU and the rest in RAM"
        ratios = (*per_token(over_accelerate=10), *peaks("decode"))
        case = Case("gpu", title, jobs, ratios, {"limit.gpu_bytes": gpu} | host_limit(host))
        return case, runner.run(case)


def main() -> int:
    generated = {"large": run_large, "gpu": run_gpu}
    parser = parser_for(__doc__, [*REAL, *generated], ["loaded", "accelerate", "outsize", "llamacpp"], timeout=900)
    parser.set_defaults(layers=Mixture.layers)
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's benchmark program")
    options = parse(parser)
    runner, report = Runner(options), Report(options.json)
    for name in options.cases or ["granite"]:
        report.add(*(run_granite(name, runner) if name in REAL else generated[name](Mixture(options.layers), runner)))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
