"""Makes the plan of a workload on a target. Nothing here compiles or computes.

The stages are: lower the program to statements that kernels can run; rewrite its convolutions;
slice what is too large; put guards, slabs and joins around the statements; schedule each launch;
and give the temporaries their buffers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Fused, Nest, Program, Statement, Term
from einsmith.ir.layouts import Layouts
from einsmith.ir.semirings import product_in
from einsmith.ir.sizes import Size
from einsmith.ir.statements import Cascade
from einsmith.planning import guards, tuned
from einsmith.planning.buffers import bytes_of, with_buffers
from einsmith.planning.costs import cycles_of, multiplications_in
from einsmith.planning.independence import independent_runs
from einsmith.planning.loops import LoopBuilder, RunTimeSizes
from einsmith.planning.lowering import Lowered, LoweringOptions, Scatters, is_plain_product, lower
from einsmith.planning.order import AUTOMATIC
from einsmith.planning.pad_view import make_pad_view
from einsmith.planning.padding import best_padding, has_windows, sliding_axes, through_slabs
from einsmith.planning.plan import (
    Buffer,
    Deferred,
    Launch,
    Library,
    Plan,
    PlanNode,
    Sequence,
    When,
    in_order,
    nodes_in,
    steps_in,
    tensors_of,
)
from einsmith.planning.precision import has_16_bit_results
from einsmith.planning.rewriting import clearing
from einsmith.planning.slicing import MOST_MEMORIES, ROOMS, Room, Slicer, Statements
from einsmith.planning.symmetry import symmetric_view, without_conjugate_copies
from einsmith.planning.target import LibraryReason, Policy, Target, Traits
from einsmith.planning.temporaries import Tensors
from einsmith.planning.view import View, index_strides, make_view

_MOST_NUMPY_OPERANDS = 31
_SHARE_FOR_SCRATCH = 2 / 3  # The intermediates may take this much of the memory together.
_MOST_RUNS = 10**9  # So many launches take the better part of an hour, however little each does.

FreshName = Callable[[str], str]


def make_plan(
    workload: Workload,
    layouts: Layouts,
    target: Target,
    policy: Policy,
    fresh_name: FreshName | None = None,
) -> Plan:
    """`layouts` has those of the caller's arrays that are not the workload's usual ones."""
    if workload.constants and policy.fixes_shape:  # Each shape would have its own packed copy.
        target = target.with_constants(workload.constants)
    lowered, memory = best_lowering(workload, layouts, target, policy), target.traits.memory_bytes
    for room in ROOMS:
        plan = _Planner(lowered, target, policy, fresh_name).plan(room)
        needed = bytes_of(plan.root, plan.layouts) if isinstance(plan.root, Buffer) else 0
        if not _SHARE_FOR_SCRATCH * memory < needed <= MOST_MEMORIES * memory:
            break
    if (limit := policy.strategy.memory_limit) is not None:
        _check_repeats(plan, limit)
    return plan


def _check_repeats(plan: Plan, limit: int) -> None:
    if (runs := sum(repeats for _, repeats in steps_in(plan.root))) > _MOST_RUNS:
        raise ValueError(
            f"keeping every intermediate within {limit:,} elements takes {runs:,} steps; "
            f"the most is {_MOST_RUNS:,}, so raise the limit in optimize"
        )


def best_lowering(workload: Workload, layouts: Layouts, target: Target, policy: Policy) -> Lowered:
    traits, cost = target.traits, partial(cycles_of, target=target)
    if is_fast := policy.allows_fast and traits.rewrites_convolutions:
        from einsmith.planning import fast

        cost = partial(fast.fast_cycles_of, target=target)
    options = LoweringOptions(cost, policy.strategy, has_fixed_sizes=traits.has_fixed_sizes)
    # A general statement is compiled for each shape anyway, so its neighbours may join its nest.
    is_general = any(x.is_general for x in workload.program.statements)
    is_compiled = policy.fixes_shape or not traits.has_fixed_sizes or is_general
    if traits.generates_nests and is_compiled and workload.caption is None:
        options = options._replace(nests_for=target)
    lowered = lower(workload, layouts, options._replace(cascades_for=_if_it_tiles(target)))
    if is_fast and (marked := fast.with_fast_methods(lowered, target)):
        return marked
    if traits.rewrites_convolutions and any(map(_slides, workload.program.statements)):
        from einsmith.planning.convolutions import rewritten  # `einsum` need not import it.

        lowered = rewritten(lowered, target, options)
    return lowered


def plan_deferred(
    plan: Plan, node: Deferred, target: Target, fresh_name: FreshName | None = None
) -> Plan:
    """Plans what runs where a guard fails. It takes no rewrite that would need a guard itself."""
    inputs, program = tuple(node.inputs), Program(node.statements, tuple(node.outputs))
    layouts = {name: plan.layouts[name] for name in (*inputs, *program.outputs)}
    shapes = {name: layout.shape for name, layout in layouts.items()}
    workload = Workload(str(program), program, plan.sizes, inputs, shapes)
    if target.traits.only_nests:
        as_written = Lowered(workload, list(node.statements), layouts, dict(plan.sizes))
        return _Planner(as_written, target, plan.policy, fresh_name).plan()
    options = LoweringOptions(
        scatters=Scatters.EXACT,
        has_fixed_sizes=target.traits.has_fixed_sizes,
        cascades_for=_if_it_tiles(target),
    )
    return _Planner(lower(workload, layouts, options), target, plan.policy, fresh_name).plan()


def _if_it_tiles(target: Target) -> Target | None:
    traits = target.traits
    return (
        target if (traits.generates_nests or traits.fuses_rows) and traits.has_fixed_sizes else None
    )


def _slides(statement: Statement) -> bool:
    return has_windows(statement) or bool(sliding_axes(statement.output))


class _Planner:
    """Each stage wraps its nodes around those of the next: the slicer, `_with_guards`,
    `_with_join`, `_with_tap_loops`, `_with_padding`, and last `_scheduled`.
    """

    def __init__(
        self, lowered: Lowered, target: Target, policy: Policy, fresh_name: FreshName | None
    ) -> None:
        self._workload, self._statements = lowered.workload, lowered.statements
        self._whole_target, self._policy = target, policy
        self._tensors = Tensors(lowered.sizes, lowered.layouts)
        self._sizes, self._layouts = self._tensors.sizes, self._tensors.layouts
        self._loops = LoopBuilder(self._tensors, target, fresh_name)
        self._loops.constants = self._workload.constants

    @property
    def _target(self) -> Target:
        return self._loops.target

    @property
    def _traits(self) -> Traits:
        return self._loops.target.traits

    @cached_property
    def _is_plain(self) -> bool:
        return is_plain_product(self._workload.program)

    def plan(self, room: Room = ROOMS[0]) -> Plan:
        workload, traits, statements = self._workload, self._traits, self._statements
        kept = set(workload.arguments)
        if len(statements) > 1 and not self._is_plain:
            statements = without_conjugate_copies(statements, kept, self._is_halved)
        tags = [x.guard for x in statements if isinstance(x, Statement) and x.guard]
        guarded = frozenset([name for guard in tags for name in guard.tensors]) - workload.finite
        if not traits.can_branch:
            statements = guards.as_launches(statements, self._tensors)
        with tuned.overruling() as overruled:
            if whole := self._as_one_numpy_step():
                root: PlanNode = whole
            elif traits.has_fixed_sizes and len(statements) > 1 and not traits.only_nests:
                limits = traits, room, self._policy.strategy.memory_limit
                slicer = Slicer(self._loops, self._with_guards, kept, *limits)
                may_reorder = self._policy.strategy == AUTOMATIC and self._is_plain
                root = slicer.sliced(statements, may_reorder)
            else:
                root = self._with_guards(statements)
        if workload.constants:
            from einsmith.planning.packed_constants import with_packed_constants

            root = with_packed_constants(root, self._loops)
        temporaries = self._layouts.keys() - kept - self._loops.placed
        root = with_buffers(root, temporaries, self._layouts)
        facts = self._layouts, self._sizes, self._target, self._policy, guarded, len(overruled)
        set_up = self._set_up(root) if self._loops.set_ups else None
        return Plan(workload, root, *facts, set_up=set_up)

    def _set_up(self, root: PlanNode) -> Plan | None:
        """A loop's body may be built and then dropped, so only what the root reads counts."""
        read = {x.tensor for y in nodes_in(root) if isinstance(y, Launch) for x in y.accesses}
        results = tuple(name for name in self._loops.set_ups if name in read)
        if not results:
            return None
        body = in_order(self._loops.set_ups[name] for name in results)
        names = {name for node in nodes_in(body) for name in tensors_of(node)}
        inputs = tuple(sorted(names & self._workload.constants))
        workload = Workload("set-up", Program((), results), self._sizes, inputs, {})
        body = with_buffers(body, names - {*inputs, *results}, self._layouts)
        return Plan(workload, body, self._layouts, self._sizes, self._target, self._policy)

    def _as_one_numpy_step(self) -> Library | None:
        is_one_launch = len(self._statements) == 1 and 0 not in self._workload.sizes.values()
        if not self._traits.library or is_one_launch or not self._is_plain:
            return None
        (product,) = self._workload.program.statements
        if 0 in self._workload.sizes.values():
            return Library(clearing(product.output), LibraryReason.EMPTY)
        if len(self._statements) > 1 and len(product.factors) <= _MOST_NUMPY_OPERANDS:
            return Library(product, LibraryReason.TINY) if self._is_tiny(product) else None
        return None

    @property
    def _leaves_tiny_steps(self) -> bool:
        """A parallel loop never returns to Python, so its tiny steps are kernels too."""
        return bool(self._traits.library) and self._target is self._whole_target

    def _is_tiny(self, statement: Statement) -> bool:
        term = statement.terms[0]
        points = prod([self._sizes[index] for index in term.indices])
        return points * max(1, len(term.factors) - 1) <= self._policy.tiny

    def _with_guards(self, statements: Statements) -> PlanNode:
        """Puts each guard around its statements, and joins those that are independent."""
        is_nest = self._traits.only_nests
        if len(statements) == 1 and not (getattr(statements[0], "guard", None) or is_nest):
            return self._with_tap_loops(statements[0])
        nodes = []
        for region, guard in guards.regions_of(statements):
            joins = map(self._with_join, self._independent(region))
            node = self._as_one_nest(region) if is_nest else in_order(joins)
            is_needed = guard and not guard.tensors <= self._workload.finite
            nodes.append(
                guards.branching(guard, node, self._tensors) if guard and is_needed else node
            )
        return in_order(nodes)

    def _as_one_nest(self, statements: Statements) -> PlanNode:
        nest = Nest((), (), tuple(x for x in statements if isinstance(x, Statement)))
        is_whole = 0 < len(nest.statements) == len(statements)
        if is_whole and self._target.loop_nest(nest, self._sizes, self._layouts):
            return self._scheduled_nest(nest)
        return in_order(map(self._with_tap_loops, statements))

    def _independent(self, statements: Statements) -> list[Statements]:
        """Only pieces of one tensor are ever joined, so other statements need no test."""
        outputs = {x.tensor for statement in statements for x in statement.outputs}
        if self._traits.joined_cycles is None or len(outputs) == len(statements):
            return [[statement] for statement in statements]
        return [statements[x.start : x.stop] for x in independent_runs(statements, self._sizes)]

    def _with_join(self, independent: Statements) -> PlanNode:
        """A split sum cannot be joined, so a piece of less than a thread's share is left whole."""
        if len(independent) == 1:
            return self._with_tap_loops(independent[0])
        works = [multiplications_in([statement], self._sizes) for statement in independent]
        nodes = [
            self._with_tap_loops(statement, work * self._traits.threads >= sum(works))
            for statement, work in zip(independent, works, strict=True)
        ]
        launches = tuple(node for node in nodes if isinstance(node, Launch))
        if len(launches) < 2:
            return in_order(nodes)
        return in_order(
            [Sequence(launches, True), *(x for x in nodes if not isinstance(x, Launch))]
        )

    def _with_tap_loops(
        self, statement: Statement | Fused, is_worth_splitting: bool = True
    ) -> PlanNode:
        if isinstance(statement, Cascade):
            loop: PlanNode = statement.loop.nodes(
                self._loops, self._with_guards, self._workload.finite
            )
            return loop
        if isinstance(statement, Nest):
            return self._scheduled_nest(statement)
        if isinstance(statement, Fused):
            return self._scheduled_fused(statement)
        if not statement.terms:
            return self._scheduled_general(statement)
        if not self._traits.has_fixed_sizes:
            from einsmith.planning.late_sizes import tap_by_tap

            return tap_by_tap(statement, self._loops, self._with_padding)
        return self._with_padding(statement, is_worth_splitting)

    def _with_padding(self, statement: Statement, is_worth_splitting: bool = True) -> PlanNode:
        if statement.is_fast:
            from einsmith.planning.fast import fast_node

            return fast_node(statement, self._loops, self._with_padding)
        if self._traits.slab_bytes and has_windows(statement):
            padding = best_padding(statement, self._sizes, self._layouts, self._target)
            if padding.blocks is not None:
                return through_slabs(statement, padding.blocks, self._loops, self._scheduled)
            statement = padding.direct or statement
        if self._may_halve(statement):
            from einsmith.planning.halves import in_halves

            parts = in_halves(statement, self._workload.arguments, self._tensors, self._target)
            return in_order(self._scheduled(x, is_worth_splitting) for x in parts)
        return self._scheduled(statement, is_worth_splitting)

    @property
    def _has_memory_to_spend(self) -> bool:
        return self._policy.strategy.memory_limit is None and not self._policy.spares_memory

    def _may_halve(self, statement: Statement) -> bool:
        least = self._traits.least_to_halve
        return (
            least is not None
            and has_16_bit_results(self._workload.program, self._layouts)
            and self._has_memory_to_spend
            and multiplications_in([statement], self._sizes) >= least
        )

    def _scheduled(self, statement: Statement, is_worth_splitting: bool = True) -> PlanNode:
        """Returns one step, with more where the target splits K or wants a tensor copied."""
        target, sizes, layouts = self._target, self._sizes, self._layouts
        if self._leaves_tiny_steps and self._is_tiny(statement) and self._is_plain:
            is_in_chain = len(self._statements) > 1
            small = is_in_chain and target.small(statement, make_view(statement, sizes, layouts))
            return Launch(statement, small) if small else Library(statement, LibraryReason.TINY)
        if (box := make_pad_view(statement, sizes, layouts)) and (schedule := target.pad(box)):
            return Launch(statement, schedule)
        view = make_view(statement, sizes, layouts)
        if (half := symmetric_view(statement, view, sizes, layouts)) and (
            schedule := target.symmetric(half)
        ):
            # An epilogue need not be symmetric, so it runs where the parts of K are added up.
            if schedule.k_splits == 1 and not half.has_epilogue:
                return Launch(statement, schedule)
            return self._with_split_k(statement, schedule, schedule.k_splits)
        awkward = target.awkward_tensors(statement, view, layouts)
        if not awkward or not self._has_memory_to_spend:
            return self._launched(statement, view, is_worth_splitting)
        from einsmith.planning.layout_copies import with_layout_copies

        return in_order(
            self._launched(x, make_view(x, sizes, layouts), is_worth_splitting)
            for x in with_layout_copies(statement, awkward, self._tensors, target)
        )

    def _launched(self, statement: Statement, view: View, is_worth_splitting: bool) -> PlanNode:
        target, layouts = self._target, self._layouts
        if not (schedule := target.schedule(statement, view, layouts, may_split=True)):
            assert self._traits.library
            return Library(statement, self._traits.library)
        if schedule.k_splits > 1 and not is_worth_splitting:
            schedule = target.schedule(statement, view, layouts, may_split=False)
        node = self._with_schedule(statement, schedule)
        typical = target.for_typical_sizes
        if typical and (faster := typical.schedule(statement, view, layouts, True)).conditions:
            body = self._with_schedule(statement, faster)
            return When((), body, node, conditions=faster.conditions)
        return node

    def _with_schedule(self, statement: Statement, schedule: Any) -> PlanNode:
        if schedule.k_splits == 1:
            return Launch(statement, schedule)
        if not isinstance(schedule.k_splits, Size):
            return self._with_split_k(statement, schedule, schedule.k_splits)
        constants: RunTimeSizes = []
        count = self._loops.constant(constants, "splits", str(schedule.k_splits), schedule.k_splits)
        return self._loops.scope(constants, lambda: self._with_split_k(statement, schedule, count))

    def _is_halved(self, statement: Statement) -> bool:
        view = make_view(statement, self._sizes, self._layouts)
        half = symmetric_view(statement, view, self._sizes, self._layouts)
        return bool(half and self._target.symmetric(half))

    def _scheduled_general(self, statement: Statement) -> PlanNode:
        found = self._traits.has_semirings and product_in(statement)
        if found and len(found[1]) <= 2:
            product = Statement(statement.output, (Term(found[1]),))
            view = replace(make_view(product, self._sizes, self._layouts), semiring=found[0].name)
            if chosen := self._target.schedule(product, view, self._layouts, may_split=True):
                return Launch(statement, chosen)
        own = Nest((), (), (statement,)) if self._traits.generates_nests else statement
        if not (schedule := self._target.loop_nest(own, self._sizes, self._layouts)):
            return Library(statement, self._traits.library or LibraryReason.NO_KERNEL)
        return self._scheduled_nest(own) if isinstance(own, Nest) else Launch(own, schedule)

    def _scheduled_nest(self, nest: Nest) -> PlanNode:
        """Where tasks reduce into results of their own, a further step joins those parts."""
        from einsmith.planning.nests import in_parts

        schedule = self._target.loop_nest(nest, self._sizes, self._layouts)
        nest, joins = in_parts(nest, schedule.in_parts, schedule.tasks, self._tensors)
        return in_order([Launch(nest, schedule), *map(self._scheduled_general, joins)])

    def _with_split_k(self, statement: Statement, schedule: Any, count: int) -> PlanNode:
        """Each part of K goes to a dense result of its own, and a second launch adds those up."""
        strides = index_strides(statement.output, self._layouts[statement.output.tensor].strides)
        kept = sorted(strides, key=lambda index: -abs(strides[index]))
        parts = self._parts(count, kept, statement.output)
        adding = replace(statement, terms=(Term((parts,)),))
        view = make_view(adding, self._sizes, self._layouts)
        first = Statement(parts, statement.terms), schedule.into_partial_results(parts.dtype)
        second = adding, self._target.schedule(adding, view, self._layouts, may_split=False)
        return Sequence((Launch(*first, statement), Launch(*second, statement)))

    def _parts(self, count: int, kept: list[str], like: Access) -> Access:
        self._sizes[part := f"part'{len(self._sizes)}"] = count
        return self._tensors.nested([part, *kept], like, "parts")

    def _scheduled_fused(self, fused: Fused) -> PlanNode:
        """A reduced result comes in parts, which a further step adds up."""
        from einsmith.planning.fused_view import make_fused_view

        schedule = self._target.fuse(fused, make_fused_view(fused, self._sizes, self._layouts))
        results, totals = [], []
        for result in fused.results:
            if result.reduced:
                kept = [index for index in fused.space if index not in result.reduced]
                wide = replace(result.output, dtype=schedule.view.sum_type)
                parts = self._parts(schedule.k_splits, kept, wide)
                adding = Statement(result.output, (Term((parts,)),), accumulates=result.accumulates)
                totals.append(adding)
                result = replace(result, output=parts, accumulates=False)
            results.append(result)
        launch = Launch(replace(fused, results=tuple(results)), schedule)
        return in_order([launch, *map(self._scheduled, totals)])
