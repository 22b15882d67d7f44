"""Decides which of a table's columns are the answers, and in what order the rest are the inputs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.models.data.tables import Table

_LABEL_NAMES = ("label", "labels", "class", "target", "y")
# These often head a label, but a feature may be called so too.
_LIKELY_LABEL_NAMES = (
    *("activity", "category", "diagnosis", "digit", "gesture", "ground truth", "outcome"),
    *("pose", "species"),
)
_NUMBERING_NAMES = ("id", "index", "row", "sample", "unnamed 0")
_MOST_CANDIDATES = 16  # If there are more, only the first and the last column are tried.
_ROWS_TRIED = 64
_NAMES_SHOWN = 12
_CLEAR_FIT = 0.5  # The scale runs from 0 for chance to 1 for a perfect fit.


class DataRequirements(NamedTuple):
    """What a model asks of its data."""

    features: int
    outputs: int
    classes: int = 0  # A model that gives a label can give this many.
    class_names: Sequence[str] = ()
    labels: Sequence[str] = ()  # The user names these columns as the answers.
    predict: Callable[[Array], Array] | None = None
    allows_missing: bool = False  # If so, an input may be NaN.


class ColumnChoice(NamedTuple):
    inputs: list[int]
    answers: list[int]
    header: tuple[str, ...]

    def names_of(self, columns: Sequence[int]) -> list[str]:
        return [_plain(self.header[at]) for at in columns] if self.header else []

    def inputs_in(self, header: Sequence[str]) -> list[int]:
        """Returns where another header has the inputs, or nothing unless it has each just once."""
        wanted, names = self.names_of(self.inputs), list(map(_plain, header))
        counts, positions = Counter(names), {name: at for at, name in enumerate(names)}
        if len(set(wanted)) == len(wanted) and all(counts[x] == 1 for x in wanted):
            return [positions[x] for x in wanted]
        return []


def _plain(name: str) -> str:
    """Normalises a name's letter case and spacing, and drops the `#` of `numpy.savetxt`."""
    return " ".join(re.sub(r"[_:#]", " ", name).casefold().split())


def _stem(name: str) -> str:
    """Returns a name's family, such as `p` for `p12` and `acc` for `acc x`."""
    return re.sub(r"\d+|\b[xyz]\b|[xyz]$", "", name).strip()


def _fit(predicted: Array, answers: Array, are_labels: bool) -> float:
    """Returns Cohen's kappa for labels, and otherwise the share of the variance explained."""
    if not are_labels:
        return float(
            1 - np.mean((predicted - answers) ** 2) / (answers.var(axis=0).mean() or 1e-99)
        )
    chosen = predicted.argmax(axis=1) if predicted.shape[1] > 1 else predicted[:, 0]
    ranks = [np.unique(x, return_inverse=True)[1] for x in (chosen, answers[:, 0])]

    def kappa(a: Array, b: Array) -> float:
        chance = np.mean(a[:, None] == b)
        return float((np.mean(a == b) - chance) / (1 - chance)) if chance < 1 else 0.0

    return max(kappa(chosen, answers[:, 0]), kappa(*ranks))


class ColumnChooser:
    """Chooses a table's inputs and answers. Test rows follow `earlier`, the calibration's."""

    def __init__(
        self,
        table: Table,
        source: str,
        wanted: DataRequirements,
        earlier: ColumnChoice | None,
        notes: list[str],
    ) -> None:
        self._table, self._source, self._wanted = table, source, wanted
        self._earlier, self._notes = earlier, notes
        self._all = list(range(table.values.shape[1]))
        # pandas heads columns that have no names with their numbers.
        self._header = () if all(map(str.isdecimal, table.header)) else table.header
        self._names = list(map(_plain, self._header))

    def columns(self) -> ColumnChoice:
        self._check_empty_columns()
        header, text = self._header[: len(self._all)], self._table.text_columns
        kept = [at for at in self._all if at not in text]
        if self._table.class_column is None:
            self._require_numbers(self._told_by_name() or self._named_as_labels(self._all))
        if inputs := self._matched_by_name():
            answers = self._answers_beside_matched(sorted(set(self._all) - set(inputs)))
        else:
            kept = kept[1:] if self._is_numbered(kept) else kept
            # With no label to spare, the text may be an input, and the label would take its place.
            if len(kept) <= self._wanted.features:
                self._require_numbers(self._all)
            answers = self._answers_among(kept)
            inputs = [at for at in kept if at not in answers]
            if not answers:
                self._check_inputs(inputs)
        self._require_numbers([*inputs, *answers])
        return ColumnChoice(inputs, answers, header)

    def _require_numbers(self, columns: Sequence[int]) -> None:
        for at in columns:
            if error := self._table.text_columns.get(at):
                raise error

    def _check_inputs(self, inputs: list[int]) -> None:
        """Looks for a label among the inputs, where it would hide that an input is missing."""
        if not self._names:
            return
        is_classifier = max(self._wanted.classes, self._wanted.outputs) > 1
        families = Counter(_stem(self._names[at]) for at in inputs)
        for at in inputs:
            name = self._names[at]
            is_named = name in _LIKELY_LABEL_NAMES or name.endswith("label")
            is_hinted = is_named or not {*name.split()}.isdisjoint(_LABEL_NAMES[:-1])
            is_odd = families[_stem(name)] == 1 and len(families) == 2 < len(inputs)
            if not (is_hinted or is_odd or self._named_as_labels([at])):
                continue
            fits = is_classifier and self._could_answer([at], is_named)
            if is_named and fits:
                raise ValueError(
                    f"{self._source} has a label, in {self._shown([at])}, and {len(inputs) - 1} "
                    f"inputs, not {len(inputs)}; add the missing input, or rename that column if "
                    "it is one"
                )
            if fits or is_hinted or name == "y":
                self._notes.append(
                    f"{self._shown([at])} of {self._source} is taken as an input; if it is the "
                    "label, an input is missing"
                )

    def _check_empty_columns(self) -> None:
        """Refuses a needed column at the end that has a name and no cells."""
        empty, earlier = self._names[len(self._all) :], self._earlier
        is_wanted = earlier and not set(empty).isdisjoint(earlier.names_of(earlier.inputs))
        is_short = len(self._all) <= self._wanted.features
        if empty and (is_wanted or (is_short and self._named_as_labels(range(len(self._names))))):
            name = f"{self._header[len(self._all)]!r:.80}"
            raise ValueError(f"{self._source} has no numbers in its column {name}")

    def inputs_alone(self) -> ColumnChoice:
        self._require_numbers(inputs := self._matched_by_name() or self._all)
        return ColumnChoice(inputs, [], self._header)

    def _is_numbered(self, kept: list[int]) -> bool:
        """Tells whether the first column only counts the rows."""
        if not (self._names and 0 in kept and self._names[0] in _NUMBERING_NAMES):
            return False
        spare = len(kept) - self._wanted.features
        if self._wanted.labels and spare:
            return 0 not in (told := self._told()) and spare > len(told)
        is_labelled = self._table.class_column is not None or self._named_as_labels(self._all)
        return spare in (2, 1 + self._wanted.outputs) or (spare == 1 and not is_labelled)

    def _matched_by_name(self) -> list[int]:
        """Returns the inputs in the calibration rows' order, or nothing if position must decide."""
        return self._earlier.inputs_in(self._header[: len(self._all)]) if self._earlier else []

    def _answers_beside_matched(self, rest: list[int]) -> list[int]:
        """Picks the answers among any number of other columns, once the inputs match by name."""
        assert self._earlier
        if not rest:
            return []
        if self._table.class_column is not None:
            return [self._table.class_column]
        positions = {self._names[at]: at for at in rest}
        names = self._earlier.names_of(self._earlier.answers) or [*map(_plain, self._wanted.labels)]
        if names and all(x in positions for x in names):
            return [positions[x] for x in names]
        rest = [at for at in rest if at not in self._table.text_columns]
        rest = [at for at in rest if self._names[at] not in _NUMBERING_NAMES]
        answers = (named := self._named_as_labels(rest)) or rest
        # The calibration rows' label was renamed here, or else these rows have none.
        is_guess = self._earlier.answers and not named
        if is_guess and len(rest) == 1 and not self._could_answer(rest, True):
            answers = []
        if len(answers) not in (0, 1, self._wanted.outputs):
            raise self._ambiguity([[at] for at in answers])
        if is_guess and rest:
            lack = f"{self._source} has no column {min({*names} - {*positions})!r:.40}"
            taken = f"is taken from {self._shown(answers)}" if answers else "is unknown"
            self._notes.append(f"{lack}, so its label {taken}")
        return answers

    def _answers_among(self, kept: list[int]) -> list[int]:
        features, outputs, *_ = self._wanted
        if (count := len(kept) - features) not in (0, 1, outputs):
            raise self._miscount(kept)
        found = self._named_as_labels(kept)
        if self._table.class_column is not None:
            found = [self._table.class_column]
        elif self._wanted.labels and count:
            found = self._told()
        elif not count:
            found = self._told_by_name() or [at for at in found if self._names[at] != "y"]
        elif count > 1 and len(found) != count:
            found = []
        elif found[1:] and count == 1:
            both = " and ".join(self._header[at] for at in found[:2])
            raise ValueError(f"{self._source} has the columns {both}; name one with --label")
        if found and len(found) != count:
            labels = f"{len(found)} labels" if found[1:] else "a label"
            raise ValueError(
                f"{self._source} has {labels} and {len(kept) - len(found)} inputs, not {features}"
            )
        return found or (self._inferred(kept, count) if count else [])

    def _miscount(self, kept: list[int]) -> ValueError:
        features = self._wanted.features
        names = [f"{self._header[at]:.40}" for at in kept if self._header]
        names[_NAMES_SHOWN:-1] = ["..."] * (len(names) > _NAMES_SHOWN + 1)
        found = f"{len(kept)} columns" + " of numbers" * (kept != self._all)
        found += f" ({', '.join(names)})" * bool(names)
        remedy = "add the missing inputs"
        if len(kept) > features:
            remedy = "remove each column that is neither an input nor the label"
        return ValueError(
            f"{self._source} has {found}, but the model takes {features} inputs, and perhaps a "
            f"label; {remedy}"
        )

    def _told_by_name(self) -> list[int]:
        told = set(map(_plain, self._wanted.labels))
        return [at for at, name in enumerate(self._names) if name in told]

    def _told(self) -> list[int]:
        """Returns the columns that `--label` gives, by name or by position."""
        places = {str(at + 1): at for at in self._all} | {"first": 0, "last": self._all[-1]}
        if self._earlier and self._earlier.header and not self._names:
            earlier = self._earlier.answers
            places |= zip(self._earlier.names_of(earlier), earlier, strict=True)
        places |= zip(self._names, self._all, strict=False)
        for label in self._wanted.labels:
            if _plain(label) not in places or self._names.count(_plain(label)) > 1:
                known = f"{', '.join(self._header):.200}" or f"numbered 1 to {len(self._all)}"
                raise ValueError(
                    f"--label {label:.80} is not one column of {self._source}, whose columns are "
                    f"{known}"
                )
        return list(dict.fromkeys(places[_plain(x)] for x in self._wanted.labels))

    def _named_as_labels(self, among: Sequence[int]) -> list[int]:
        """Returns the columns named like labels.

        A `y` is an axis if the label has another name, or if `x` is one of several inputs.
        """
        named = [at for at in among if self._names and self._names[at] in _LABEL_NAMES]
        certain = [at for at in named if self._names[at] != "y"]
        return certain if certain or (self._wanted.features > 1 and "x" in self._names) else named

    def _inferred(self, kept: list[int], count: int) -> list[int]:
        """Infers unnamed answers from the values, the other names and the model's predictions."""
        usual, ends = kept[:count], [kept[:count], kept[-count:]]
        if self._earlier and len(self._earlier.answers) == count and not self._names:
            places = sorted([*self._earlier.inputs, *self._earlier.answers])
            usual = [kept[places.index(at)] for at in self._earlier.answers]
            ends += [usual] * (usual not in ends)
        options = [[at] for at in kept] if self._names and count == 1 else ends
        options = [x for x in options if self._could_answer(x, x in ends)]
        # With no header, whole numbers in the usual place stay the label unless the model objects.
        if not (self._names or usual in options or (self._table.values[:, usual] % 1).any()):
            options.append(usual)
        stems = [_stem(x) for x in self._names]
        families = Counter(stems[at] for at in kept if stems)
        if (odd := [at for at in kept if stems and families[stems[at]] == 1]) in options:
            options = [odd]
        elif len(options) > _MOST_CANDIDATES:
            options = [x for x in options if x in ends]
        chosen = options[0] if len(options) == 1 else self._clearly_best(kept, options)
        if not chosen and self._names:
            raise self._ambiguity(options)
        if chosen and chosen != usual:
            self._notes.append(
                f"the label of {self._source} is taken from {self._shown(chosen)}; "
                "--label names another"
            )
        return chosen or usual

    def _could_answer(self, columns: list[int], may_be_constant: bool) -> bool:
        classes = self._wanted.classes or self._wanted.outputs
        if len(columns) > 1 or classes == 1:
            return True
        values = np.unique(self._table.values[:, columns])
        return (1 if may_be_constant else 2) <= len(values) <= classes and not (values % 1).any()

    def _clearly_best(self, kept: list[int], options: list[list[int]]) -> list[int]:
        """Returns the option that the model's own answers fit, if they fit no other."""
        if not (predict := self._wanted.predict) or not options:
            return []
        rows = self._table.values[:: ceil_div(len(self._table.values), _ROWS_TRIED)]
        are_labels = len(options[0]) == 1 and max(self._wanted.classes, self._wanted.outputs) > 1
        fits = []
        for option in options:
            with np.errstate(all="ignore"):
                predicted = predict(rows[:, [at for at in kept if at not in option]])
                fits.append(np.nan_to_num(_fit(predicted, rows[:, option], are_labels)))
        second, best = sorted(fits)[-2:]
        is_clear = best >= _CLEAR_FIT and 1 - best < (1 - second) / 2
        return options[fits.index(best)] if is_clear else []

    def _shown(self, columns: list[int]) -> str:
        names = [f"{self._header[at]!r:.40}" if self._header else str(at + 1) for at in columns]
        return f"columns {names[0]} to {names[-1]}" if names[1:] else f"column {names[0]}"

    def _ambiguity(self, options: list[list[int]]) -> ValueError:
        shown = [*map(self._shown, options[:-1][:3] + options[-1:])]
        doubt = f"could be {' or '.join(shown)}" if shown else "fits none of its columns"
        return ValueError(
            f"{self._source}: the label is ambiguous, and {doubt}; name it with --label"
        )


def check_order(
    columns: ColumnChoice, earlier: ColumnChoice, source: str, notes: list[str]
) -> None:
    """Refuses reordered inputs, and notes inputs named unlike the calibration rows'."""
    ours, theirs = (x.names_of(x.inputs) for x in (columns, earlier))
    if not (ours and theirs) or ours == theirs:
        return
    differing = [at for at, pair in enumerate(zip(ours, theirs, strict=True)) if len({*pair}) > 1]
    if not {ours[at] for at in differing}.isdisjoint(theirs):
        lacking = next((at for at in differing if theirs[at] not in ours), differing[0])
        name = f"{earlier.header[earlier.inputs[lacking]]!r:.80}"
        raise ValueError(
            f"{source} has its columns in another order than the calibration rows, "
            f"so it needs exactly one column {name}"
        )
    notes.append(f"{source} names its columns unlike the calibration rows, so their order counts")
