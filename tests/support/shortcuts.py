"""The two things that most tests do: write a dataset, and run a command."""

from click.testing import CliRunner

import imgparquet as ip
from imgparquet._cli import main


def write(source, url, schema=None, **options):
    """Build in this thread, which starts no workers and lets patches act."""
    return ip.write_dataset(source, url, schema, **{"scheduler": "sync", **options})


def run(*words, status=0):
    """Run `imgparquet`, and check its exit status unless that is None."""
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert status is None or result.exit_code == status, result.output
    return result
