"""What a card offers, and how work is dealt out to it."""

from typing import Any, NamedTuple

import torch

_LARGE_SHARED_MEMORY = 227 * 1024
_PROGRAMS_PER_PROCESSOR = 16


class Card(NamedTuple):
    """What tiles and grids depend on."""

    shared_memory: int
    processors: int

    @property
    def large_tiles(self) -> bool:
        """Whether tiles tuned on Hopper fit. Other cards take those that fit in 99 KB."""
        return self.shared_memory >= _LARGE_SHARED_MEMORY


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


INTERPRETER = Card(_LARGE_SHARED_MEMORY, processors=1)


def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the first.
    return Card(properties.shared_memory_per_block_optin, properties.multi_processor_count)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def steps_per_program(steps: int, lanes: int, fewest: int, device: torch.device) -> int:
    """How many of each lane's `steps` one program takes.

    A program pays once for its lane's filter, so it takes at least `fewest` steps, and more as
    long as enough programs remain to keep every processor busy to the end.
    """
    programs = ceil_div(card(device).processors * _PROGRAMS_PER_PROCESSOR, max(lanes, 1))
    return ceil_div(steps, max(1, min(programs, steps // fewest))) or 1
