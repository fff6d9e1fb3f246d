"""The command line tool, run in the test's process."""

from typer.testing import CliRunner

from nr_positioning.cli.main import app


def run_command(*arguments):
    """Run the tool with `arguments`, assert that it succeeds, and return its output. Exceptions propagate."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
