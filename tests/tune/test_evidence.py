"""What the model policy takes as evidence of the trainer's pace."""

from mdpipe._metrics.window import Window
from mdpipe._tune.evidence import Evidence


def sample(duration_s, steps):
    return Window(0.0, duration_s, (), steps=steps)


def test_a_pause_is_not_a_slow_trainer_even_when_it_is_all_the_evidence():
    pause, usual = sample(15.0, 40), sample(0.1, 10)
    assert Evidence(samples=(pause,)).steady() == []
    assert Evidence(samples=(pause, usual)).steady() == [usual]


def test_steps_that_are_slow_again_and_again_count():
    slow = (sample(3.0, 1),) * 4
    assert Evidence(samples=slow).steady() == list(slow)
