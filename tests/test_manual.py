"""The manual's links lead somewhere, and each command in it is run, or says that it is not."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.tools import ROOT, TOOLS, need
from tests.support.waiting import wait_until

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The sections whose blocks another test takes from the page
RUN_ELSEWHERE = {
    ("client.md", "Recipes"): "client/test_recipes.py",
    ("install.md", "By hand"): "vm/first_boot.py",
}
# Commands that go on until they are interrupted, and what they print once they work
LASTING = {
    " port-forward ": "Forwarding",
    "streamsrv serve ": "serving on",
    " logs -f ": "a log line",
}
STAND_INS = "psql", "pg_dump", "pg_restore", "vacuumdb", "migrate"


def blocks(page):
    """The language and the text of each block that is for this module to run."""
    for section in PAGES[page].read_text().split("\n## "):
        if (page, section.partition("\n")[0]) not in RUN_ELSEWHERE:
            found = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", section)
            for language, text in found:
                if language != "yaml" and not text.startswith("# Not run"):
                    yield language, text


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in *PAGES.values(), ROOT / "CHANGELOG.md":
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []


def test_other_tests_run_the_sections_that_are_left_to_them():
    for (_, heading), test in RUN_ELSEWHERE.items():
        assert heading in (ROOT / "tests" / test).read_text()


@pytest.fixture
def start(serve, tmp_path):
    """Starts a line of shell as a reader would, whose cluster has the pods `web` and `db`."""
    recipes = Path(need("ssh", TOOLS / "recipes/bin/ssh")).parent
    for folder in "bin", "site", ".ssh":
        (tmp_path / folder).mkdir()
    scripts = dict.fromkeys(STAND_INS, "exec cat")
    # OpenSSH does not go by $HOME.
    scripts |= {name: f'exec {recipes / name} -F ~/.ssh/config "$@"' for name in ("ssh", "scp")}
    for name, line in scripts.items():
        (script := tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        script.chmod(0o755)
    (tmp_path / "migrate").symlink_to("bin/migrate")
    for name in "shop.dump", "site/index.html", ".ssh/config":
        (tmp_path / name).touch()
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / "repo.git"], check=True)
    folders = tmp_path / "bin", recipes, Path(sys.executable).parent, os.environ["PATH"]
    env = {"PATH": ":".join(map(str, folders)), "HOME": str(tmp_path)}
    container = {"name": "main", "command": ["sh", "-c", "echo a log line; exec sleep inf"]}
    container |= {"workingDir": str(tmp_path), "env": [{"name": "PATH", "value": env["PATH"]}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}}
    pods = [pod | {"metadata": {"name": name, "labels": {"app": name}}} for name in ("web", "db")]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump_all(pods))
    flags = "--allow-exec-as=any", "--toolbox=/bin/busybox", "--handoff"
    env["KUBECONFIG"] = str(serve(f"--pods={tmp_path}/pods.yaml", *flags).kubeconfig)
    env |= {"STREAMSRV_LISTEN": "127.0.0.1:0", "XDG_STATE_HOME": str(tmp_path), "BUILD_ID": "7"}

    def start(line):
        with (tmp_path / "output").open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            options = {"cwd": tmp_path, "env": os.environ | env, "start_new_session": True}
            return subprocess.Popen(["bash", "-ec", line], **streams, **options)

    return start


@pytest.mark.lab
@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))])
def test_each_command_works_as_it_is_written(page, start, tmp_path):
    def run(line):
        sign = next((sign for words, sign in LASTING.items() if words in line), None)
        process, output = start(line), tmp_path / "output"
        try:
            if sign:
                wait_until(lambda: sign in output.read_text() or process.poll() is not None, 60)
                assert process.poll() is None, (line, output.read_text())
            else:
                assert process.wait(120) == 0, (line, output.read_text())
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)
            process.wait(60)

    for language, text in blocks(page):
        if language == "python":
            (tmp_path / "test_example.py").write_text(text)
            run(f"{'pytest -p no:xdist' if 'def test_' in text else 'python'} test_example.py")
            continue
        assert language == "sh"
        lines = text.replace("\\\n", "").splitlines()
        variables = [line for line in lines if re.match(r"\w+=", line)]
        for line in lines:
            if line not in variables:
                run("\n".join([*variables, line]))
