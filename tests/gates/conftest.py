import pytest

from tilewright._tools.cli import main


@pytest.fixture
def command(capsys):
    """Runs `tilewright ...` in this process, and gives its exit status and all that it printed."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.out + (printed.err if "--json" not in arguments else "")

    return run
