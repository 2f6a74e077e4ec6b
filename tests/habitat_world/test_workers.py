"""The worker protocol and its faults. None of this needs Habitat."""

import ast
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import is_running, wait_until

from language_rearrangement.worlds.habitat import worker
from language_rearrangement.worlds.habitat.pool import Launch, WorkerError, WorkerPool
from language_rearrangement.worlds.habitat.simulators import Simulators

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Habitat's workers need Linux")
BACKEND = Path(__file__).with_name("faulty_backend.py")
ECHO = "echo", {"text": "é\n"}


def launch(timeout=60, gpus=(-1,)):
    return Launch(
        python=sys.executable,
        backend=BACKEND,
        arguments={"greeting": "hi"},
        directory=Path(),
        timeout=timeout,
        gpus=gpus,
    )


def pool_of(workers, **options):
    return closing(WorkerPool(launch(**options), workers, frame_bytes=4, restarts=2))


def ask(pool, workers, *calls):
    return list(pool.run({worker: list(calls) for worker in range(workers)}).values())


def process_ids(pool, workers):
    return [results[0][2] for results in ask(pool, workers, ECHO)]


def test_workers_answer_share_their_frames_and_end_with_the_pool():
    with pool_of(2) as pool:
        results = pool.run({w: [("paint", {"at": w, "value": w + 5}), ECHO] for w in (0, 1)})
        assert [answers[1][:2] for answers in results.values()] == [["hi", "é\n"]] * 2
        assert pool.frames[:] == bytes([5, 6, 0, 0])
        workers = set(process_ids(pool, 2))
        assert len(workers) == sum(map(is_running, workers)) == 2
    assert not any(map(is_running, workers))


def test_an_exception_arrives_with_the_workers_own_traceback():
    with (
        pool_of(1) as pool,
        pytest.raises(WorkerError, match=r"(?s)faulty_backend.py.*in fail.*no such receptacle"),
    ):
        ask(pool, 1, ("fail", {}))


def test_a_killed_worker_is_replaced_and_reported_and_the_others_are_left_alone(caplog):
    with pool_of(2) as pool:
        before = process_ids(pool, 2)
        os.kill(before[1], signal.SIGKILL)
        after = process_ids(pool, 2)
    assert [one == other for one, other in zip(before, after, strict=True)] == [True, False]
    assert "Restarting simulator worker 1 (1 of 2). It was ended by signal 9" in caplog.text


def test_workers_that_die_together_restart_together(tmp_path):
    with pool_of(3, timeout=20) as pool:
        for process_id in process_ids(pool, 3):
            os.kill(process_id, signal.SIGKILL)
            wait_until(lambda process_id=process_id: not is_running(process_id))
        ask(pool, 3, ("meet", {"folder": str(tmp_path), "count": 3}))
        assert pool.restarted == [1, 1, 1]


def test_a_hung_worker_is_killed_and_its_replacement_is_asked_anew(tmp_path, caplog):
    with pool_of(1, timeout=3) as pool:
        hang = "hang", {"sign": str(tmp_path / "hung")}
        assert ask(pool, 1, hang, ECHO)[0][1][0] == "hi"
        assert not is_running(int((tmp_path / "hung").read_text()))
    assert "gave no answer for 3 s" in caplog.text


def test_a_worker_is_renewed_after_a_thousand_scenes_without_a_lost_frame_or_a_restart(caplog):
    frames, loads = np.zeros((2, 1, 1, 3), np.uint8), []
    with closing(Simulators(launch(), None, count=2, restarts=0)) as simulators:
        for step in range(2005):
            simulators.draw({0: {"scene": str(step % 7)}, 1: {"scene": str(step // 900)}}, 2, frames)
            high, low, scenes = frames[:, 0, 0].T.astype(int)
            assert scenes.tolist() == [step % 7, step // 900]
            loads.append((256 * high + low).tolist())
    assert loads == [[step % 1000 + 1, step // 900 + 1] for step in range(2005)]
    assert not caplog.text


def test_a_crashed_workers_replacement_counts_its_own_scenes_only(monkeypatch):
    monkeypatch.setattr("language_rearrangement.worlds.habitat.simulators._LOADS_PER_WORKER", 3)
    frames = np.zeros((1, 1, 1, 3), np.uint8)
    loads = []
    with closing(Simulators(launch(), None, count=1, restarts=1)) as simulators:
        for step in range(6):
            if step == 2:
                os.kill(process_ids(simulators._pool, 1)[0], signal.SIGKILL)
            simulators.draw({0: {"scene": str(step)}}, 1, frames)
            loads.append(frames[0, 0, 0, 1])
    assert loads == [1, 2, 1, 2, 3, 1]


def test_a_worker_outlives_the_thread_that_started_it(caplog):
    with pool_of(1) as pool:
        with ThreadPoolExecutor(1) as thread:
            native_id = thread.submit(threading.get_native_id).result()
            before = thread.submit(process_ids, pool, 1).result()
        wait_until(lambda: not Path(f"/proc/self/task/{native_id}").exists())
        assert process_ids(pool, 1) == before
    assert not caplog.text


def test_workers_take_the_cards_in_turn_and_a_replacement_keeps_its_own(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pool_of(3, gpus=[5, 6, 7]) as pool:
        assert ask(pool, 3, ("card", {})) == [[6], [5], [7]]
        os.kill(process_ids(pool, 3)[2], signal.SIGKILL)
        assert ask(pool, 3, ("card", {})) == [[6], [5], [7]]


def test_any_number_of_ranks_and_workers_share_the_cards_evenly(monkeypatch):
    for ranks, workers, cards in np.random.default_rng(0).integers(1, 10, (200, 3)).tolist():
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        loads = Counter()
        for rank in range(ranks):
            monkeypatch.setenv("LOCAL_RANK", str(rank))
            loads.update(map(launch(gpus=range(cards)).gpu_of, range(workers)))
        assert {loads[card] for card in range(cards)} <= {
            ranks * workers // cards,
            -(-ranks * workers // cards),
        }


def test_restarts_are_bounded():
    with pool_of(1) as pool, pytest.raises(WorkerError, match=r"(?s)restarted 2 times.*code 7.*last words"):
        ask(pool, 1, ("crash", {}))


@pytest.mark.slow
def test_no_process_or_shared_memory_outlives_a_killed_run(tmp_path):
    sign, shared = tmp_path / "hung", set(Path("/dev/shm").iterdir())
    script = (
        "import sys; from language_rearrangement.worlds.habitat.pool import *\n"
        "launch = Launch(python=sys.executable, backend=sys.argv[1], arguments={'greeting': ''}, "
        "directory='.', timeout=600, gpus=[-1])\n"
        "WorkerPool(launch, 1, 4, 0).run({0: [('hang', {'sign': sys.argv[2]})]})"
    )
    with subprocess.Popen([sys.executable, "-c", script, BACKEND, sign]) as run:
        wait_until(lambda: sign.exists() and sign.read_text())
        run.kill()
    wait_until(lambda: not is_running(int(sign.read_text())), seconds=30)
    assert set(Path("/dev/shm").iterdir()) <= shared


@pytest.mark.parametrize("script", ["serve.py", "simulator.py"])
def test_worker_code_is_python_3_9_and_imports_only_numpy_and_habitat(script):
    tree = ast.parse(Path(worker.__file__).with_name(script).read_text(), feature_version=(3, 9))
    imported = {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names <= {
        "numpy",
        "habitat",
        "habitat_sim",
        "magnum",
    }
