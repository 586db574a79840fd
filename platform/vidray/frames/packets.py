"""Lists a video's packets without decoding them, to get each frame's presentation time."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.index import IndexEntries
from av.packet import Packet
from av.video.stream import VideoStream
from numpy.typing import NDArray

from vidray.errors import DecodeError
from vidray.frames.limits import MAX_SECONDS
from vidray.frames.sampling import Indices, Timeline, Trim
from vidray.frames.truncation import create_truncation_error

VideoPacket: TypeAlias = "Packet[VideoStream]"  # `Packet` is not subscriptable at runtime.

# `list_packets` caches packets that total at most `MAX_CACHED_BYTES`, so most files are read once.
MAX_CACHED_BYTES = 64 * 2**20
_PACKET_OVERHEAD_BYTES = 500
_MAX_REORDER_PACKETS = 64  # This exceeds the reorder buffer size of every codec.
# As in FFmpeg's tools, a timestamp gap of more than `_DISCONTINUITY_SECONDS` in a broadcast
# stream is a clock discontinuity.
_DISCONTINUITY_SECONDS = 10
_DEFAULT_FPS = 25


@dataclass(frozen=True)
class PacketList:
    """Per-packet arrays in file order. A packet's index in them is called its position."""

    time_base: Fraction  # The unit of `timestamps` and `durations`, in seconds.
    timestamps: Indices
    durations: Indices
    discard_mask: NDArray[np.bool_]  # True if an edit list excludes the packet from display.
    first_keyframe: int
    keyframes: Indices  # Packet positions at which decoding can start, always including 0.
    config_positions: list[int]  # Keyframes that configure the decoder for later packets.
    has_reordered_times: bool  # Whether the order of `timestamps` differs from the file order.
    is_complete: bool  # False if `list_packets` stopped after the end of its `trim`.
    cached_packets: list[VideoPacket] | None = None
    index_entries: IndexEntries | None = None  # File offsets, if listed from the MP4 index.

    @property
    def end_seconds(self) -> float:
        """The end time of the last frame, not normalized to the stream's start time."""
        return float(int((self.timestamps + self.durations).max()) * self.time_base)

    def compute_display_order(self) -> Indices:
        """Return the positions of the displayed frames, sorted by presentation time."""
        positions = np.argsort(self.timestamps, kind="stable")
        positions = positions[~self.discard_mask[positions]]
        # A frame with the same timestamp as the next frame is never displayed.
        return positions[np.append(np.diff(self.timestamps[positions]) > 0, True)]

    def find_entry_points(self, positions: Indices) -> Indices:
        """Return, for each of `positions`, the keyframe position where decoding must start."""
        gop_indices = np.searchsorted(self.keyframes, positions, side="right") - 1
        # In an open GOP, frames displayed before their keyframe also refer to the previous GOP.
        is_leading = self.timestamps[positions] < self.timestamps[self.keyframes[gop_indices]]
        return self.keyframes[np.maximum(gop_indices - is_leading, 0)]

    def build_timeline(self, positions: Indices) -> Timeline:
        """Return the timeline of the frames at `positions`, which are in display order."""
        timestamps = self.timestamps[positions] - self.timestamps[positions[0]]
        numerator, denominator = self.time_base.numerator, self.time_base.denominator
        return Timeline(
            seconds=timestamps * float(numerator) / denominator,
            decode_costs=positions - self.find_entry_points(positions),
            duration=int(timestamps[-1] + self.durations[positions[-1]]) * numerator / denominator,
        )


def demux_packets(stream: VideoStream) -> Iterator[VideoPacket]:
    """Yield the non-empty packets of `stream`.

    An empty packet would flush the decoder, so its duration is added to the previous packet's.
    """
    assert isinstance(stream.container, InputContainer)
    previous_packet: VideoPacket | None = None
    for packet in stream.container.demux(stream):
        if packet.size:
            if previous_packet is not None:
                yield previous_packet
            previous_packet = packet
        elif previous_packet is not None and packet.duration:
            previous_packet.duration = (previous_packet.duration or 0) + packet.duration
    if previous_packet is not None:
        yield previous_packet


def list_packets(stream: VideoStream, packets: Iterable[VideoPacket], trim: Trim) -> PacketList:
    """Read the metadata of `packets`, stopping shortly after the end of `trim`."""
    time_base = Fraction(stream.time_base or Fraction(1, _DEFAULT_FPS))
    frame_ticks = max(1, round(1 / (Fraction(stream.guessed_rate or _DEFAULT_FPS) * time_base)))
    span_ticks = min(trim.end or math.inf, (trim.start or 0) + MAX_SECONDS + 1) / float(time_base)
    allows_discontinuity = stream.container.format.flags & Flags.ts_discont.value  # type: ignore[operator]
    max_gap_ticks = _DISCONTINUITY_SECONDS / float(time_base)

    timestamps, durations = array("q"), array("q")
    discard_positions: list[int] = []
    keyframe_positions: list[int] = []
    config_positions = [0]
    cached_packets: list[VideoPacket] = []
    total_bytes = timestamp_offset = overrun_count = next_pts = 0
    next_dts: int | None = None
    stop_pts: float | None = None
    has_pts, is_truncated = True, False
    for position, packet in enumerate(packets):
        pts, dts, duration = packet.pts, packet.dts, packet.duration or frame_ticks
        if allows_discontinuity and dts is not None:
            if next_dts is not None and not -durations[-1] <= dts - next_dts <= max_gap_ticks:
                timestamp_offset += next_dts - dts
            next_dts = dts + duration
        if pts is None:
            has_pts, pts = False, dts
        pts = next_pts if pts is None else pts + timestamp_offset
        next_pts = pts + duration
        timestamps.append(pts)
        durations.append(duration)

        if packet.is_keyframe:
            keyframe_positions.append(position)
            if packet.has_sidedata("new_extradata") or packet.has_sidedata("palette"):
                config_positions.append(position)
        if packet.is_discard:
            discard_positions.append(position)
        elif stop_pts is None and (packet.is_keyframe or discard_positions):
            stop_pts = pts + span_ticks
        is_truncated = packet.is_corrupt

        total_bytes += packet.size + _PACKET_OVERHEAD_BYTES
        if total_bytes <= MAX_CACHED_BYTES:
            cached_packets.append(packet)
        if stop_pts is not None and pts > stop_pts:
            overrun_count += 1
            if overrun_count > _MAX_REORDER_PACKETS:
                break

    is_complete = overrun_count <= _MAX_REORDER_PACKETS
    if is_complete and is_truncated:
        raise create_truncation_error("its last frame is incomplete")
    if len(discard_positions) == len(timestamps):
        raise DecodeError("no frames: the video stream is empty")
    discard_mask = np.zeros(len(timestamps), np.bool_)
    discard_mask[discard_positions] = True
    # AVI stores no PTS, and the PTS that FFmpeg infers is wrong if a packet contains two frames.
    has_pts = has_pts and stream.container.format.name != "avi"
    return PacketList(
        time_base=time_base,
        timestamps=np.array(timestamps, np.int64),
        durations=np.array(durations, np.int64),
        discard_mask=discard_mask,
        first_keyframe=keyframe_positions[0] if keyframe_positions else 0,
        keyframes=np.array([0, *keyframe_positions[1:]], np.int64),
        config_positions=config_positions,
        has_reordered_times=has_pts and bool((np.diff(timestamps) < 0).any()),
        is_complete=is_complete,
        cached_packets=cached_packets if total_bytes <= MAX_CACHED_BYTES else None,
    )
