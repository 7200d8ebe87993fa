"""The grammar of the built-in commands."""

import pytest

from streamsrv.common.options import ExecOptions
from streamsrv.server.jobs import verbs


def parse(line):
    return verbs.parse(f"streamsrv:{line}".split())


def run(*command, job="", **options):
    return verbs.RunVerb(job=job, command=command, options=ExecOptions(**options))


@pytest.mark.parametrize(
    ("line", "verb"),
    [
        ("run --job a -- ls", run("ls", job="a")),
        ("run --job=a --job=b ls", run("ls", job="b")),
        ("run ls --job=a -- -l", run("ls", "--job=a", "--", "-l")),
        ("run -- --job=a", run("--job=a")),
        ("run --workdir -- -- ls", run("ls", workdir="--")),
        ("run --env A=1=2 --env=B= --env=B=3 ls", run("ls", env={"A": "1=2", "B": "3"})),
        ("run --timeout=1m --toolbox --user a:1 -", run("-", timeout=60, toolbox=True, user="a:1")),
        ("attach a --stderr-offset 7", verbs.AttachVerb(job="a", stdout_offset=0, stderr_offset=7)),
        ("kill a", verbs.KillVerb(job="a", signal=None)),
        ("kill --signal=int -- a", verbs.KillVerb(job="a", signal=2)),
        ("jobs --json", verbs.JobsVerb(json=True)),
        ("rm --help", verbs.HelpVerb()),
    ],
)
def test_what_a_line_means(line, verb):
    assert parse(line) == verb


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("run --use=0 ls", "there is no flag --use (did you mean --user?)"),
        ("run -eTOKEN ls", "there is no flag -e"),
        ("run --secret=TOKEN ls", "there is no flag --secret"),
        ("run --env TOKEN ls", "invalid value for --env: write NAME=VALUE"),
        ("run --detach=no ls", "--detach takes no value"),
        ("run --job", "--job needs a value"),
        ("run --overflow=x ls", "invalid value for --overflow: 'x' is neither block nor drop"),
        ("attach --stdout-offset=-1 a", "--stdout-offset: '-1' is not a number of bytes"),
        ("attach --stdout-offset=1k a", "--stdout-offset: '1k' is not a number of bytes"),
        ("wait", "streamsrv:wait needs a job's NAME"),
        ("wait ../a", "invalid value for NAME"),
        ("rm a b", "streamsrv:rm has no use for 'b'"),
        ("jobs a", "streamsrv:jobs has no use for 'a'"),
    ],
)
def test_a_mistake_is_named_without_the_value_of_a_variable(line, why):
    message = parse(line).message
    assert why in message
    assert "TOKEN" not in message
