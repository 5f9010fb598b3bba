"""The scheduling tables of docs/planner.md: `python -m tests.benchmarks.scheduling [--fresh] [TABLE...]`.

It uses the reference traces in ../shared where they exist, and otherwise, or with --fresh, generated ones.
The tables are main, pinned, variations, options and lending.
"""

import sys
from statistics import mean

from slurm_miso import catalogue
from slurm_miso.model.plan import Rules
from slurm_miso.simulator.comparison import summaries
from slurm_miso.simulator.experiment import Setup, simulate, summarise
from slurm_miso.simulator.traces.generator import generate
from slurm_miso.simulator.traces.jobs import read_trace
from slurm_miso.simulator.traces.profiles import miso_curves
from tests.helpers import SHARED

A100 = catalogue.gpu_model("A100-40GB")
SCENARIOS = {"light": (100, 8, 120), "paper": (100, 8, 60), "heavy": (100, 8, 30), "large": (1000, 40, 10)}
TARGETS = {"light": 0.94, "paper": 0.80, "heavy": 0.72, "large": 0.72}
REFERENCE = {  # from an independent simulator of the same rules, on the reference traces
    "light": {"whole": 960, "static": 1208, "miso": 871, "oracle": 849},
    "paper": {"whole": 2607, "static": 1306, "miso": 1217, "oracle": 1024},
    "heavy": {"whole": 3543, "static": 1555, "miso": 1620, "oracle": 1224},
    "large": {"whole": 5834, "static": 1608, "miso": 1704, "oracle": 1272},
}
VARIATIONS = {
    "restarts cost 5 s": {"restart_cost_s": 5},
    "restarts cost 120 s": {"restart_cost_s": 120},
    "no batch totals": {"totals": False},
    "half pinned, stating no size": {"pinned_share": 0.5, "default_memory_share": 0.5},
    "half pinned, asking for the smallest size that fits": {"pinned_share": 0.5},
    "the same, with `pinned_may_grow = false`": {"pinned_share": 0.5, "rules": Rules(pinned_may_grow=False)},
}
OPTIONS = {
    "as it is": {},
    "with history by workload": {"history": True},
    "with 10% noise on every rate": {"rate_noise": 0.1},
    **{
        f"`order = {order}`": {"rules": Rules(order=order)} for order in ("fifo", "shortest", "las", "gittins", "slurm")
    },
    "`max_load = 0.5`": {"rules": Rules(max_load=0.5)},
}
FRESH_SEEDS = range(9000, 9012)  # none of these was used for tuning


def shared_traces(scenario):
    paths = sorted(SHARED.glob(f"data/miso/traces/{scenario}-*.csv"))
    return [read_trace(path, miso_curves(), A100) for path in paths]


def fresh_traces(scenario):
    count, _, gap_s = SCENARIOS[scenario]
    return [generate(count, gap_s, seed) for seed in FRESH_SEEDS[: 2 if count > 100 else None]]


def measure(scenario, traces, policies, **setup):
    """Each policy's mean JCT, p99 JCT and restarts for each job, averaged over the traces."""
    cases = [(Setup(A100, SCENARIOS[scenario][1], **setup), policy, jobs) for policy in policies for jobs in traces]
    results = list(zip(cases, summaries(cases), strict=True))
    figures = "mean_jct_s", "p99_jct_s", "restarts_per_job"
    return {
        name: [mean(getattr(it, f) for case, it in results if case[1] == name) for f in figures] for name in policies
    }


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def main_table(traces, is_fresh):
    policies = "whole", "static", "miso", "oracle", "adaptive"
    ratios = ["÷ `miso`", *["÷ reference `miso`"] * (not is_fresh), "Target"]
    header("Scenario", *(f"`{name}`" for name in policies), *ratios, "p99 ÷ `miso`'s", "Restarts a job")
    for name in SCENARIOS:
        found = measure(name, traces[name], policies)
        (ours, our_p99, restarts), (theirs, their_p99, _) = found["adaptive"], found["miso"]
        against = [theirs, *[REFERENCE[name]["miso"]] * (not is_fresh)]
        means = (f"{found[policy][0]:.0f}" for policy in policies)
        row(
            name,
            *means,
            *(f"{ours / it:.3f}" for it in against),
            f"{TARGETS[name]:.2f}",
            f"{our_p99 / their_p99:.2f}",
            f"{restarts:.2f}",
        )


def variations_table(traces, _):
    header("`static` / `miso` / `adaptive`", *SCENARIOS)
    for title, setup in VARIATIONS.items():
        results = (measure(name, traces[name], ("static", "miso", "adaptive"), **setup) for name in SCENARIOS)
        row(title, *(" / ".join(f"{figures[0]:.0f}" for figures in found.values()) for found in results))


def pinned_table(traces, _):
    header("Half pinned, stating their least size", "`static`", "`adaptive`", "Ratio", "Target")
    for name in SCENARIOS:
        found = measure(name, traces[name], ("static", "adaptive"), pinned_share=0.5)
        theirs, ours = found["static"][0], found["adaptive"][0]
        row(name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.3f}", "under 1")


def options_table(traces, _):
    header("`adaptive`", *SCENARIOS)
    for title, setup in OPTIONS.items():
        row(title, *(f"{measure(name, traces[name], ['adaptive'], **setup)['adaptive'][0]:.0f}" for name in SCENARIOS))


def lending_table(traces, _):
    header("Mean JCT / urgent jobs' wait", *SCENARIOS)
    for title, per_gpu in (("nothing kept", 0), ("a 3g kept for each two GPUs", 0.5)):
        cells = []
        for name, (_, gpus, _) in SCENARIOS.items():
            setup = Setup(A100, gpus, urgent_share=0.1, rules=Rules(kept_sizes=(3,) * round(gpus * per_gpu)))
            jcts_s, waits_s = [], []
            for jobs in traces[name]:
                outcome = simulate(setup, "adaptive", jobs)
                starts_s = {it.job_id: it.start_s for it in reversed(outcome.segments)}
                jcts_s.append(summarise(jobs, outcome).mean_jct_s)
                waits_s += [starts_s[job.id] - job.submit_s for job in jobs if job.id in outcome.urgent]
            cells.append(f"{mean(jcts_s):.0f} / {mean(waits_s):.1f}")
        row(title, *cells)


def main():
    is_fresh = "--fresh" in sys.argv or not SHARED.is_dir()
    traces = {name: (fresh_traces if is_fresh else shared_traces)(name) for name in SCENARIOS}
    print(f"Mean JCT in seconds, on {'generated' if is_fresh else 'the reference'} traces.")
    tables = {
        "main": main_table,
        "pinned": pinned_table,
        "variations": variations_table,
        "options": options_table,
        "lending": lending_table,
    }
    for name in [word for word in sys.argv if word in tables] or tables:
        tables[name](traces, is_fresh)


if __name__ == "__main__":
    main()
