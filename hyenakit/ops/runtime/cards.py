"""What a card offers, and how work is dealt out to it."""

from typing import Any, NamedTuple

import torch

_HOPPER = 90
_PROGRAMS_PER_PROCESSOR = 16


class Card(NamedTuple):
    """What tiles and grids depend on."""

    capability: int  # As in sm_90.
    shared_memory: int
    processors: int

    @property
    def large_tiles(self) -> bool:
        """Whether to take the tiles tuned on Hopper. Other cards take those that fit in 99 KB.

        Room alone does not decide: a B200 has as much, but Triton lays its products out otherwise.
        """
        return self.capability == _HOPPER

    @property
    def tensor_memory(self) -> bool:
        """Whether products of 64 rows or more are summed in tensor memory, as on a B200.

        A program has 512 columns of it. Blackwell's desktop cards, from sm_120, have none.
        """
        return 100 <= self.capability < 120


class Tuning(NamedTuple):
    """The warps of a program, and how many steps ahead its loop loads.

    Without `all_loads` only the operands of matrix products load ahead, which saves shared memory.
    """

    warps: int
    stages: int
    all_loads: bool = True
    registers: int | None = None  # A cap, where it lets one more program share a processor.

    def options(self) -> dict[str, Any]:
        stages = self.stages if self.all_loads else None
        tuning = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return tuning | {"STAGES": stages}


INTERPRETER = Card(_HOPPER, shared_memory=227 * 1024, processors=1)


def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the opt-in.
    return Card(
        capability=10 * properties.major + properties.minor,
        shared_memory=properties.shared_memory_per_block_optin,
        processors=properties.multi_processor_count,
    )


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def steps_per_program(steps: int, lanes: int, fewest: int, device: torch.device) -> int:
    """How many of each lane's `steps` one program takes.

    A program pays once for its lane's filter, so it takes at least `fewest` steps, and more as
    long as enough programs remain to keep every processor busy to the end.
    """
    programs = ceil_div(card(device).processors * _PROGRAMS_PER_PROCESSOR, max(lanes, 1))
    return ceil_div(steps, max(1, min(programs, steps // fewest))) or 1
