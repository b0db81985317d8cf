"""The tuning policies: pure functions of what was measured.

The runtime gives each pipeline a `Tuner` and feeds it every window. Before it does, it divides the
process's budget with `share(total, [tuner.demand(idle) ...])`. An idle pipeline sends no windows, so the
runtime calls its `Tuner.fit(budget)` instead, and applies those actions like any others.
"""
