"""Imports run one way, and the wire formats do no I/O."""

import ast
from importlib.util import resolve_name

import pytest

from tests.support.tools import ROOT

# A part imports only from the lines above its own.
LAYERS = [
    "protocols certs",
    "errors tasks pods",
    "limits process settings",
    "request transport",
    "client unix observe",
    "runtime job",
    "session relay",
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


def imports(part):
    """All that it imports, also inside functions, as full names."""
    for path in PARTS[part].rglob("*.py") if PARTS[part].is_dir() else [PARTS[part]]:
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def libraries(part):
    return {name.split(".")[0] for name in imports(part)}


@pytest.mark.parametrize("part", sorted(PARTS))
def test_imports_run_one_way(part):
    used = {name.split(".")[1] for name in imports(part) if name.startswith("streamsrv.")}
    assert {other for other in used - {part, "__version__"} if RANK[other] >= RANK[part]} == set()


def test_protocols_do_no_io():
    assert not libraries("protocols") & {"trio", "asyncio", "socket", "ssl", "select", "subprocess"}


@pytest.mark.parametrize("library, home", [("hypercorn", "http")])
def test_a_library_has_one_home(library, home):
    assert [part for part in PARTS if library in libraries(part)] == [home]
