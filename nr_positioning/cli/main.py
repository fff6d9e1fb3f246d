"""The nr-positioning executable: command registration and error reporting."""

import gc
import signal
import sys
from typing import Annotated

import typer
from threadpoolctl import threadpool_limits

from nr_positioning import __version__
from nr_positioning.cli import convert, evaluate, inspect_model, locate, plan, simulate, training
from nr_positioning.cli.setting_names import format_cli_option
from nr_positioning.core.errors import Refusal
from nr_positioning.core.messages import set_log_setting_formatter

# The net allocations between two garbage collections. Assumed: frequent ones slow the import of the large libraries.
GC_ALLOCATION_THRESHOLD = 100_000

app = typer.Typer(
    help="Locate an indoor robot from the channel estimates of one 5G base station.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("plan")(plan.plan_coverage)
app.command("locate")(locate.locate_snapshots)
app.command("pretrain")(training.pretrain_model)
app.command("train")(training.train_model)
app.command("update")(training.update_model)
app.command("calibrate")(training.calibrate_model)
app.command("inspect")(inspect_model.inspect_model)
app.command("evaluate")(evaluate.evaluate_recordings)
app.command("convert")(convert.convert_recording)
app.command("simulate")(simulate.write_simulated_recording)


def _print_version(is_requested: bool) -> None:
    """Print the version and exit if `is_requested`, which is the value of --version."""
    if is_requested:
        typer.echo(f"nr-positioning {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that precede the command. Their callbacks handle them."""


def main() -> None:
    """Run the command in `sys.argv`. Rejected input and file errors give a message and exit status 1."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    threadpool_limits(1)  # the matrices are too small for BLAS threads, which busy-wait if the cores are in use
    set_log_setting_formatter(format_cli_option)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, which removes unfinished output
    try:
        app()
    except Refusal as error:
        sys.exit(f"nr-positioning: {error.message.format_text(format_cli_option)}")
    except OSError as error:
        sys.exit(f"nr-positioning: {error}")
    finally:
        # Avoid a final garbage collection over the imported libraries at exit. Training needs that collection, because
        # Triton, which PyTorch's ONNX exporter imports, would otherwise report its objects as leaked.
        if "torch" not in sys.modules:
            gc.freeze()
