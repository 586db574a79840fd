"""Sends packets to FFmpeg's decoder, with each packet's position in the file as its timestamp."""

from collections.abc import Generator, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, closing, suppress
from typing import BinaryIO, cast

import av
from av.codec.context import ThreadType
from av.index import IndexEntry
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from vidray.errors import DecodeError
from vidray.frames.container import DECODER_OPTIONS, open_container, select_video_stream
from vidray.frames.packets import PacketList, VideoPacket, demux_packets
from vidray.frames.truncation import create_truncation_error

_HEVC_PARAMETER_SET = b"\x40\x01\x0c"

PacketRange = tuple[int, int]  # The first and last packet position, both inclusive.


class PacketDecoder:
    """Decodes packets with FFmpeg, using packet positions as timestamps.

    A frame's `pts` is the position of the packet that encodes it, and its `dts` is the position of
    the last packet that was sent before the decoder output the frame.
    """

    def __init__(
        self, file: BinaryIO, stream: VideoStream, packet_list: PacketList, thread_count: int
    ) -> None:
        self._file = file
        self._packet_list = packet_list
        self.context = stream.codec_context
        self.context.options = dict(DECODER_OPTIONS)
        self.context.thread_count = thread_count
        self.context.thread_type = ThreadType.AUTO
        # Decoding the first packet sets the size, pixel aspect and reorder depth in `context`.
        # Every decode starts at that packet, so the first `decode_range` reuses `_initial_frames`.
        self._initial_frames: list[VideoFrame] | None = None
        with closing(self.read_packets([(0, 0)])) as packets, suppress(av.FFmpegError):
            self._initial_frames = self.context.decode(next(packets))

    @property
    def can_skip_frames(self) -> bool:
        """Whether frames that the codec marks as non-reference can be skipped safely."""
        if self.context.name == "hevc":
            # With temporal layers, higher layers refer to frames that are marked non-reference.
            _, _, parameter_set = (self.context.extradata or b"").partition(_HEVC_PARAMETER_SET)
            return bool(parameter_set) and parameter_set[0] >> 1 & 0b111 == 0
        return self.context.name in ("h264", "mpeg1video", "mpeg2video", "mpeg4")

    def read_packets(self, ranges: Sequence[PacketRange]) -> Generator[VideoPacket, None, None]:
        """Yield the packets of the ascending `ranges`, or all if `index_entries` is None."""
        with ExitStack() as exit_stack:
            positions: Sequence[int] = range(len(self._packet_list.timestamps))
            if (entries := self._packet_list.index_entries) is not None:
                positions = [i for start, end in ranges for i in positions[start : end + 1]]
                packets: Iterable[VideoPacket] = (self._read_packet(entries[i]) for i in positions)
            else:
                packets = self._packet_list.cached_packets or demux_packets(
                    select_video_stream(exit_stack.enter_context(open_container(self._file)))
                )
            for position, packet in zip(positions, packets, strict=False):
                packet.pts = packet.dts = position
                yield packet

    def decode_all_packets(self) -> Generator[VideoFrame, None, None]:
        """Yield every frame of the video in output order."""
        full_range = 0, len(self._packet_list.timestamps) - 1
        with closing(self.read_packets([full_range])) as packets:
            yield from self.decode_range(packets, *full_range)

    def decode_range(
        self, packets: Iterator[VideoPacket], start: int, end: int, targets: Set[int] | None = None
    ) -> Iterator[VideoFrame]:
        """Reset the decoder and decode positions `start` to `end`, consuming no later `packets`.

        If `targets` is set, non-reference frames at other positions are skipped.
        """
        initial_frames, self._initial_frames = self._initial_frames, None
        if start == 0 and initial_frames is not None:
            yield from initial_frames
            start = 1
        else:
            self.context.flush_buffers()
        try:
            for packet in packets:
                position = packet.pts or 0
                if position >= start:
                    is_target = targets is None or position in targets
                    self.context.skip_frame = "DEFAULT" if is_target else "NONREF"
                    yield from self._send_packet(packet, position)
                if position >= end:
                    break
            yield from self.context.decode(None)
        except av.FFmpegError as error:
            message = f"damaged video: a frame cannot be decoded ({error.strerror})"
            raise DecodeError(message) from error

    def _read_packet(self, index_entry: IndexEntry) -> VideoPacket:
        packet_size = index_entry.size
        self._file.seek(index_entry.pos)
        if len(payload := self._file.read(packet_size)) < packet_size:
            raise create_truncation_error("a frame is incomplete")
        # `av.Packet(payload)` would lack the input padding that FFmpeg's decoders require.
        packet = cast("VideoPacket", av.Packet(packet_size))
        packet.update(payload)
        return packet

    def _send_packet(self, packet: VideoPacket, position: int) -> list[VideoFrame]:
        try:
            return self.context.decode(packet)
        except av.FFmpegError:
            # Packets before the first keyframe are expected to fail, and are never displayed.
            if position < self._packet_list.first_keyframe:
                return []
            raise
