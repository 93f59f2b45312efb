"""How much more host memory this process may take: the machine's, its own limits, and its container's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The files of a control group, in version 2 and in version 1: its limit, its use, and its idle cache.
_CONTROL_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_host_bytes() -> int:
    import psutil

    return max(
        0, min(psutil.virtual_memory().available, *_under_own_limits(), *under_container_limits(), 2**62)
    )


def _under_own_limits() -> Iterator[int]:
    import psutil

    with suppress(ImportError):  # Windows has none.
        import resource

        used = psutil.Process().memory_info()
        for kind, taken in ((resource.RLIMIT_DATA, getattr(used, "data", 0)), (resource.RLIMIT_AS, used.vms)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - taken


def under_container_limits(
    root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    lines = groups.read_text().splitlines() if groups.exists() else []
    own = {kinds: Path(path.lstrip("/")) for _, kinds, path in (line.split(":", 2) for line in lines)}
    for controller, limit, use, cache in _CONTROL_FILES:
        inner = own.get(controller, Path())
        for folder in (root / controller / each for each in (inner, *inner.parents)):
            with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                taken = int((folder / use).read_text()) - int(statistics.get(cache, 0))
                yield int((folder / limit).read_text()) - taken
