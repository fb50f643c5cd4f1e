"""The `imgparquet` command. Commands import the library when they run, so that `--help` is instant."""

import io
import sys
import warnings
from typing import Any

import click

from imgparquet._cli.build import build
from imgparquet._cli.console import say
from imgparquet._cli.demo import demo
from imgparquet._cli.edit import add_columns, compact, delete, drop_columns, update
from imgparquet._cli.explore import report, show, stats
from imgparquet._cli.export import export
from imgparquet._cli.history import diff, history, restore, tag
from imgparquet._cli.inspect import head, info, rejected
from imgparquet._cli.maintenance import vacuum, verify
from imgparquet._cli.store import store
from imgparquet.errors import ImgParquetError

_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # On Windows, click would expand even a quoted glob, and `$name` in any value.
        return super().main(*args, **{**kwargs, "windows_expand_args": False})

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", err=True)
            try:
                return super().invoke(ctx)
            except ImgParquetError as error:
                _fail(f"Error: {error}", error, 1)
            except BrokenPipeError:
                raise  # click ends quietly, as `| head` expects
            except OSError as error:  # such as a full disk behind stdout
                _fail(f"Error: {error}", error, 1)
            except KeyboardInterrupt as error:
                _fail("Interrupted.", error, _INTERRUPTED)


def _fail(message: str, error: BaseException, status: int) -> None:
    say("\n".join([message, *getattr(error, "__notes__", ())]), err=True)
    raise SystemExit(status)


@click.group(
    cls=_Commands,
    commands=[
        build,
        info,
        head,
        rejected,
        stats,
        show,
        report,
        delete,
        update,
        add_columns,
        drop_columns,
        compact,
        history,
        diff,
        tag,
        restore,
        verify,
        vacuum,
        export,
        store,
        demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="imgparquet", prog_name="imgparquet")
def main() -> None:
    """Turn images into Parquet datasets, and look into them.

    \b
    Try:  imgparquet demo
          imgparquet build photos/ train/ --labels folder --size 224
    """
