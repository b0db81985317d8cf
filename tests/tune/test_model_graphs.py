"""The model policy on invented windows, for shapes that the simulator's chains do not have."""

from dataclasses import replace

from tune_support import MIB, ROOMY, changes, op, window

from mdpipe._tune.sharing import Demand, share
from mdpipe._tune.tuner import Tuner

WORKERS = "num_parallel_workers"


def waiting(name, inputs=(), rows=200, **fields):
    """Two workers that wait all of the time."""
    timed = {
        "rows": rows,
        "rows_taken": rows,
        "chunks": rows,
        "busy_s": 2.0,
        "cpu_s": 0.0,
        "run_delay_s": 0.0,
        "depth": 2,
    }
    return op(name, inputs, **{**timed, **fields})


def light(name, inputs=(), rows=200, **fields):
    return waiting(name, inputs, rows, **{"workers": 1, "busy_s": 0.001, "chunks": 20, **fields})


def first_move(*ops, budget=ROOMY, tuner=None):
    """With a trainer that could go five times as fast."""
    tuner = tuner or Tuner("model", "auto", True)
    for second in range(6):
        each = window(*ops, start_s=second, steps=20, trainer_wait_s=0.8, epoch_end=False)
        if actions := tuner.observe(each, budget)[0]:
            return changes(actions)
    return {}


def test_both_branches_of_a_zip_are_sized_in_one_move():
    found = first_move(waiting("a"), waiting("b", busy_s=1.0), light("zip", ["a", "b"]))
    assert (found["a", WORKERS], found["b", WORKERS]) == (12, 6)


def test_rows_that_a_filter_drops_are_counted():
    found = first_move(waiting("source", rows=1000), light("filter", ["source"], rows=200))
    assert found["source", WORKERS] == 12


def test_a_branch_that_is_not_being_read_keeps_its_workers():
    resting = waiting("second", rows=0, busy_s=0.0, workers=6, rows_per_step=10)
    found = first_move(waiting("first"), resting, light("concat", ["first", "second"]))
    assert found["first", WORKERS] == 12
    assert ("second", WORKERS) not in found


def test_first_chunks_alone_are_no_reason_to_grow():
    cold = waiting("source", cold_rows=200, cold_chunks=200, cold_busy_s=2.0)
    assert ("source", WORKERS) not in first_move(cold, light("batch", ["source"]))


def test_a_pinned_op_stays():
    pinned = waiting("source", min_workers=2, max_workers=2)
    assert not first_move(pinned, light("batch", ["source"], min_workers=1, max_workers=1))


def test_remote_workers_use_remote_cores_only():
    remote = waiting("source", cpu_s=2.0, remote=True)
    found = first_move(
        remote, light("batch", ["source"]), budget=replace(ROOMY, cores=1, processes=2, remote_cores=6)
    )
    assert 6 <= found["source", WORKERS] <= 7


def test_actors_that_queue_get_no_more_than_the_clusters_cores():
    queueing = waiting("source", cpu_s=0.3, run_delay_s=0.9, remote=True, full=0)
    batch = light("batch", ["source"], full=0)
    tuner = Tuner("model", "auto", True)
    assert not first_move(queueing, batch, budget=replace(ROOMY, remote_cores=2), tuner=tuner)
    assert "queue for the cluster's cores or for the network" in tuner.explain()
    assert first_move(queueing, batch, budget=replace(ROOMY, remote_cores=16))["source", WORKERS] > 2


def test_only_small_slots_are_spent_on_the_jitter_of_a_starved_trainer():
    def deepened(slot_bytes):
        uneven = waiting("source", busy_s=0.3, cpu_s=0.3, workers=2, slot_bytes=slot_bytes, full=0)
        return ("source", "prefetch_size") in first_move(uneven, light("batch", ["source"], full=0))

    assert deepened(MIB)
    assert not deepened(20 * MIB)


def test_without_run_delay_a_full_machine_is_not_taken_for_waiting():
    tuner = Tuner("model", "auto", True)
    crowded = waiting("source", workers=6, busy_s=6.0, cpu_s=2.0, run_delay_s=None)
    found = first_move(crowded, light("batch", ["source"]), budget=replace(ROOMY, cores=2), tuner=tuner)
    assert found["source", WORKERS] <= 3
    assert "computes, starved of a core" in tuner.explain()


def test_running_pipelines_share_fairly_and_an_idle_one_gives_way():
    modest, greedy = Demand(cores=3, memory_bytes=100, processes=4), Demand(memory_bytes=2**40, processes=999)
    first, second = share(ROOMY, [modest, greedy])
    assert (first.cores, first.memory_bytes, first.processes) == (3, 100, 4)
    assert (second.cores, second.memory_bytes, second.processes) == (13, 2**34 - 100, 252)

    idle = Demand(idle=True, memory_bytes=2**33, processes=40, least_bytes=MIB, least_processes=2)
    resting, training = share(ROOMY, [idle, greedy])
    assert (resting.cores, resting.memory_bytes, resting.processes) == (0, MIB, 2)
    assert (training.cores, training.processes) == (16, 254)
    resting, training = share(ROOMY, [idle, modest])
    assert (resting.processes, training.processes) == (40, 216)


def test_shares_never_add_up_to_more_than_the_whole():
    assert share(ROOMY, []) == []
    assert share(ROOMY, [Demand(idle=True)]) == [ROOMY]
    needy = Demand(least_bytes=2**34, least_processes=200)
    shares = share(ROOMY, [needy] * 3)
    assert sum(each.memory_bytes for each in shares) <= ROOMY.memory_bytes
    assert sum(each.processes for each in shares) <= ROOMY.processes


def test_an_idle_pipeline_shrinks_only_when_a_running_one_needs_its_share():
    validation = Tuner("model", "auto", True)
    ops = waiting("source", workers=20, busy_s=19.0, rows=1900), light("batch", ["source"], rows=1900)
    for second in range(2):
        validation.observe(window(*ops, start_s=second, trainer_wait_s=0.0, epoch_end=False), ROOMY)
    total = replace(ROOMY, processes=30)
    left = share(total, [validation.demand(idle=True), Demand(processes=5)])[0]
    assert validation.fit(left) == ([], [])
    left = share(total, [validation.demand(idle=True), Demand(processes=25)])[0]
    assert changes(validation.fit(left)[0])["source", WORKERS] == 4
    assert validation.fit(left) == ([], [])
