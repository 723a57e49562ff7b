import re

_SIZE = re.compile(
    r"(?P<number>\d{1,15}(\.\d+)?) ?(?P<prefix>[KMGT])(?P<binary>i)?B?", re.IGNORECASE
)


def in_units(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def parse_size(text: str) -> int:
    """In bytes. A GB is 10**9 of them, and a GiB or a G is 2**30, as a G is to vLLM."""
    if not (size := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is no size with a unit, such as 80GiB or 500MB")
    base = 1024 if size["binary"] or size[0][-1] not in "bB" else 1000
    return round(float(size["number"]) * base ** ("KMGT".index(size["prefix"].upper()) + 1))
