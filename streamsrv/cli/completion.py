"""`streamsrv completion`"""

import click
from click.shell_completion import get_completion_class


@click.command(
    "completion",
    epilog="""\b
Examples:
  source <(streamsrv completion bash)
  streamsrv completion fish > ~/.config/fish/completions/streamsrv.fish""",
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print a script that completes commands, flags, pods and containers."""
    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(ctx.find_root().command, {}, "streamsrv", "_STREAMSRV_COMPLETE").source())
