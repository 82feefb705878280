"""How many workers a gateway has, and each one's part of the budgets for memory."""

import math
import os
from contextlib import suppress
from pathlib import Path

from service.config.settings import Policy, Settings

MAX_AUTO_WORKERS = 16  # About as many as one supervisor keeps up with, where replies are short.
CPU_LIMIT_FILE = Path("/sys/fs/cgroup/cpu.max")


def worker_count(settings: Settings) -> int:
    return min(_cores(), MAX_AUTO_WORKERS) if settings.workers == "auto" else settings.workers


def one_share(settings: Settings, workers: int) -> Settings:
    """The settings of one of `workers` processes, which each bound their own memory."""

    def share_of(policy: Policy) -> Policy:
        return policy.model_copy(update={"max_bytes_in_flight": math.ceil(policy.max_bytes_in_flight / workers)})

    budgets = ("max_bytes_in_flight", "reply_buffer_bytes", "tenant_memory_bytes")
    shares = {name: math.ceil(getattr(settings, name) / workers) for name in budgets}
    tenants = {name: share_of(policy) for name, policy in settings.tenants.items()}
    return settings.model_copy(update=shares | {"defaults": share_of(settings.defaults), "tenants": tenants})


def _cores() -> int:
    """Those that this process may run on, or its container's limit if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # Without a limit, the quota is "max".
        quota, period = map(int, CPU_LIMIT_FILE.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores
