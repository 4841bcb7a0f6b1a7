"""Checks of constructor arguments. They admit plain JSON values only, so settings can be saved."""

import math


def check_counts(*, minimum: int = 1, maximum: float = math.inf, **counts: int) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int):
            raise TypeError(f"{name} must be an integer, got {count!r}")
        if count < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {count}")
        if count > maximum:
            raise ValueError(f"{name} must be at most {maximum}, got {count}")


def check_number(name: str, number: float, minimum: float) -> None:
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} must be a number, got {number!r}")
    if not minimum <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least {minimum}, got {number}")


def check_dropout(dropout: float) -> None:
    check_number("dropout", dropout, minimum=0)
    if dropout >= 1:
        raise ValueError(f"dropout must be less than 1, got {dropout}")


def check_flags(**flags: bool) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")


def check_divides(name: str, count: int, total_name: str, total: int) -> None:
    check_counts(**{name: count})
    if total % count:
        raise ValueError(f"{name} must divide {total_name}={total}, got {count}")


def checked_groups(groups: int | None, name: str, channels: int) -> int:
    """The number of filters that `channels` share: by default, one each."""
    check_counts(**{name: channels})
    groups = channels if groups is None else groups
    check_divides("groups", groups, name, channels)
    return groups


def check_d_state(d_state: int) -> None:
    check_counts(d_state=d_state, minimum=2)
    if d_state % 2:
        raise ValueError(f"d_state must be even, as a complex mode is two numbers; got {d_state}")
