"""What the libraries raise and return when something is missing, late or out of place."""

import errno
import multiprocessing
import pickle

import pytest

import streamsrv
from streamsrv import FileError, NoSuchFile, NoSuchFolder, NoSuchProgram, Refused, sync
from tests.support.node import unique
from tests.support.tools import LAB
from .flavours import FLAVOURS, drive
from .test_library import python

MISSING = [
    (NoSuchProgram, "nothing", lambda c: c.run("sleeper", ["nothing"])),
    (NoSuchProgram, "/no/thing", lambda c: c.run("sleeper", ["/no/thing"], timeout=60)),
    (NoSuchFolder, "/no/dir", lambda c: c.run("sleeper", ["true"], workdir="/no/dir")),
    (NoSuchFile, "/no/file", lambda c: c.read_file("sleeper", "/no/file", retries=20)),
    (NoSuchFile, "/tmp/none", lambda c: c.download("sleeper", "/tmp/none", "/tmp", retries=20)),
    (NoSuchFolder, "/no/file", lambda c: c.write_file("sleeper", "/no/file", "", retries=20)),
    (NoSuchFolder, "/no/file", lambda c: c.upload("sleeper", __file__, "/no/file", retries=20)),
]


def test_what_is_missing_has_an_error_of_its_own_and_is_not_tried_again(kubeconfig, caplog):
    client = sync.Client(kubeconfig)
    for kind, path, call in MISSING:
        with pytest.raises(FileError) as raised:
            call(client)
        error = raised.value
        assert (type(error), error.path, error.errno) == (kind, path, errno.ENOENT)
        assert str(error).startswith(f"{path}: no such ")
    assert not caplog.records
    for options in {}, {"env": {"A": "b"}}:
        with pytest.raises(FileError, match=r"^/etc/passwd: cannot be run: Permission denied$"):
            client.run("sleeper", ["/etc/passwd"], **options)


def test_a_job_that_cannot_start_says_so_too(server):
    client = sync.Client(server.kubeconfig)
    for options in {"job": unique("job")}, {"reconnect": 30}:
        with pytest.raises(NoSuchProgram):
            client.run("sleeper", ["nothing"], **options)


def test_write_file_makes_parents(kubeconfig):
    client = sync.Client(kubeconfig)
    folder = client.run("sleeper", ["mktemp", "-d"]).stdout.decode().strip()
    client.write_file("sleeper", f"{folder}/a b/-c/file", "text", parents=True)
    assert client.read_file("sleeper", f"{folder}/a b/-c/file") == b"text"
    with pytest.raises(FileError) as raised:
        client.write_file("sleeper", f"{folder}/a b/-c/file/x/y", "", parents=True)
    assert raised.value.errno == errno.ENOTDIR
    client.run("sleeper", ["rm", "-r", folder])


def test_a_timeout_is_told_from_its_exit_code(kubeconfig):
    client = sync.Client(kubeconfig)
    for script, timeout in ("exit 124", 600), ("sleep 600", 0.2):
        result = client.run("sleeper", ["sh", "-c", script], timeout=timeout)
        assert (result.exit_code, result.timed_out) == (124, timeout < 1)


def test_a_retry_of_a_job_knows_that_it_has_timed_out(server):
    client = sync.Client(server.kubeconfig)
    for script, timeout in ("exit 124", 600), ("sleep 600", 1):
        options = {"timeout": timeout, "job": unique("job")}
        results = [client.run("sleeper", ["sh", "-c", script], **options) for _ in range(2)]
        assert [result.timed_out for result in results] == [timeout == 1] * 2


async def test_a_run_with_options_takes_one_connection_after_the_first(gateway):
    client = streamsrv.Client(gateway.kubeconfig())
    await client.run("sleeper", ["true"], timeout=60)
    gateway.heads.clear()
    for _ in range(3):
        await client.run("sleeper", ["true"], timeout=60, env={"A": "b"})
    assert ["streamsrv%3Arun" in head for head in gateway.heads] == [True] * 3


@pytest.mark.lab
def test_a_pod_that_has_moved_to_a_stock_node_still_gets_its_options():
    client = sync.Client(LAB / "admin.kubeconfig")
    client.run("sleeper", ["true"])
    client._trio._client.known("sleeper").has_builtins = True
    assert client.run("sleeper", ["sh", "-c", "echo $A"], env={"A": "b"}).stdout == b"b\n"


def _refused_in_a_pool(client):
    client.pods("not a selector(")


def test_what_is_public_can_be_pickled(server, tmp_path):
    client = sync.Client(server.kubeconfig)
    client.start_job("sleeper", unique("job"), ["true"])
    errors = [getattr(streamsrv, name) for name in streamsrv.__all__]
    errors = [kind for kind in errors if isinstance(kind, type) and issubclass(kind, Exception)]
    values = [Refused(403, "no") if kind is Refused else kind("why") for kind in errors]
    for error in [*values, NoSuchFile("why", "/path", errno.ENOENT)]:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    values = [client.run("sleeper", ["true"]), *client.pods(), *client.list_jobs("sleeper")]
    values += [streamsrv.Stdio(size=streamsrv.TerminalSize(1, 2)), streamsrv.ExecOptions(user="1")]
    values += [streamsrv.Settings(state_dir=tmp_path)]
    assert pickle.loads(pickle.dumps(values)) == values
    with multiprocessing.get_context("spawn").Pool(1) as pool, pytest.raises(Refused) as raised:
        pool.apply_async(_refused_in_a_pool, [client]).get(60)
    assert raised.value.status == 400


@pytest.mark.parametrize("flavour", FLAVOURS[:2])
def test_the_other_clients_can_be_pickled_too(server, flavour):
    async def test(client):
        await client.pods()
        assert await pickle.loads(pickle.dumps(client)).pods()

    drive(flavour, test, server.kubeconfig)


def test_under_gevent_there_is_one_error_and_its_way_out_works(cli):
    script = """if True:
        from gevent import monkey; monkey.patch_all()
        import subprocess, sys, streamsrv.sync
        try:
            streamsrv.sync.Client()
        except streamsrv.Unsupported as error:
            print(error, flush=True)
        subprocess.run([sys.executable, *"-m streamsrv exec sleeper -- echo hi".split()])"""
    why, output = python("-c", script, env=cli.env).splitlines()
    assert ("gevent" in why, "subprocess" in why, output) == (True, True, "hi")
