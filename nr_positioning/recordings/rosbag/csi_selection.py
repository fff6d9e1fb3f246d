"""Selection of the snapshots of one UE at one gNB from all the CSI in a bag."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nr_positioning.core.errors import RecordingError
from nr_positioning.core.messages import Message, MessagePart, Setting
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.recordings import msg
from nr_positioning.recordings.csi_message import CsiDecoder
from nr_positioning.recordings.rosbag.bag_reader import BagReader
from nr_positioning.recordings.rosbag.storage import BagMessage, BagTopic
from nr_positioning.recordings.selection import SourceSelection, is_same_topic

_SETTING_BY_FIELD = {"ue_id": Setting.UE_ID, "gnb": Setting.GNB, "topic": Setting.CSI_TOPIC}  # by field of CsiSource
_MAX_LISTED_COUNT = 20  # Of sources or topics in an error message. Assumed.


class CsiSource(NamedTuple):
    """The identity of one stream of CSI."""

    ue_id: str
    gnb: str
    topic: str


class _CorruptMessage(NamedTuple):
    topic: str
    log_time_ns: int


class MultipleCsiSourcesError(RecordingError):
    """Several `sources` in the bag `path` match the selection.

    If they are different gNBs that received the same UE, `gnb_names` lists them. Otherwise it is empty.
    """

    def __init__(self, path: Path, sources: list[CsiSource]) -> None:
        super().__init__(
            f"{path} holds CSI from several sources, which must not be mixed: choose ",
            _format_source_choices(sources),
            path=path,
        )
        gnb_names = sorted({source.gnb for source in sources})
        has_single_ue = len({source.ue_id for source in sources}) == 1
        self.gnb_names = gnb_names if has_single_ue and len(gnb_names) == len(sources) else []


def is_csi_topic(topic: BagTopic) -> bool:
    """Return whether `topic` has the type Csi."""
    return topic.msgtype == msg.CSI


def select_snapshots(
    bag: BagReader, messages: Iterable[BagMessage], selection: SourceSelection
) -> Iterator[tuple[int, Snapshot]]:
    """Yield the log time and the snapshot of each of the Csi `messages` of `bag` that matches `selection`.

    A corrupt message on the selected topic yields an empty snapshot, so that outputs have a row for every message.
    If a second source matches, nothing more is yielded, and MultipleCsiSourcesError is raised after the last
    message, so that it lists all sources. If none matches, a RecordingError is raised.
    """
    decode_snapshot = CsiDecoder(lambda data: msg.decode_message(data, msg.CSI))
    is_selected: dict[CsiSource, bool] = {}
    selected_sources: list[CsiSource] = []
    corrupt_messages: list[_CorruptMessage] = []  # buffered until a valid message identifies the source

    for topic, log_ns, data in messages:
        snapshot = decode_snapshot(data)
        if snapshot is None:
            corrupt_messages.append(_CorruptMessage(topic.name, log_ns))
            continue
        source = CsiSource(snapshot.ue_id, snapshot.gnb, topic.name)
        if source not in is_selected:
            is_selected[source] = _matches_selection(source, selection)
            if is_selected[source]:
                selected_sources.append(source)
        if is_selected[source] and len(selected_sources) == 1:
            if corrupt_messages:
                yield from _create_empty_snapshots(corrupt_messages, source)
                corrupt_messages.clear()
            yield log_ns, snapshot

    if len(selected_sources) > 1:
        raise MultipleCsiSourcesError(bag.path, selected_sources)
    if not selected_sources:
        raise RecordingError(_explain_missing_csi(bag, list(is_selected), len(corrupt_messages)), path=bag.path)
    yield from _create_empty_snapshots(corrupt_messages, selected_sources[0])


def find_csi_source(bag: BagReader, selection: SourceSelection) -> CsiSource:
    """Return the first source in `bag` that matches `selection`. Raise a Refusal unless all such share one topic."""
    decode_snapshot = CsiDecoder(lambda data: msg.decode_message(data, msg.CSI))
    sources: dict[CsiSource, None] = {}  # an ordered set
    corrupt_count = 0
    for topic, _, data in bag.read_messages(is_csi_topic):
        if snapshot := decode_snapshot(data):
            sources[CsiSource(snapshot.ue_id, snapshot.gnb, topic.name)] = None
        else:
            corrupt_count += 1
    selected_sources = [source for source in sources if _matches_selection(source, selection)]
    if not selected_sources:
        raise RecordingError(_explain_missing_csi(bag, list(sources), corrupt_count), path=bag.path)
    topic_names = sorted({source.topic for source in selected_sources})
    if len(topic_names) > 1:
        raise RecordingError(
            f"{bag.path} holds several CSI topics: give ",
            Setting.CSI_TOPIC,
            f" with one of {', '.join(topic_names)}",
            path=bag.path,
        )
    return selected_sources[0]


def _create_empty_snapshots(messages: list[_CorruptMessage], source: CsiSource) -> Iterator[tuple[int, Snapshot]]:
    """Yield the log time, and an empty snapshot stamped with it, for each of `messages` on the topic of `source`."""
    for topic, log_ns in messages:
        if topic == source.topic:
            yield log_ns, Snapshot(log_ns, np.empty(0, np.complex64), None, ue_id=source.ue_id, gnb=source.gnb)


def _matches_selection(source: CsiSource, selection: SourceSelection) -> bool:
    """Return whether `source` agrees with every CSI field of `selection` that is set."""
    is_topic_selected = selection.csi_topic is None or is_same_topic(selection.csi_topic, source.topic)
    return is_topic_selected and selection.ue_id in (None, source.ue_id) and selection.gnb in (None, source.gnb)


def _format_source_choices(sources: list[CsiSource]) -> Message:
    """Return "one of", and a line for each of `sources` with the settings that select it.

    Only the settings in which the sources differ are listed, or all settings if there is a single source.
    """
    differing_fields = [name for name in CsiSource._fields if len({getattr(source, name) for source in sources}) > 1]
    fields = differing_fields or CsiSource._fields
    parts: list[MessagePart] = ["one of"]
    for source in sources[:_MAX_LISTED_COUNT]:
        parts.append("\n ")
        for name in fields:
            parts += [" ", _SETTING_BY_FIELD[name].with_value(getattr(source, name))]
    if len(sources) > _MAX_LISTED_COUNT:
        parts.append("\n  ...")
    return Message(*parts)


def _explain_missing_csi(bag: BagReader, unselected_sources: list[CsiSource], corrupt_count: int) -> MessagePart:
    """Return why `bag`, with `unselected_sources` and `corrupt_count` corrupt messages, yielded no snapshot."""
    if unselected_sources:
        return Message(
            f"no CSI in {bag.path} fits the options given: choose ", _format_source_choices(unselected_sources)
        )
    if corrupt_count:
        return (
            f"none of the {corrupt_count} Csi messages in {bag.path} can be decoded: "
            "were they built from another Csi.msg?"
        )
    if csi_topics := [topic.name for topic in bag.topics if is_csi_topic(topic)]:
        return (
            f"{bag.path} holds no CSI: {csi_topics[0]} is empty; "
            "check that the gNB's bridge publishes, and record again"
        )
    topic_list = ", ".join(f"{name} ({msgtype})" for name, msgtype in sorted(bag.topics)[:_MAX_LISTED_COUNT])
    return (
        f"{bag.path} holds no CSI ({msg.CSI}): record the CSI topic too, from a shell that has sourced "
        f"nr_positioning_msgs. Its topics are: {topic_list or 'none'}"
    )
