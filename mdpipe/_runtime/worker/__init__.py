"""The template process, and the workers that it forks."""
