"""The rules of the architecture: imports run one way, and a class's name means one thing."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.tools import ROOT

# A part imports only from the lines above its own.
LAYERS = [
    "protocols certs",
    "errors pods",
    "tasks",
    "documents limits process settings statemachine",
    "request transport",
    "options",
    "client unix observe",
    "runtime sync aio",
    "session relay",
    "jobs",
    "builtins control",
    "api",
    "http",
    "server",
    "cluster testing conform",
    "cli",
    "__init__ __main__",
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer.split()}
PACKAGE = ROOT / "streamsrv"
PARTS = {path.stem: path for path in PACKAGE.iterdir() if path.suffix == ".py"} | {
    path.parent.name: path.parent for path in PACKAGE.glob("*/__init__.py")
}
# Each module's syntax tree, by a name such as `session.job` or `cli.__init__`
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for part in PARTS.values()
    for path in (part.rglob("*.py") if part.is_dir() else [part])
    if not path.stem.endswith("_pb2")
}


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


def parts_used(prefix):
    return {name.split(".")[1] for name in imports(prefix) if name.startswith("streamsrv.")}


def modules_used(prefix):
    names = [name.removeprefix("streamsrv.") for name in imports(prefix) if "streamsrv." in name]
    return {module for name in names for module in (name, name.rpartition(".")[0])} & MODULES.keys()


def classes():
    for module, tree in MODULES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, ast.ClassDef))


@pytest.mark.parametrize("part", sorted(PARTS))
def test_imports_run_one_way(part):
    used = parts_used(part) - {part, "__version__"}
    assert {other for other in used if RANK[other] >= RANK[part]} == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: modules_used(module) for module in MODULES}
    assert "session.job" in graph["session.attachment"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules


def test_protocols_do_no_io():
    assert not libraries("protocols") & {"trio", "asyncio", "socket", "ssl", "select", "subprocess"}


def test_a_job_knows_nothing_of_its_client():
    assert not parts_used("session.job") & {"transport", "observe"}
    assert not modules_used("session.job") & {"session.sessions", "session.attachment"}


def test_few_parts_name_a_runtime():
    def names_one(part):
        used = modules_used(part) - {"runtime.oci.scratch"}  # the supervisor cleans up with that
        return any(name.count(".") > 1 for name in used if name.startswith("runtime."))

    assert set(filter(names_one, PARTS)) == {"runtime", "cli", "relay", "cluster", "conform"}


@pytest.mark.parametrize(
    "library, homes",
    [("hypercorn", {"http"}), ("google", {"runtime", "relay", "conform"}), ("httpx", set())],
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
