"""The tuning policies: pure functions of what was measured."""
