"""The JSON messages of Aerial's E3 application protocol, version 1.0.0, as far as an SRS client needs them."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from nr_positioning import __version__
from nr_positioning.core.errors import Refusal
from nr_positioning.sources.aerial.slot import CellReport

PROTOCOL_VERSION = "1.0.0"
RAN_FUNCTION_ID = 2  # Specified by Aerial's E3 agent: NVIDIA's telemetry.
MAX_CELLS_PER_SLOT = 64  # Assumed: above the 40 that Aerial supports.
MAX_QUOTED_LENGTH = 200  # The characters of the agent's text that an error message repeats. Assumed.
# Specified by the E3 agent of Aerial 26.2.1.
TELEMETRY_ID_BY_KEY = {
    "cell_id": 7,
    "n_rx_ant_srs": 9,
    "rnti": 33,
    "srs_iq_samples": 44,
    "srs_cell_start_sym": 52,
    "srs_ant_ports": 62,
    "srs_n_syms": 63,
    "srs_comb_size": 65,
    "srs_comb_offset": 66,
    "srs_start_sym": 67,
    "srs_cyclic_shift": 68,
    "srs_freq_shift": 70,
    "srs_freq_hopping": 71,
    "timestamp_tai": 78,
    "n_prb_ul_bwp": 80,
    "srs_sequence_id": 81,
    "srs_config_idx": 82,
    "srs_bandwidth_idx": 83,
    "srs_group_seq_hopping": 84,
}


class RanFunction(BaseModel):
    """A service that the agent offers."""

    model_config = ConfigDict(alias_generator=to_camel)

    telemetry_identifier_list: list[int] = []


class AgentMessage(BaseModel):
    """Any message from the agent. Each type has only some of the fields."""

    model_config = ConfigDict(alias_generator=to_camel)

    type: str
    d_app_identifier: int | None = None  # the client to which it is addressed
    response_code: str = ""
    message: str = ""  # the reason for a negative response
    ran_function_list: list[RanFunction] = []
    protocol_data: Any = None  # validated only in this client's indications, since other clients get other fields

    def check_response(self, expected_type: str) -> None:
        """Raise Refusal unless this is a positive response of `expected_type`."""
        if self.type != expected_type or self.response_code != "positive":
            agent_text = self.message or self.type
            raise Refusal(f"the agent sent no positive {expected_type}: {agent_text[:MAX_QUOTED_LENGTH]}")


class RowReference(BaseModel):
    """The location of a grid in shared memory."""

    shm_name: str
    srs_iq_buffer_index: int
    srs_iq_row_byte_offset: int


class CellIndication(CellReport):
    """One cell's SRS slot, with the location of its grid."""

    srs_iq_samples: RowReference


class Indication(BaseModel):
    """The SRS slot of all cells, each of which fills one row of the shared memory."""

    timestamp_tai: Annotated[int, Field(ge=0, lt=2**64)]  # the start of the slot, in ns
    cells: Annotated[list[CellIndication], Field(max_length=MAX_CELLS_PER_SLOT)] = []


def parse_message(data: bytes) -> AgentMessage:
    """Parse the JSON `data`, or raise Refusal."""
    try:
        return AgentMessage.model_validate_json(data)
    except ValidationError as error:
        raise _create_format_error(error) from None


def parse_indication(message: AgentMessage) -> Indication:
    """Return the content of the indication `message`, or raise Refusal."""
    try:
        return Indication.model_validate(message.protocol_data)
    except ValidationError as error:
        raise _create_format_error(error) from None


def create_setup_request() -> dict[str, Any]:
    """Create the request for a client identifier, without its message id."""
    return {
        "type": "setupRequest",
        "e3apProtocolVersion": PROTOCOL_VERSION,
        "dAppName": "nr_positioning",
        "dAppVersion": __version__,
        "vendor": "nr_positioning",
    }


def parse_setup_response(data: bytes) -> int:
    """Return the client identifier in the JSON `data`. Raise Refusal unless the agent offers all SRS telemetry."""
    response = parse_message(data)
    response.check_response("setupResponse")
    offered_ids = {index for function in response.ran_function_list for index in function.telemetry_identifier_list}
    missing_keys = [key for key, telemetry_id in TELEMETRY_ID_BY_KEY.items() if telemetry_id not in offered_ids]
    if missing_keys:
        raise Refusal(f"the agent does not offer {', '.join(missing_keys)}: use Aerial 26.2.1 or later")
    if response.d_app_identifier is None:
        raise Refusal("the agent's setupResponse has no dAppIdentifier: check the host and port")
    return response.d_app_identifier


def create_subscription_request(client_id: int, duration_s: int) -> dict[str, Any]:
    """Create the request of `client_id` for every SRS slot during `duration_s`, without its message id."""
    return {
        "type": "subscriptionRequest",
        "dAppIdentifier": client_id,
        "ranFunctionIdentifier": RAN_FUNCTION_ID,
        "telemetryIdentifierList": list(TELEMETRY_ID_BY_KEY.values()),
        "controlIdentifierList": [],
        "periodicity": 0,  # the default passes one slot in 100 ms, which can always be another UE's
        "subscriptionTime": duration_s,
    }


def create_release_message(client_id: int) -> dict[str, Any]:
    """Create the message that ends all subscriptions of `client_id`, without its message id."""
    return {"type": "releaseMessage", "dAppIdentifier": client_id}


def _create_format_error(error: ValidationError) -> Refusal:
    """Create the error for a message that failed validation with `error`."""
    details = error.errors()[0]
    location = ".".join(map(str, details["loc"])) or "its text"
    return Refusal(f"a message is not from the E3 agent of Aerial 26.2.1 or later ({location}: {details['msg']})")
