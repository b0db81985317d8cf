"""Taking the ops, and the trainer's settings, to a fresh process. Both ends use these modules."""
