"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer

from nr_positioning.core.site import Site
from nr_positioning.estimation.locator import Method
from nr_positioning.site_file import read_site

_SELECTION_PANEL = "Source selection, if the recording holds several"

# These are plain aliases and not `type` statements, since Typer reads the annotations at run time.
RecordingArgument = Annotated[
    Path, typer.Argument(metavar="RECORDING", help="A bag (directory or file) or an .npz file.")
]
RecordingsArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="RECORDING",
        help="Bags (directories or files) or .npz files. Those that overlap in time are merged into one recording.",
    ),
]
OutputRecordingArgument = Annotated[
    Path, typer.Argument(metavar="OUT", help="A new .npz file. Any other name gives a new bag directory.")
]
SiteOption = Annotated[
    Site | None,
    typer.Option("--site", parser=read_site, metavar="FILE", help="A site file that overrides the recorded one."),
]
ModelOption = Annotated[Path | None, typer.Option("--model", help="A model file to use instead of the default model.")]
MethodOption = Annotated[Method, typer.Option("--method", help="The estimator. first-path and music need no model.")]
TrackOption = Annotated[bool, typer.Option("--track", help="Fuse the fixes with odometry, as the tracker node does.")]
UeOption = Annotated[str | None, typer.Option("--ue", help="The UE's id.", rich_help_panel=_SELECTION_PANEL)]
GnbOption = Annotated[str | None, typer.Option("--gnb", help="The gNB's name.", rich_help_panel=_SELECTION_PANEL)]
CsiTopicOption = Annotated[
    str | None, typer.Option("--csi-topic", help="The Csi topic.", rich_help_panel=_SELECTION_PANEL)
]
OdometryOption = Annotated[
    str | None,
    typer.Option("--odometry", help="The odometry: an Odometry topic, /tf, or none.", rich_help_panel=_SELECTION_PANEL),
]
ReferenceOption = Annotated[
    str | None,
    typer.Option(
        "--reference",
        help="The ground truth: a pose topic, /tf, a TUM file, or none.",
        rich_help_panel=_SELECTION_PANEL,
    ),
]


def expand_option_group(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with an option for each field of the dataclass that is its parameter `group_options`.

    Typer has no way to share a list of options, since it reads them from each command's signature.
    """
    parameters = dict(inspect.signature(command).parameters)
    group_class = parameters.pop("group_options").annotation
    group_parameters = inspect.signature(group_class).parameters

    @wraps(command)
    def run_command(**arguments: object) -> None:
        """Call `command` with `arguments`, of which those of the group are combined."""
        group = group_class(**{name: arguments.pop(name) for name in group_parameters})
        command(group_options=group, **arguments)

    vars(run_command)["__signature__"] = inspect.Signature([*parameters.values(), *group_parameters.values()])
    return run_command
