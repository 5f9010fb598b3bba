"""Phrases that several messages share."""


def counted(count: float, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
