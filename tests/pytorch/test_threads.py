"""Kernels give correct results and do not hang under Python threads, OpenMP settings and fork()."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gatework as gw
from gatework.backends.cpu import threads
from tests.pytorch import workload
from tests.pytorch.layer_fixtures import INPUT_SIZE, make_layer_pair
from tests.pytorch.processes import run_python
from tests.support import assert_close_by_norm, compute_outputs_and_gradients, full_run_only

needs_two_cpus = pytest.mark.skipif(
    threads.count_available_cpus() < 2, reason="needs an OpenMP pool on 2 CPUs"
)


@pytest.fixture(scope="module")
def cases():
    return workload.make_cases()


def test_python_threads_share_layers_from_first_call(cases, set_threads):
    set_threads(2)
    calls = []
    for kind in "leaky", "lstm cell", "lstm":
        (layer, torch_layer), x = make_layer_pair(kind), torch.randn(5, 2, INPUT_SIZE)
        calls.append((layer, x, compute_outputs_and_gradients(torch_layer, x)))

    def run_calls(_):
        workload.check_cases(3 * calls + cases)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run_calls, range(6)))


def test_thread_count_can_change_between_passes_and_exceed_cpu_count(cases, set_threads):
    excess_count = 2 * os.cpu_count() + 1
    for layer, x, _ in cases:
        set_threads(1)
        expected = dict(enumerate(torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters()))))
        for forward, backward in (2, 1), (1, 2), (excess_count, 2), (2, excess_count):
            set_threads(forward)
            loss = layer(x)[0].sum()
            set_threads(backward)
            assert_close_by_norm(
                dict(enumerate(torch.autograd.grad(loss, list(layer.parameters())))), expected
            )


def test_repeated_call_is_bitwise_deterministic(cases, set_threads):
    set_threads(2)
    for layer, x, _ in cases:
        first = compute_outputs_and_gradients(layer, x)
        for _ in range(4):
            assert_close_by_norm(compute_outputs_and_gradients(layer, x), first, 0)


def test_calls_stay_fused_without_openmp_pool(cases, set_threads, monkeypatch):
    monkeypatch.setattr(threads, "load_thread_pool", lambda: None)
    set_threads(3)  # a count that no other test has prepared kernels for
    workload.check_cases(cases)
    assert " 1 thread" in gw.explain(*cases[0][:2])


def test_pool_with_fewer_threads_than_requested():
    run_python(
        """
        import torch
        from tests.pytorch import workload
        torch.set_num_threads(2)
        workload.check_cases(workload.make_cases())
        """,
        OMP_THREAD_LIMIT=1,
    )


@needs_two_cpus
@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("OMP_PROC_BIND", "true", 2),
        pytest.param("OMP_PROC_BIND", "spread", 2, marks=full_run_only),
        pytest.param("OMP_PLACES", "threads", 2, marks=full_run_only),
        pytest.param("GOMP_CPU_AFFINITY", "{0} {1}", 2, marks=full_run_only),
        ("GOMP_CPU_AFFINITY", "{1}", 1),
        ("OMP_PROC_BIND", "master", 1),  # binds every thread to the main thread's CPU
    ],
)
def test_thread_binding_keeps_all_bound_cpus(variable, value, expected):
    code = """
        from tests.pytorch import workload
        print(workload.count_kernel_threads())
    """
    assert int(run_python(code, **{variable: value.format(*sorted(os.sched_getaffinity(0)))})) == expected


WORKER_SCRIPT = """
import multiprocessing, sys

def start_pool():
    import torch
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()

def run_worker(starts_pool):
    if starts_pool:
        start_pool()
    from tests.pytorch import workload
    print(workload.count_kernel_threads())

{preload}

if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    worker = context.Process(target=run_worker, args=({starts_pool},), daemon=True)
    worker.start()
    worker.join(400)
    sys.exit(worker.exitcode != 0)
"""
IMPORT_BACKEND = "import gatework.backends.cpu.threads"
START_THREAD = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"


@needs_two_cpus
@pytest.mark.parametrize(
    ("method", "preload", "starts_pool", "expected"),
    [
        pytest.param("spawn", "", False, 2, id="spawn", marks=full_run_only),
        pytest.param("forkserver", "", True, 2, id="forkserver, pool started in worker"),
        pytest.param("forkserver", IMPORT_BACKEND, False, 2, id="forkserver, preloaded", marks=full_run_only),
        pytest.param(
            "forkserver", f"{IMPORT_BACKEND}; {START_THREAD}", True, 2, id="forkserver with a thread"
        ),
        pytest.param("forkserver", "start_pool()", False, 1, id="forkserver with a pool"),
        pytest.param(
            "forkserver",
            f"{IMPORT_BACKEND}; start_pool()",
            False,
            1,
            id="preloaded with a pool",
            marks=full_run_only,
        ),
        pytest.param(
            "fork",
            "import torch; torch.set_num_threads(2)",
            False,
            2,
            id="fork before import",
            marks=full_run_only,
        ),
        pytest.param("fork", IMPORT_BACKEND, True, 2, id="fork after import"),
        pytest.param(
            "fork", "start_pool()", False, 1, id="fork with a pool before import", marks=full_run_only
        ),
        pytest.param("fork", f"{IMPORT_BACKEND}; start_pool()", False, 1, id="fork with a pool after import"),
    ],
)
def test_worker_is_single_threaded_only_with_inherited_pool(tmp_path, method, preload, starts_pool, expected):
    script = tmp_path / "main.py"
    script.write_text(WORKER_SCRIPT.format(method=method, preload=preload, starts_pool=starts_pool))
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    assert int(run_python(code)) == expected


@needs_two_cpus
def test_child_forked_after_parallel_kernels_reuses_layers():
    output = run_python("""
        import multiprocessing, torch
        from tests.pytorch import workload
        torch.set_num_threads(2)
        cases = workload.make_cases()
        workload.check_cases(cases)

        def run_worker():
            workload.check_cases(cases[:1])
            print(workload.count_kernel_threads())

        worker = multiprocessing.get_context("fork").Process(target=run_worker, daemon=True)
        worker.start()
        worker.join(400)
        print(workload.count_kernel_threads())
    """)
    assert output.split() == ["1", "2"]
