"""The environment, for memory's sake, of actors that compute on a CPU."""

# By default glibc gives every large tensor's pages back to the kernel, and faults them in again for the
# next one. That is half of an update's time on a CPU.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}
# oneDNN keeps the kernels of its last 1,024 shapes, which takes hundreds of megabytes. Ours seldom come twice.
KEEP_FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
