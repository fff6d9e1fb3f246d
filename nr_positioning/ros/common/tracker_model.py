"""The tracker node's site model: its parameter, and its comparison with the site file and with the fixes."""

from collections.abc import Callable

from nr_positioning.core.fix import Fix
from nr_positioning.core.site import Site
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.model.site_check import check_model_change, describe_site_mismatch, has_gnb_mismatch
from nr_positioning.ros.common.model_parameter import declare_model_parameter
from nr_positioning.ros.common.node import BaseNode


class TrackerModel:
    """Holds the `model` that the parameter of `node` names, and passes each later one to `on_change`."""

    def __init__(self, node: BaseNode, site: Site, on_change: Callable[[Model], None]) -> None:
        self.model: Model | None = None
        self.has_gnb_mismatch = False  # between `model` and the site file
        self._site = site
        self._on_change = on_change
        self._model_id_by_gnb: dict[str, str] = {}  # of the latest fix
        self._ue_ids: list[str] = []  # of the latest fix; empty stands for all robots of the site file
        description = "Path of the site model that produced the fixes. The tracker uses its multipath map."
        if path := declare_model_parameter(node, description, self._replace_model):
            self._store_model(load_model(path))

    def record_fix(self, fix: Fix) -> None:
        """Note the UE of `fix`, and which model computed it if the site file lists its gNB."""
        self._ue_ids = [fix.ue_id]
        if fix.model_id and fix.gnb in self._site.gnbs:
            self._model_id_by_gnb[fix.gnb] = fix.model_id

    def get_warning_message(self, ue_id: str) -> str:
        """Return how the model differs from that of the fixes, or from the site file for `ue_id`; "" if it does not."""
        if self.model is None:
            return ""
        messages = [self._describe_other_model(self.model), describe_site_mismatch(self.model, self._site, [ue_id])]
        return "; ".join(filter(None, messages))

    def _describe_other_model(self, model: Model) -> str:
        """Return a warning if any gNB's latest fix was not computed by `model`, or else ""."""
        for gnb, model_id in self._model_id_by_gnb.items():
            if not model.matches_id(model_id):
                return (
                    f"the fixes come from model {model_id} at gNB {gnb}, but the tracker has {model.id}, so it "
                    "uses no multipath map for them: give both nodes the same model"
                )
        return ""

    def _store_model(self, model: Model) -> None:
        """Keep `model`, and build its cached multipath maps, which would otherwise delay the first fix."""
        for gnb_model in model.gnb_models.values():
            _ = gnb_model.multipath_maps
        self.model = model
        self.has_gnb_mismatch = has_gnb_mismatch(model, self._site)

    def _replace_model(self, model: Model) -> None:
        """Keep and announce `model`, or raise `Refusal` if it does not fit the site file."""
        check_model_change(self.model, model, self._site, self._ue_ids)
        self._store_model(model)
        self._model_id_by_gnb.clear()  # a gNB that is now out of range may have changed to this model too
        self._on_change(model)
