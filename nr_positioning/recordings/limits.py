"""Size limits of recordings, which are checked before the data is read into memory."""

from nr_positioning.core.errors import RecordingError

MIB = 2**20

# All limits are assumed.
MAX_SNAPSHOT_COUNT = 2_000_000  # in an .npz: 55 hours at 10 Hz
MAX_POSE_COUNT = 4_000_000  # in an .npz; it also limits the size of a TUM file
MAX_MESSAGE_BYTES = 5 * MIB  # of a type that is decoded; a Csi of 64 antennas and 8192 tones takes 4.1 MiB
MAX_CHUNK_BYTES = 128 * MIB  # in an MCAP file; rosbag2 writes 0.75 MB to 4 MB
MAX_COMPRESSION_RATIO = 100  # guards against decompression bombs; noisy CSI hardly compresses at all
RATIO_EXEMPT_BYTES = 256 * MIB  # up to this decompressed size, any ratio is accepted


def check_size_limit(description: str, size_bytes: int, limit_bytes: int) -> None:
    """Raise a Refusal that begins with `description` if `size_bytes` exceeds `limit_bytes`."""
    if size_bytes > limit_bytes:
        raise RecordingError(
            f"{description} takes {size_bytes / MIB:.1f} MiB, over the limit of {limit_bytes // MIB} MiB: "
            "it is damaged, or must be written again in smaller parts"
        )


def check_compression_ratio(description: str, compressed_bytes: int, decompressed_bytes: int) -> None:
    """Raise a Refusal that begins with `description` if `decompressed_bytes` is too large for `compressed_bytes`."""
    if decompressed_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise RecordingError(
            f"{description} decompresses to over {MAX_COMPRESSION_RATIO} times its size, which is the limit: "
            "if it is a valid recording, save it without compression"
        )
