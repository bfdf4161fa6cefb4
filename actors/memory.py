"""The allocator's settings for actors that compute on a CPU."""

# By default glibc gives every large tensor's pages back to the kernel, and faults them in again for the
# next one. That is half of an update's time on a CPU.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}
