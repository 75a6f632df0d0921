"""The command line, `tts-jax`."""

from pathlib import Path

import click

from tts_jax.results.result import load


@click.group()
@click.version_option(package_name="tts_jax")
def main() -> None:
    """Monte Carlo studies of stochastic approximation."""


@main.command()
@click.argument("result", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def show(result: Path) -> None:
    """Print a saved result."""
    click.echo(load(result))
