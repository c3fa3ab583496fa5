import json
from typing import NamedTuple

import pytest

from jaxreg.cli.main import main


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout, parse_constant=lambda x: pytest.fail(f"{x} is not JSON"))

    @property
    def error(self):
        """The single line that a failed command prints."""
        assert self.status != 0
        assert self.stdout == ""
        (line,) = self.stderr.splitlines()
        return line


@pytest.fixture
def run_command(capsys):
    """Return a function that runs `jaxreg` in this process."""

    def run_main(*arguments):
        status = main([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_main


@pytest.fixture
def write_csv(tmp_path):
    """Return a function that writes text to a file, and returns its path."""

    def write_text(content):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode())
        return path

    return write_text


@pytest.fixture
def line_csv(write_csv):
    """A file whose fits, with and without the weights in `a`, were computed by hand."""
    return write_csv("x,y,a\n0,1,1\n1,3,2\n2,2,1\n3,5,2\n4,4,4\n")
