"""The retention and the total size of recordings."""

import json
import os
import time
import uuid

from streamsrv.server.observe.pruning import LEAST_SIZE, RecordingIndex
from tests.support.kubectl import Kubectl
from tests.support.server import PODS
from tests.support.waiting import wait_until


def store(folder, namespace, size=LEAST_SIZE, age=0, user="someone"):
    path = folder / f"{uuid.uuid4()}.cast"
    path.write_text(json.dumps({"title": f"{user}: exec {namespace}/pod/main"}).ljust(size))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_the_largest_namespace_loses_its_oldest_whoever_its_user_is(tmp_path):
    quiet = [store(tmp_path, "quiet", age=9000) for _ in range(4)]
    user = 'x": exec quiet/pod/main'
    loud = [store(tmp_path, "loud", 100, age, user) for age in range(30, 0, -1)]
    index = RecordingIndex(tmp_path)
    index.scan(0, (), is_indexed=True)
    assert index.trim(10 * LEAST_SIZE, {}, ()) == []
    assert set(tmp_path.iterdir()) == {*quiet, *loud[-6:]}
    still_open = store(tmp_path, "loud", 7 * LEAST_SIZE)
    assert index.trim(10 * LEAST_SIZE, {still_open.stem: "loud"}, [still_open.stem]) == [
        still_open.stem
    ]
    assert set(tmp_path.iterdir()) == {*quiet, still_open}


def test_nothing_is_deleted_unless_the_operator_asks_and_then_only_ours(serve, tmp_path):
    (casts := tmp_path / "casts").mkdir()
    old, recent = store(casts, "a", age=7200), store(casts, "a", age=60)
    (other := casts / "notes.cast").touch()
    os.utime(other, (1, 1))
    with serve(f"--pods={PODS}", f"--record-dir={casts}") as server:
        Kubectl(server.kubeconfig).sh("true")
    assert old.exists()
    serve(f"--pods={PODS}", f"--record-dir={casts}", "--record-retention=1h")
    wait_until(lambda: not old.exists())
    assert recent.exists() and other.exists()


def test_a_terminal_that_floods_is_ended_and_pushes_out_no_other_namespace(serve, tmp_path):
    (casts := tmp_path / "casts").mkdir()
    kept = store(casts, "quiet", 100_000, age=9000)
    server = serve(f"--pods={PODS}", f"--record-dir={casts}", "--record-total=300000")
    with Kubectl(server.kubeconfig) as kubectl:
        terminal = kubectl.on_terminal("exec", "-it", "sleeper", "--", "sh", "-c", "seq 50000; cat")
        assert (terminal.finish(), b"--record-total" in terminal.screen) == (1, True)
    wait_until(lambda: list(casts.iterdir()) == [kept])
