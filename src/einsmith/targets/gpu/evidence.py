"""What has been run on a card. Update this, and docs/gpu.md, when `./test-gpu` has passed.

Emulation proves indexing. Only hardware proves what an instruction means, speed, and no races.
"""

from einsmith.ir.dtypes import BFLOAT16
from einsmith.targets.gpu.schedule import GpuSchedule

NOT_RUN = "tested by emulation; this kernel has not run on a GPU"

# Instructions, by architecture, whose forms gave right results in prototypes on an H200.
_PROVED_FORMS = {("MMA_FLOAT64", 90), ("WGMMA", 90)}
_UNPROVED_HANDICAP = 1.1


def handicap(instruction: str, capability: int) -> float:
    """Returns a factor on time, so that an instruction that has never run must clearly win."""
    is_safe = instruction == "FMA" or (instruction, capability) in _PROVED_FORMS
    return 1 if is_safe else _UNPROVED_HANDICAP


def evidence_for(schedule: GpuSchedule) -> str:
    instruction = schedule.constants.get("INSTRUCTION")
    if not instruction or (instruction.member, schedule.device.capability) not in _PROVED_FORMS:
        return NOT_RUN
    is_other_form = instruction.member == "WGMMA" and not (
        schedule.constants["Element"] == BFLOAT16 and schedule.constants["OperandA"]["K_MAJOR"]
    )
    form = "another form of its" if is_other_form else "its"
    return f"{NOT_RUN}, though {form} matrix instruction has, in a prototype"
