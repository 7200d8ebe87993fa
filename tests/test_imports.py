"""The rules of the architecture: imports run one way, and a class's name means one thing."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.tools import ROOT

# Within each package, a part imports only from the lines above its own.
LAYERS = {
    "": [
        "protocols certs",
        "common",
        "wire",
        "client server",
        "sync aio testing conform install",
        "oversight ssh sandbox",
        "cli",
        "__init__ __main__",
    ],
    "wire.": ["__init__", "transport", "remote", "kubeconfig", "apiclient tunnel"],
    "server.": [
        "__init__ settings statemachine request builtinflags",
        "unix tokens",
        "observe runtime identity",
        "session relay",
        "exec",
        "jobs",
        "control",
        "api",
        "http",
        "service",
        "cluster webhook",
    ],
}
PACKAGE = ROOT / "streamsrv"
# Each module's syntax tree, by a name such as `server.settings` or `cli.__init__`
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for pattern in ("**/*.py", "protocols/*.py", "certs/*.py")  # `**` does not follow links
    for path in PACKAGE.glob(pattern)
    if not path.stem.endswith("_pb2")
}


def part_of(name, package):
    return name.removeprefix(package).partition(".")[0]


def parts_in(package):
    return {part_of(name, package) for name in MODULES if name.startswith(package)}


# The top's parts, with the server's in place of the server
PARTS = (parts_in("") - {"server"}) | {f"server.{part}" for part in parts_in("server.")}


def imports(prefix):
    """The full names of all that a module or package imports, also inside functions."""
    for name, tree in MODULES.items():
        if f"{name}.".startswith(f"{prefix}."):
            package = f"streamsrv.{name}".rpartition(".")[0]
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)


def libraries(part):
    return {name.split(".")[0] for name in imports(part)}


def parts_used(prefix, package=""):
    package = f"streamsrv.{package}"
    return {part_of(name, package) for name in imports(prefix) if name.startswith(package)}


def modules_used(prefix):
    names = [name.removeprefix("streamsrv.") for name in imports(prefix) if "streamsrv." in name]
    return {module for name in names for module in (name, name.rpartition(".")[0])} & MODULES.keys()


def classes():
    for module, tree in MODULES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, ast.ClassDef))


@pytest.mark.parametrize(
    "package, part", [(package, part) for package in LAYERS for part in sorted(parts_in(package))]
)
def test_imports_run_one_way(package, part):
    rank = {name: rank for rank, layer in enumerate(LAYERS[package]) for name in layer.split()}
    used = parts_used(package + part, package) - {part, "__version__"}
    assert {other for other in used if rank[other] >= rank[part]} == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: modules_used(module) for module in MODULES}
    assert "server.exec.command" in graph["server.exec.attachment"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules


def test_protocols_do_no_io():
    assert not libraries("protocols") & {"trio", "asyncio", "socket", "ssl", "select", "subprocess"}


def test_a_command_knows_nothing_of_its_client():
    assert "wire" not in parts_used("server.exec.command")
    assert parts_used("server.exec.command", "server.") == {"unix", "exec"}
    assert "server.exec.attachment" not in modules_used("server.exec.command")


@pytest.mark.parametrize("module", ["ownership", "spool", "quotas"])
def test_the_rules_of_jobs_do_no_io(module):
    assert not libraries(f"server.jobs.{module}") & {"trio", "os", "socket", "time", "pathlib"}


def test_few_parts_name_a_runtime():
    def names_one(part):
        used = modules_used(part) - {"server.runtime.oci.scratch"}  # the supervisor cleans up
        return any(name.count(".") > 2 for name in used if name.startswith("server.runtime."))

    assert set(filter(names_one, PARTS)) == {
        "server.runtime",
        "server.relay",
        "server.cluster",
        "cli",
        "conform",
    }


@pytest.mark.parametrize(
    "library, homes",
    [
        ("hypercorn", {"server.http"}),
        ("google", {"server.runtime", "server.relay", "conform"}),
        ("httpx", set()),
    ],
)
def test_a_library_stays_in_its_parts(library, homes):
    assert {part for part in PARTS if library in libraries(part)} == homes


def test_every_class_has_a_docstring():
    assert [f"{m}.{node.name}" for m, node in classes() if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, node in classes():
        # Those are used with their module: `spdy.Ping`, `sync.Client`.
        if not module.startswith("protocols.") and module not in ("sync", "aio"):
            homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
