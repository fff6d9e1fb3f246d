"""Selection of this robot's UE among the UEs on a topic."""

from collections.abc import Collection

from nr_positioning.core.site import Site
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.node import BaseNode

AMBIGUITY_TIMEOUT_S = 2.0  # After the last message of a second UE. Assumed.
MAX_LISTED_UE_COUNT = 8  # In the diagnostics. Assumed.
MAX_LISTED_ID_LENGTH = 64  # The characters of each listed id. Assumed.


class UeSelector:
    """Accepts the messages of the UEs in `ue_ids`.

    If `ue_ids` is empty, it selects the first UE that it receives. It then accepts nothing while a second UE is
    active, because either could be this robot.
    """

    def __init__(self, ue_ids: Collection[str]) -> None:
        self.ue_ids = set(ue_ids)
        self.rejected_ue_ids: set[str] = set()  # at most MAX_LISTED_UE_COUNT
        self._second_ue_timeout: InputTimeout | None = None  # exists once a UE has been selected automatically

    @property
    def is_ambiguous(self) -> bool:
        """Whether the UE was selected automatically and a second UE is active."""
        return self._second_ue_timeout is not None and not self._second_ue_timeout.has_expired()

    @property
    def ambiguity_message(self) -> str:
        """The error message while the selection is ambiguous, and otherwise an empty string."""
        if not self.is_ambiguous:
            return ""
        listed_ids = ", ".join(map(repr, sorted(self.ue_ids | self.rejected_ue_ids)))
        return f"several UEs are received ({listed_ids}): set ue_id"

    def accept_ue(self, ue_id: str, is_valid: bool) -> bool:
        """Register a message from `ue_id`, and return whether to process it.

        If `is_valid` is false, the id may be corrupt, so the message neither selects a UE nor counts as a second UE.
        """
        if not self.ue_ids:
            if is_valid:
                self.ue_ids = {ue_id}
                self._second_ue_timeout = InputTimeout(AMBIGUITY_TIMEOUT_S)
            return True
        if ue_id in self.ue_ids:
            return not self.is_ambiguous
        if is_valid and len(self.rejected_ue_ids) < MAX_LISTED_UE_COUNT:
            self.rejected_ue_ids.add(ue_id[:MAX_LISTED_ID_LENGTH])
        if is_valid and self._second_ue_timeout is not None:
            self._second_ue_timeout.record_input()
        return False


def declare_ue_parameter(node: BaseNode, site: Site) -> list[str]:
    """Declare `ue_id` on `node` and return it as a list. If it is empty, return the UEs of `site` in this namespace."""
    ue_id = node.declare_and_get_parameter(
        "ue_id", "", "This robot's UE. If empty, the site file's UE with this namespace, or else the only active UE."
    )
    if ue_id:
        return [ue_id]
    namespace = node.get_namespace().strip("/")
    return [name for name, robot in site.fleet.items() if robot.namespace and robot.namespace.strip("/") == namespace]
