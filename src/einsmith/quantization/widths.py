"""Chooses each tensor's width within the user's limits, or says which limit cannot be met."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.quantization.builds import Build, Calibrated, CalibratedBuild
from einsmith.quantization.losses import loss_between, rounding_noise
from einsmith.targets.micro.fixing import adjustable
from einsmith.targets.micro.values import Buffer

DEFAULT_MAX_LOSS = 0.5
_MOST_ROWS = 4000  # that judge a candidate


class Limits(NamedTuple):
    loss: float | None
    ram: int | None
    flash: int | None

    def broken_by(self, build: Build) -> str | None:
        """The first limit on memory that it breaks, and by how much."""
        if self.ram is not None and (size := build.unit.arena.bytes) > self.ram:
            return f"--ram {self.ram} cannot be met: the model needs {size:,} bytes of RAM"
        if self.flash is not None:
            size, compiler, problem = build.flash
            if not compiler:
                raise ValueError(f"--flash needs a compiler to measure the code, but {problem}")
            if size > self.flash:
                return (
                    f"--flash {self.flash} cannot be met: the model needs {size:,} bytes of flash"
                )
        return None


def _loss(build: CalibratedBuild) -> float:
    model = build.model
    sample = slice(None, None, ceil_div(len(model.rows), _MOST_ROWS))
    outputs = build.on_reals(model.rows[sample])
    return loss_between(model.outputs[sample], outputs, model.program.output.is_whole)


def choose_widths(
    model: Calibrated,
    bits: int | None,
    limits: Limits,
    build: Callable[[Mapping[Buffer, int]], CalibratedBuild],
) -> CalibratedBuild:
    """With no `bits`, the narrowest mixture that loses little enough."""
    chosen = build(dict.fromkeys(adjustable(model.program), bits or 8))
    setting = f"at {bits} bits" if bits else "with every tensor at 8 bits"
    if broken := limits.broken_by(chosen):
        raise ValueError(f"{broken} {setting}")
    most = DEFAULT_MAX_LOSS if limits.loss is None and not bits else limits.loss
    if most is None or (loss := _loss(chosen)) <= most:
        return chosen
    unmet = f"--max-loss {most:g} cannot be met"
    if bits:
        raise ValueError(f"{unmet}: the loss is {loss:.3g} {setting}")

    widths, obstacle = dict(chosen.widths), None
    least, widened = loss, []
    for tensor in _worst_first(chosen):
        candidate = build(widths | {tensor: 16})
        if broken := limits.broken_by(candidate):
            obstacle = obstacle or broken.partition(" cannot")[0]
            continue
        chosen, widths[tensor] = candidate, 16
        widened.append(tensor)
        least = min(least, _loss(chosen))
        if least <= most:
            break
    else:
        within = f" within {obstacle}" if obstacle else ", even at 16 bits"
        raise ValueError(f"{unmet}{within}: the least loss is {least:.3g}")
    # Widening a later tensor may have made an earlier one needless.
    for tensor in sorted(widened[:-1], key=lambda x: -x.size):
        candidate = build(widths | {tensor: 8})
        if _loss(candidate) <= most and not limits.broken_by(candidate):
            chosen, widths[tensor] = candidate, 8
    return chosen


def _worst_first(narrow: CalibratedBuild) -> list[Buffer]:
    """By the noise that each makes at 8 bits; of two as noisy, the smaller comes first."""
    noise = rounding_noise(narrow)
    return sorted(noise, key=lambda tensor: -noise[tensor] / tensor.size**0.5)
