"""`python -m mdpipe.demo`: train on CIFAR-10 while AutoTune speeds up a starved pipeline."""
