"""The caching allocator's counters, under the names that PyTorch gives them."""

GAUGES = (
    "allocation",
    "allocated_bytes",
    "requested_bytes",
    "active",
    "active_bytes",
    "inactive_split",
    "inactive_split_bytes",
    "segment",
    "reserved_bytes",
)


class Gauge:
    """One quantity in one pool. To lower it, subtract from `current`."""

    __slots__ = ("added", "at_reset", "current", "other", "peak", "peak_of_both")

    def __init__(self) -> None:
        self.current = self.peak = self.peak_of_both = self.added = self.at_reset = 0
        self.other = self  # The same quantity in the other pool.

    def add(self, amount: int) -> None:
        self.added += amount
        self.current = current = self.current + amount
        if current > self.peak:
            self.peak = current
        if current + self.other.current > self.peak_of_both:
            self.peak_of_both = current + self.other.current

    def read(self) -> dict[str, int]:
        freed = self.at_reset + self.added - self.current
        return {"current": self.current, "peak": self.peak, "allocated": self.added, "freed": freed}


class PoolGauges:
    """The gauges of the small pool or the large one."""

    __slots__ = GAUGES

    def __init__(self) -> None:
        self.allocation, self.allocated_bytes, self.requested_bytes = Gauge(), Gauge(), Gauge()
        self.active, self.active_bytes = Gauge(), Gauge()
        self.inactive_split, self.inactive_split_bytes = Gauge(), Gauge()
        self.segment, self.reserved_bytes = Gauge(), Gauge()


class Statistics:
    """All the counters of one device."""

    def __init__(self) -> None:
        self.small, self.large = PoolGauges(), PoolGauges()
        self.retries = self.ooms = 0
        self._pairs: dict[str, tuple[Gauge, Gauge]] = {
            name: (getattr(self.small, name), getattr(self.large, name)) for name in GAUGES
        }
        for small, large in self._pairs.values():
            small.other, large.other = large, small

    def read(self) -> dict[str, int]:
        """By keys such as 'allocated_bytes.all.peak'."""
        values = {"num_alloc_retries": self.retries, "num_ooms": self.ooms}
        for name, (small, large) in self._pairs.items():
            pools = {"small_pool": small.read(), "large_pool": large.read()}
            both = {field: n + pools["large_pool"][field] for field, n in small.read().items()}
            pools["all"] = both | {"peak": max(small.peak_of_both, large.peak_of_both)}
            for pool, fields in pools.items():
                values |= {f"{name}.{pool}.{field}": n for field, n in fields.items()}
        return dict(sorted(values.items()))

    def reset_peaks(self) -> None:
        for pair in self._pairs.values():
            for gauge in pair:
                gauge.peak = gauge.current
                gauge.peak_of_both = gauge.current + gauge.other.current

    def reset_totals(self) -> None:
        self.retries = self.ooms = 0
        for pair in self._pairs.values():
            for gauge in pair:
                gauge.added, gauge.at_reset = 0, gauge.current
