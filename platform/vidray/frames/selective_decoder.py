"""Decodes the requested frames of a video, and only the other frames that they depend on."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice
from typing import BinaryIO

import numpy as np
from av.video.frame import PictureType, VideoFrame
from av.video.stream import VideoStream

from vidray.errors import DecodeError
from vidray.frames.codec import PacketDecoder, PacketRange
from vidray.frames.container import open_container, select_video_stream
from vidray.frames.limits import check_duration, check_pixels
from vidray.frames.packets import PacketList, demux_packets, list_packets
from vidray.frames.sample_table import list_indexed_packets
from vidray.frames.sampling import Indices, Trim
from vidray.frames.truncation import check_end_time, check_file_size, read_declared_duration

logger = logging.getLogger(__name__)

# Second interlaced fields and hidden reference packets yield no frame. A gap of more than
# `_MAX_GAP_SECONDS` indicates corruption.
_MAX_GAP_SECONDS = 1.0

_IndexedFrame = tuple[int, VideoFrame]


class SelectiveDecoder:
    """Lists the packets of `file` and decodes frames on demand. `stack` closes the container."""

    is_image = False

    def __init__(self, file: BinaryIO, trim: Trim, thread_count: int, stack: ExitStack) -> None:
        # A multithreaded codec reports the first packet's parameters late, so probe for them.
        stream = select_video_stream(stack.enter_context(open_container(file, thread_count > 1)))
        check_file_size(file, stream)
        if (declared_seconds := read_declared_duration(file, stream)) is not None:
            # Matroska measures its duration from timestamp 0, not from the first frame.
            duration_seconds = declared_seconds - float(
                (stream.start_time or 0) * (stream.time_base or 0)
            )
            check_duration(min(duration_seconds, trim.end or duration_seconds) - (trim.start or 0))
        packet_list = _build_packet_list(file, stream, trim)
        if packet_list.is_complete:
            check_end_time(file, declared_seconds, packet_list.end_seconds)

        self._decoder = PacketDecoder(file, stream, packet_list, thread_count)
        context = self._decoder.context
        self.size = context.width, context.height
        check_pixels(*self.size)
        self.pixel_aspect = Fraction(stream.sample_aspect_ratio or context.sample_aspect_ratio or 1)

        # If the codec reorders frames but the timestamps are in decode order, the nth output
        # frame is assigned the position and timestamp of the nth packet.
        self._reorder_delay = 0 if packet_list.has_reordered_times else context.reorder_depth
        if self._reorder_delay:
            packet_list = replace(packet_list, timestamps=np.sort(packet_list.timestamps))
        self._packets = packet_list
        self._display_order = self._drop_undecodable_prefix(packet_list.compute_display_order())
        self.timeline = packet_list.build_timeline(self._display_order)

    def decode_frames(self, indices: Sequence[int]) -> Iterator[_IndexedFrame]:
        """Yield the (index, frame) displayed at each of the ascending timeline `indices`.

        The yielded index is lower than the requested one if that packet contains no frame.
        """
        decoded_count = 0
        with suppress(DecodeError):  # `_decode_frames_sequentially` raises again on corruption.
            for frame in self._decode_target_frames(self._display_order[list(indices)]):
                yield indices[decoded_count], frame
                decoded_count += 1
        if decoded_count < len(indices):
            logger.debug("Decoding all packets to reach frame %d", indices[decoded_count])
            yield from self._decode_frames_sequentially(indices[decoded_count:])

    def _decode_target_frames(self, positions: Indices) -> Iterator[VideoFrame]:
        """Yield the frames at `positions`. Stop early if one could differ from a full decode."""
        pending_positions, reorder_delay = positions.tolist()[::-1], self._reorder_delay
        target_positions = set(pending_positions)
        skip_filter = (
            target_positions if self._decoder.can_skip_frames and not reorder_delay else None
        )
        packet_ranges = self._plan_ranges(positions)
        with closing(self._decoder.read_packets(packet_ranges)) as packets:
            for start, end in packet_ranges:
                has_keyframe = start == 0 and not reorder_delay
                # A flushed frame's position is known only if `reorder_delay` is 0 or `end` is
                # the last packet.
                can_flush = not reorder_delay or end >= len(self._packets.timestamps) - 1
                frames = self._decoder.decode_range(packets, start, end, skip_filter)
                for position, frame in self._assign_positions(frames, start):
                    # A container may flag a packet as a keyframe although it is not an I-frame.
                    if position == start == frame.pts and frame.pict_type == PictureType.I:
                        is_aligned = not reorder_delay or frame.dts in (None, start + reorder_delay)
                        # Keyframe flags from an MP4 index have not been checked by a parser.
                        is_verified = frame.key_frame or not self._packets.index_entries
                        has_keyframe = is_aligned and is_verified
                    if position in target_positions and (frame.dts is not None or can_flush):
                        is_valid = has_keyframe and not frame.is_corrupt
                        if not is_valid or position != pending_positions.pop():
                            return
                        yield frame
                        if not pending_positions:
                            return

    def _plan_ranges(self, positions: Indices) -> list[PacketRange]:
        """Return the sorted, merged packet ranges that the frames at `positions` depend on."""
        entry_points = self._packets.find_entry_points(positions).tolist()
        ranges = list(zip(entry_points, (positions + self._reorder_delay).tolist(), strict=True))
        ranges += [(i, i) for i in self._packets.config_positions if i <= positions.max()]
        merged_ranges: list[PacketRange] = []
        for start, end in sorted(ranges):
            if merged_ranges and start <= merged_ranges[-1][1]:
                merged_ranges[-1] = merged_ranges[-1][0], max(end, merged_ranges[-1][1])
            else:
                merged_ranges.append((start, end))
        return merged_ranges

    def _assign_positions(
        self, frames: Iterator[VideoFrame], start_position: int
    ) -> Iterator[_IndexedFrame]:
        """Pair each of `frames` with the position of the packet that has its timestamp."""
        if not self._reorder_delay:
            yield from ((frame.pts, frame) for frame in frames if frame.pts is not None)
            return
        position, dts_offset = start_position - 1, None
        for frame in frames:
            position += 1
            # Counting frames alone would drift at every packet that contains no frame.
            if frame.dts is not None:
                dts_offset = frame.dts - start_position if dts_offset is None else dts_offset
                position = max(position, frame.dts - dts_offset)
            yield position, frame

    def _decode_frames_sequentially(self, indices: Sequence[int]) -> Iterator[_IndexedFrame]:
        index_by_position = np.full(len(self._packets.timestamps), -1)
        index_by_position[self._display_order] = np.arange(len(self._display_order))
        with closing(self._decoder.decode_all_packets()) as frames:
            indexed_frames = (
                (int(index_by_position[position]), frame)
                for position, frame in self._assign_positions(frames, int(self._display_order[0]))
                if position < len(index_by_position)
            )
            current_frame: _IndexedFrame | None = None
            next_frame = next(indexed_frames, None)
            for index in indices:
                while next_frame is not None and next_frame[0] <= index:
                    if next_frame[0] > (current_frame[0] if current_frame else -1):
                        current_frame = next_frame
                    next_frame = next(indexed_frames, None)
                if current_frame is None or not self._can_repeat_frame(current_frame[0], index):
                    seconds = self.timeline.seconds[index]
                    raise DecodeError(f"damaged video: no frame can be decoded at {seconds:.1f} s")
                yield current_frame

    def _can_repeat_frame(self, frame_index: int, target_index: int) -> bool:
        # MPEG-4 encodes a static image as any number of packets that yield no frame.
        gap_seconds = self.timeline.seconds[target_index] - self.timeline.seconds[frame_index]
        return gap_seconds <= _MAX_GAP_SECONDS or self._decoder.context.name == "mpeg4"

    def _drop_undecodable_prefix(self, positions: Indices) -> Indices:
        """Remove the leading `positions` that cannot be decoded if the file starts inside a GOP."""
        has_edit_list, timestamps = self._packets.discard_mask[0], self._packets.timestamps
        if has_edit_list or positions[0] == self._packets.first_keyframe == 0:
            return positions
        with closing(self._decoder.decode_all_packets()) as frames:
            first_frame = next(frames, None)
        if first_frame is not None and first_frame.pts is not None:
            positions = positions[timestamps[positions] >= timestamps[first_frame.pts]]
        if first_frame is None or not len(positions):
            raise DecodeError("damaged video: none of its frames can be decoded")
        return positions


def _build_packet_list(file: BinaryIO, stream: VideoStream, trim: Trim) -> PacketList:
    packets = demux_packets(stream)
    first_packets = list(islice(packets, 1))
    # If `file` starts inside a GOP, its MP4 index may wrongly flag the first packet as a keyframe.
    can_use_index = first_packets and first_packets[0].is_keyframe
    packet_list = list_indexed_packets(file, stream) if can_use_index else None
    return packet_list or list_packets(stream, chain(first_packets, packets), trim)
