"""How long the daemon waits before it tries again what has failed."""


def doubling_pause_s(first_s: float, earlier_failures: int, most_doublings: int) -> float:
    return first_s * 2.0 ** min(earlier_failures, most_doublings)
