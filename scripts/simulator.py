"""Drives the real tuning policies on invented pipelines and machines, in simulated time.

Run it as: python scripts/simulator.py [--pipelines 200] [--first 0] [--seed N]
"""

from __future__ import annotations

import argparse
from concurrent.futures import ProcessPoolExecutor

from simulation.simulator import rate
from simulation.trials import invent, trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pipelines", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first pipeline")
    parser.add_argument("--seed", type=int, help="show the log of this one pipeline")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        run = invent(arguments.seed)
        print(run.budget, run.trainer, *run.ops, sep="\n")
        while run.now_s < 30:
            seen = len(run.lines)
            if windows := run.run(2):
                print(f"{run.now_s:4.0f} s: {rate(windows) / run.optimum():.0%} of the optimum")
            print("".join(f"    {line.text}\n" for line in run.lines[seen:]), end="")
        return
    seeds = range(arguments.first, arguments.first + arguments.pipelines)
    with ProcessPoolExecutor() as pool:
        outcomes = dict(zip(seeds, pool.map(trial, seeds)))
    missed = {seed: round(each.reached, 2) for seed, each in outcomes.items() if each.reached < 0.95}
    reached = len(outcomes) - len(missed)
    print(f"Simulated: {reached} of {len(outcomes)} reach 95% of the optimum in three decisions")
    print("missed:", missed)
    print("moved after settling:", [seed for seed, each in outcomes.items() if each.late_decisions])
    steady = [each for each in outcomes.values() if each.reached >= 0.95 and not each.late_decisions]
    print("meet every condition:", sum(each.within_budget for each in steady))
    print("over a budget:", [seed for seed, each in outcomes.items() if not each.within_budget])


if __name__ == "__main__":
    main()
