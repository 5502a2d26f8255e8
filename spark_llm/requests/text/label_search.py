"""Finds the likeliest label in few steps of the model. A step gives the probabilities of the tokens after one stem."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from spark_llm.requests.text.correction import Correction

Tokens = tuple[int, ...]

# Steps that only confirm the leader end here. Those that tell two labels apart are always taken.
_MOST_STEPS_TO_CONFIRM = 5
_LIKELY = math.log(0.5)


class LabelTree:
    """The labels' tokens, with what they share."""

    def __init__(self, labels: Sequence[Tokens]) -> None:
        self.labels = labels
        self.labels_under = Counter(label[:end] for label in labels for end in range(len(label) + 1))
        self.next_tokens: dict[Tokens, list[int]] = {}
        for path in filter(None, self.labels_under):
            self.next_tokens.setdefault(path[:-1], []).append(path[-1])


class LabelSearch:
    """Best first. A label's known tokens bound its probability, so a label that is behind the leader cannot win."""

    def __init__(self, tree: LabelTree, correction: Correction | None = None) -> None:
        self._tree = tree
        self._correction = correction
        self._steps: dict[Tokens, dict[int, float]] = {}
        self._bounds = [0.0] * len(tree.labels)

    def record(self, stem: Tokens, logprobs: dict[int, float]) -> None:
        self._steps[stem] = logprobs
        # Where one label begins another, it gets only the share that does not go on towards the longer one.
        ends = math.log(max(1 - sum(map(math.exp, logprobs.values())), 1e-12))
        for index, label in enumerate(self._tree.labels):
            if label[: len(stem)] == stem:
                self._bounds[index] += ends if label == stem else logprobs[label[len(stem)]]

    def next_stem(self) -> Tokens | None:
        """Returns the next stem to ask about, or None once the winner is known, with the correction and without."""
        if (stem := self._stem_of_leader()) is not None or self._correction is None:
            return stem
        contenders = (self._tree.labels[label] for label in self._correction.contenders(self._bounds))
        return next((stem for label in contenders for stem in self._unknown_forks(label)), None)

    def _stems(self, label: Tokens) -> list[Tokens]:
        return [label[:end] for end in range(len(label) + 1) if label[:end] in self._tree.next_tokens]

    def _unknown_forks(self, label: Tokens) -> list[Tokens]:
        """Returns the steps that are still needed to tell this label from all others."""
        tree, unknown = self._tree, (stem for stem in self._stems(label) if stem not in self._steps)
        return [stem for stem in unknown if len(tree.next_tokens[stem]) > 1 or stem in tree.labels]

    def _stem_of_leader(self) -> Tokens | None:
        leader = self._tree.labels[self._bounds.index(max(self._bounds))]
        if forks := self._unknown_forks(leader):
            return forks[0]
        stems = self._stems(leader)
        unknown = [stem for stem in stems if stem not in self._steps]
        # A first token may be likely for other reasons, as "In" is. One more that follows it settles that.
        follows = (stem for stem in stems[1:] if stem != leader and stem in self._steps)
        is_confirmed = any(self._steps[stem][leader[len(stem)]] > _LIKELY for stem in follows)
        return unknown[0] if unknown and not is_confirmed and len(self._steps) < _MOST_STEPS_TO_CONFIRM else None

    def probabilities(self) -> list[float]:
        """Returns each label's probability. Labels that no step has told apart share their bound evenly."""
        top = max(self._bounds)
        weights = [math.exp(bound - top) / size for bound, size in zip(self._bounds, self.group_sizes(), strict=True)]
        total = sum(weights)
        return [weight / total for weight in weights]

    def group_sizes(self) -> list[int]:
        """Returns for each label how many have not been told from it, itself included."""
        groups = [self._known_part(label) for label in self._tree.labels]
        sizes = Counter(groups)
        return [sizes[group] for group in groups]

    def _known_part(self, label: Tokens) -> Tokens:
        ends = [end + 1 for end in range(len(label) + 1) if label[:end] in self._steps]
        return (*label, -1)[: max(ends, default=0)]
