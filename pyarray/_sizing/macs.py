"""The sizes that Macs come in, and how much of each its GPU may use."""

from pyarray._records.peak import TooLarge

SIZES_GB = (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)
_GIB = 1 << 30
# Metal's largest buffer, as a part of the GPU's share.
_LARGEST_BUFFER = 3 / 4


def gpu_share(size_gb: int) -> int:
    """The default `max_recommended_working_set_size` on macOS 14 and 15. macOS 26 gives more."""
    memory = size_gb * _GIB
    return memory - (memory // 3 if size_gb <= 32 else min(memory // 4, 48 * _GIB))


def smallest_for(peak_bytes: int, too_large: TooLarge | None) -> int | None:
    """The size of the smallest Mac that holds this peak, and allows a buffer that was too large."""
    needed = max(peak_bytes, too_large.bytes / _LARGEST_BUFFER if too_large else 0)
    return next((size_gb for size_gb in SIZES_GB if gpu_share(size_gb) >= needed), None)
