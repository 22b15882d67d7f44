"""The `bench` stage's worker, which also times the cost model's best candidates."""

from typing import Any

from einsmith.bench.checking import STALE
from einsmith.bench.gpu_worker import GpuWorker, device_and_host_seconds
from einsmith.bench.peers import OURS
from einsmith.bench.worker import serve
from einsmith.frontends.formula import Formula
from einsmith.ir.dtypes import name_of, summed_in
from einsmith.planning.tuned import watching
from einsmith.reports.facts import Facts
from einsmith.runtime import plan_cache
from einsmith.tuning.agreement import agree, tolerance_for
from runner.candidates import trials_for


class CandidateWorker(GpuWorker):
    def list_candidates(self, count: int) -> list[Facts]:
        """Describes the loaded problem's best candidates, which `time_candidate` then runs."""
        self._exact_operands = self._draw_operands(self._problem, seed=0)
        plan_cache.clear()
        with watching({}) as watch:
            self._exact_result = self._result_on_exact_operands()
        self._choices = watch.choices
        self._trials = list(trials_for(watch.choices, count))
        whole = sum(choice.seconds() for _, choice in watch.choices.values())
        return [
            trial.facts() | {"other_steps_predicted_seconds": whole - trial.choice.seconds()}
            for trial in self._trials
        ]

    def _result_on_exact_operands(self) -> Any:
        problem, dtype = self._problem, self._setting.dtype_name
        operands = self._exact_operands
        if isinstance(problem, Formula):  # `+=` changes an operand.
            operands = [x.clone() for x in operands]
        result = self._call(OURS, problem, operands, dtype)()
        copy = self.converted(result, name_of(summed_in(self._setting.dtype)))
        result.fill_(STALE)  # The next candidate may be given this memory.
        return copy

    def time_candidate(self, number: int, seconds: float) -> Facts:
        """Times the whole call, and compares its result with that of the model's choice."""
        problem, setting, trial = self._problem, self._setting, self._trials[number]
        # Each set of a program's operands would be planned again.
        sets = self._sets[:1] if isinstance(problem, Formula) else self._sets
        plan_cache.clear()
        try:
            with watching({trial.key: trial.recipe}, self._choices):
                result = self._result_on_exact_operands()
                calls = [self._call(OURS, problem, x, setting.dtype_name) for x in sets]
                measured = device_and_host_seconds(calls, seconds)[0]
        finally:
            plan_cache.clear()
        tolerance = tolerance_for(problem, setting.dtype, setting.precision)
        return {"seconds": measured, "correct": agree(result, self._exact_result, tolerance)}

    def unload(self) -> None:
        self._exact_operands, self._exact_result = [], None
        super().unload()


if __name__ == "__main__":
    serve(CandidateWorker)
