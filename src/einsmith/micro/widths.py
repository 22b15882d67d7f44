"""Chooses each tensor's width within the limits, or says which limit cannot be met.

The search tries a number of builds that hardly grows with the model, so its time is near linear.
"""

import math
from functools import partial
from statistics import median_high
from typing import NamedTuple

from einsmith.micro.baseline import Baseline, Loss
from einsmith.micro.builds import Build, Calibrated, CalibratedBuild
from einsmith.micro.chips import CodeOptions
from einsmith.micro.losses import losses_of
from einsmith.micro.program.values import FlatArray, Widths
from einsmith.micro.scales.precision import Thrift

DEFAULT_LABEL_LOSS, DEFAULT_OUTPUT_LOSS = 5.0, 10.0  # These are in per cent.

# Once it must widen, it aims at this share of a default limit, so that other rows meet it too.
_AIM = 0.5
_AMPLE_ROOM, _LEAST_ROOM = 0.5, 0.25  # An 8-bit range may grow by these shares of its peak.
_WIDER = (16, 32)
_MOST_ROWS = 4000  # So many rows judge a candidate.
_SLACK = 1 / 16  # Bisection may leave this share of the widened tensors needlessly wide.
_LARGE = 4  # A tensor within this factor of the largest bears on the arena's size.
_SMALL = 64  # One that is smaller by this factor bears on neither memory nor time.
_TRIALS_TO_FIT, _TRIALS_TO_NARROW = 24, 8


class BuildLimits(NamedTuple):
    loss: float | None
    ram: int | None
    flash: int | None

    def broken_by(self, build: Build) -> str | None:
        """Describes the first limit on memory that a build breaks, and by how much."""
        if self.ram is not None and (size := build.unit.ram_bytes) > self.ram:
            return f"--ram {self.ram} cannot be met: the model needs {size:,} bytes of RAM"
        if self.flash is not None:
            size, compiler, problem, _ = build.flash
            if not compiler:
                raise ValueError(f"--flash needs a compiler to measure the code, but {problem}")
            if size > self.flash:
                needed = f"the model needs {size:,} bytes of flash"
                return f"--flash {self.flash} cannot be met: {needed}"
        return None

    def excess_in(self, loss: Loss, share: float = 1) -> Loss | None:
        """Returns the part that is over its limit. Of scores, `--max-loss` limits the error."""
        labels, error = share * DEFAULT_LABEL_LOSS, share * DEFAULT_OUTPUT_LOSS
        if self.loss is not None:
            labels, error = self.loss if loss.error is None else math.inf, self.loss
        if loss.error is not None and not loss.error <= error:
            return loss._replace(labels=None)
        return Loss(loss.labels, None) if (loss.labels or 0) > labels else None

    def name_for(self, excess: Loss) -> str:
        """Returns the words for the limit that it is over."""
        if self.loss is not None:
            return f"--max-loss {self.loss:g}"
        default = DEFAULT_LABEL_LOSS if excess.error is None else DEFAULT_OUTPUT_LOSS
        return f"the default limit of {default:g}%"


class WidthSearch:
    def __init__(
        self, model: Calibrated, baseline: Baseline, limits: BuildLimits, options: CodeOptions
    ) -> None:
        self._model, self._baseline, self._limits, self._options = model, baseline, limits, options
        # A looser limit widens less in advance.
        default = DEFAULT_LABEL_LOSS if model.program.gives_labels else DEFAULT_OUTPUT_LOSS
        self._thrift = Thrift(max(1.0, (limits.loss or 0) / default))
        self._sample = baseline.sample(_MOST_ROWS)
        self._share = 1.0  # A candidate must keep within this share of a default limit.
        self._obstacle = ""  # It names the first limit on memory that kept a tensor narrow.

    def run(self, widths: Widths, setting: str) -> tuple[CalibratedBuild, Loss | None]:
        """Returns the narrowest build from `widths` up, and by what those alone miss the limit."""
        tight, excess = self._search(widths, setting)
        ranges = self._model.ranges
        if not ranges.outliers or ranges.detects_anomalies or min(tight.asked.values()) > 8:
            return tight, excess
        # A regression's 8-bit tensors need room for rows a little beyond the calibrated ones.
        self._thrift, self._share = self._thrift._replace(room=_AMPLE_ROOM), _AIM
        if self._passes(ample := self._build(tight.asked)):
            return ample, excess
        self._thrift = self._thrift._replace(room=_LEAST_ROOM)
        try:
            roomy, more = self._search(tight.asked, setting)
        except ValueError:  # The limits come first.
            return tight, excess
        return roomy, excess or more

    def _search(self, widths: Widths, setting: str) -> tuple[CalibratedBuild, Loss | None]:
        trial, limits = self._build(widths), self._limits
        if limits.broken_by(trial):  # If memory is short, only the search widens.
            self._thrift = self._thrift._replace(leeway=math.inf)
            trial = self._build(widths)
        if broken := limits.broken_by(trial):
            raise ValueError(f"{broken} {setting}")
        if limits.loss == math.inf or not (first := limits.excess_in(self._loss(trial))):
            return trial, None
        if noises := trial.quantization.needs.byte_noises:
            # Wider vectors in a network's head cost almost nothing, and whole sums cost only time.
            most = max(x.size for x in widths if x.role != "constant") / _SMALL
            small = {
                x: max(16, y) for x, y in widths.items() if x.size <= most and x.role == "arena"
            }
            if small and self._passes(cheap := self._build(widths | small)):
                return cheap, first
            self._thrift = self._thrift._replace(byte_noise=median_high(noises))
            return self._search(widths, setting)
        excess = first
        for bits in _WIDER:
            order, widest = self._that_fit(trial, self._worst_first(trial, bits), bits)
            if not order:
                continue
            if left := limits.excess_in(loss := self._loss(widest)):
                trial, excess = widest, left
                continue
            self._share = 1 if limits.excess_in(loss, _AIM) else _AIM
            best = self._compact(self._narrowest(trial, order, bits, widest), widest)
            is_sampled = len(self._sample.rows) < len(self._baseline.rows)
            return widest if is_sampled and limits.excess_in(self._loss(best)) else best, first
        raise self._refusal(trial, excess)

    def _build(self, widths: Widths) -> CalibratedBuild:
        """Builds with kernels, or in fused loops if the kernels would break a limit on memory."""
        build = partial(CalibratedBuild, self._model, widths, self._options)
        fast = build(self._thrift)
        if fast.program.kernel_calls and self._limits.broken_by(fast):
            return build(self._thrift._replace(stays_fused=True))
        return fast

    def _loss(self, trial: CalibratedBuild) -> Loss:
        return self._baseline.loss(trial.on_reals(self._baseline.rows))

    def _worst_first(self, trial: CalibratedBuild, bits: int) -> list[FlatArray]:
        """Ranks those under `bits` by their noise. Of two as noisy, the smaller comes first."""
        noise = {x: y for x, y in trial.quantization.noise.items() if trial.asked[x] < bits}
        if bits > 16:  # That also cures a layer's tables, whose error is no rounding noise.
            layers = {x.name: x.error / 100 for x in losses_of(trial, self._baseline)[::-1]}
            noise = {x: max(y, layers.get(x.name, 0)) for x, y in noise.items()}
        return sorted(noise, key=lambda tensor: -noise[tensor] / tensor.size**0.5)

    def _passes(self, trial: CalibratedBuild) -> bool:
        loss = self._sample.loss(trial.on_reals(self._sample.rows))
        excess = self._limits.excess_in(loss, self._share)
        return not (excess or self._limits.broken_by(trial))

    def _that_fit(
        self, trial: CalibratedBuild, order: list[FlatArray], bits: int
    ) -> tuple[list[FlatArray], CalibratedBuild]:
        """Widens as many as memory allows, the earlier first. A group too large is halved."""
        fitting: set[FlatArray] = set()

        def admits(group: list[FlatArray]) -> bool:
            nonlocal trial
            wider = self._build(trial.asked | dict.fromkeys(group, bits))
            if broken := self._limits.broken_by(wider):
                self._obstacle = self._obstacle or broken.partition(" cannot")[0]
                return False
            trial = wider
            fitting.update(group)
            return True

        if order and not admits(order):
            # Weights cost flash and the rest RAM, so one kind must not use up the other's trials.
            for is_constant in (False, True):
                groups = [[x for x in order if (x.role == "constant") == is_constant]]
                for _ in range(_TRIALS_TO_FIT):
                    if groups and (group := groups.pop()) and not admits(group) and group[1:]:
                        groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        return [x for x in order if x in fitting], trial

    def _narrowest(
        self, narrow: CalibratedBuild, order: list[FlatArray], bits: int, best: CalibratedBuild
    ) -> CalibratedBuild:
        """Finds how many of `order` must be wide, by bisecting the logarithm of that count."""
        too_few, enough = 0, len(order)
        while enough - too_few > max(1, _SLACK * enough):
            count = math.isqrt((too_few + 1) * enough)
            trial = self._build(narrow.asked | dict.fromkeys(order[:count], bits))
            if self._passes(trial):
                best, enough = trial, count
            else:
                too_few = count
        # Widening a later tensor may have made an earlier one needless.
        earlier = sorted(order[: enough - 1], key=lambda x: x.size)[::-1]
        for tensor in earlier[:_TRIALS_TO_NARROW]:
            if self._passes(trial := self._build(best.asked | {tensor: narrow.asked[tensor]})):
                best = trial
        return best

    def _compact(self, best: CalibratedBuild, widest: CalibratedBuild) -> CalibratedBuild:
        """Widens the large tensors in RAM, if mixed widths need more of it than the widest build.

        That can happen since only tensors of one width overlap. The cure costs no flash.
        """
        if best.unit.arena.bytes <= widest.unit.arena.bytes:
            return best
        stored = [x for x in best.asked if x.role != "constant"]
        least = max(x.size for x in stored) / _LARGE
        alike = self._build(best.asked | {x: widest.asked[x] for x in stored if x.size >= least})
        is_smaller = alike.unit.arena.bytes < best.unit.arena.bytes
        return alike if is_smaller and self._passes(alike) else best

    def _refusal(self, widest: CalibratedBuild, excess: Loss) -> ValueError:
        within = f" within {self._obstacle}" if self._obstacle else ", even at 16 bits or 32"
        cause = losses_of(widest, self._baseline)[0]
        where = f" ({cause.place})" * bool(cause.place)
        return ValueError(
            f"{self._limits.name_for(excess)} cannot be met{within}: {excess}. "
            f"Most is lost in {cause.name}{where}; a larger --max-loss would accept that"
        )
