"""Arithmetic on whole numbers."""


def ceil_div(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return (size + step - 1) // step
