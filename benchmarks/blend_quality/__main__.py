"""Divergence from a full prefill against all tokens computed: our rule, and the baselines at equal work."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.blend_quality.ablations import ABLATIONS, ablated
from benchmarks.blend_quality.rules import BASELINES
from benchmarks.blend_quality.summary import Trial, lines
from benchmarks.blend_quality.trials import KV_TOKENS, Trials, equal_share
from benchmarks.blend_quality.workloads import WORKLOADS
from benchmarks.blend_quality.workloads.case import Source
from dedup.blend.rules import DEFAULT_TOLERANCE
from gpu.model.loading import DTYPES

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traffic/ and qa/")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tolerances", nargs="+", type=float, default=[DEFAULT_TOLERANCE])
    parser.add_argument(
        "--baselines", nargs="*", choices=BASELINES, default=list(BASELINES), help="at the first's work"
    )
    parser.add_argument("--ablations", nargs="+", choices=ABLATIONS, default=[], help="at the first tolerance")
    parser.add_argument("--prompts", type=int, help="only the first so many")
    parser.add_argument("--tuning", action="store_true", help="the split that our rule was chosen on")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--kv-tokens", type=int, default=KV_TOKENS)
    parser.add_argument("--calibration", type=Path, help="a file from `dedup calibrate`")
    parser.add_argument("--cache", type=Path, help="a folder that keeps references and builds between runs")
    parser.add_argument("--out", type=Path, help="a folder for each workload's results, which the chart reads")
    options = parser.parse_args(arguments)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPES[options.dtype])
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    source = Source(options.data, AutoTokenizer.from_pretrained(options.model, model_max_length=10**9), options.tuning)
    for name in options.workloads:
        print(f"{name}, {options.model}", flush=True)
        workload = WORKLOADS[name](source)
        cases, name_in_cache = workload.cases[: options.prompts], f"{name}-tuning" if options.tuning else name
        settings = {"kv_tokens": options.kv_tokens, "calibration": options.calibration}
        new_trials = partial(
            Trials, model, replace(workload, cases=cases, name=name_in_cache), options.cache, **settings
        )
        trials = new_trials()
        with trials.engine as engine:
            print(f"  scale {engine.blend_scale:.3g}" + ("" if engine.is_calibrated else ", not calibrated"))
            (first, *others), done = options.tolerances, []
            _report(trials.run("ours", first), done, name, options.out)
            for rule in options.baselines:
                _report(trials.run(rule, equal_share(done[0])), done, name, options.out)
            for tolerance in others:
                _report(trials.run("ours", tolerance), done, name, options.out)
        del trials, engine  # Two engines' copies of the weights might not fit.
        for ablation in options.ablations:
            _report(_run_ablated(new_trials, ablation, first), done, name, options.out)


def _run_ablated(new_trials: Callable[[], Trials], ablation: str, tolerance: float) -> Trial:
    """In an engine of its own, since it may build its chunks otherwise."""
    with ablated(ablation), (trials := new_trials()).engine:
        return trials.run("ours", tolerance) | {"rule": ablation}


def _report(trial: Trial, done: list[Trial], name: str, out: Path | None) -> None:
    done.append(trial)
    print(*(f"  {line}" for line in lines(trial, done[0])), sep="\n", flush=True)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        (out / f"quality-{name}.json").write_text(json.dumps(done))


if __name__ == "__main__":
    main()
