"""A second source, whose loss soon falls below that of prose."""


def sums() -> list[str]:
    return [f"{a} plus {b} is {a + b}." for a in range(1000) for b in range(20)]
