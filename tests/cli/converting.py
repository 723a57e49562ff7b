"""Runs `blockfp8 convert` in this process."""

from typer.testing import CliRunner

from blockfp8.cli import app


def convert(source, out, format, *options, exit_code=0):
    arguments = ["convert", str(source), str(out), "--format", format, *options]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def refusal(source, out, format, *options):
    message = convert(source, out, format, *options, exit_code=1)
    assert not list(out.parent.glob(f"{out.name}*"))
    return message
