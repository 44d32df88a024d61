"""Parses and formats sizes, such as `2GiB`, and durations, such as `10m`."""

import re

_PREFIXES = "KMGT"
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """Parse a size. `2GiB` and `2G` are 2 x 1024^3, `2GB` is 2 x 1000^3, and a bare number is bytes."""
    match = _QUANTITY.fullmatch(text)
    unit = match and re.fullmatch(r"(?:([KMGT])(I?))?(B?)", match[2].upper())
    if not match or not unit:
        raise ValueError("a size such as 512MiB or 2GiB")
    base = 1000 if unit[3] and not unit[2] else 1024
    return int(float(match[1]) * base ** (_PREFIXES.index(unit[1]) + 1 if unit[1] else 0))


def parse_seconds(text: str) -> float:
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _SECONDS:
        raise ValueError("a duration such as 90s, 10m or 2h")
    return float(match[1]) * _SECONDS[match[2].lower()]


def format_bytes(count: float) -> str:
    unit = "B"
    for prefix in _PREFIXES:
        if count >= 1024:
            count, unit = count / 1024, f"{prefix}iB"
    return f"{count:.0f} {unit}" if count >= 100 or unit == "B" else f"{count:.1f} {unit}"


def format_seconds(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
