"""The command's entry point. Every failure leaves here as one line and an exit code."""

import io
import os
import sys
from typing import Annotated, Any, NoReturn

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would print its own account of errors that we report

import typer

from draftlane.cli.admin import scope, status, swap_drafter
from draftlane.cli.bench import UndecidedError, bench
from draftlane.cli.calibrate import calibrate
from draftlane.cli.decide import decide
from draftlane.cli.generate import generate
from draftlane.cli.learning import learner
from draftlane.cli.options import with_option_groups
from draftlane.cli.oracle import oracle
from draftlane.cli.probe import check_model, probe
from draftlane.cli.run_batch import run_batch
from draftlane.cli.serve import serve
from draftlane.cli.services import drafter, target
from draftlane.cli.train_head import train_head
from draftlane.cli.variables import check_variables, variable_for
from draftlane.errors import DraftlaneError
from draftlane.version import VERSION

app = typer.Typer(
    help="Speculative decoding as services, with the same tokens as plain decoding.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_CHECKS = check_model, oracle, probe, calibrate, bench
_SERVICES = target, drafter, learner
for command in (generate, decide, run_batch, serve, status, swap_drafter, scope, train_head, *_CHECKS, *_SERVICES):
    app.command()(with_option_groups(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"draftlane {VERSION}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    group: Any = context.command
    if (name := context.invoked_subcommand) and "--help" not in sys.argv:
        check_variables(name, [option.envvar for option in group.commands[name].params if option.envvar])


def with_variables() -> Any:
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        for option in command.params:
            if option.opts[0].startswith("--"):
                option.envvar = variable_for(name, option.opts[0])
    return group


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the locale lacks
    try:
        code = with_variables()(sys.argv[1:] or ["--help"], prog_name="draftlane", standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except UndecidedError as error:
        _fail(str(error), 3)
    except (DraftlaneError, OSError) as error:
        _fail(str(error), 1)
    if code == 130:
        _fail("interrupted", code)
    sys.exit(code)


def _fail(cause: str, code: int) -> NoReturn:
    print("error:", *cause.split(), file=sys.stderr)
    sys.exit(code)
