"""The profiler's samples, and the page and trace that are drawn from them."""
