"""How much host memory there is."""


def total_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def free_memory() -> int:
    """What this process can still take: the least of the machine's, its container's, its own."""
    import psutil

    room = [int(psutil.virtual_memory().available)]
    process = psutil.Process()
    if hasattr(psutil, "RLIMIT_AS"):
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            room.append(limit - process.memory_info().vms)
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            room.append(int(file.read()) - process.memory_info().rss)
    except (OSError, ValueError):  # no container, or no limit on it
        pass
    return max(0, min(room))
