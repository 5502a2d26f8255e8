"""One value from those of a document's chunks."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from spark_llm.operators.extract.doubts import Doubts, essence
from spark_llm.operators.extract.support.excerpt import Place
from spark_llm.operators.extract.support.tracing import Path, Trace, Tree, traces_in
from spark_llm.schema.nodes import Json, non_null, schema_at

_BESIDE = 150
"""Characters within which two values belong together."""
_REPEATS_TO_ASK_ABOUT = 3


@dataclass(frozen=True)
class Piece:
    """What one chunk says about a value."""

    tree: Tree
    repeated: Sequence[Place]
    """The places that the chunk before it has too."""

    def inside(self, name: str) -> Piece:
        return replace(self, tree=self.tree.get(name) if isinstance(self.tree, dict) else None)

    def repeats(self, place: Place) -> bool:
        return any(place.overlaps(one) for one in self.repeated)


def merged(pieces: Sequence[Piece], node: Json, doubts: Doubts, path: Path = ()) -> Tree:
    """Merges the chunks' values, which are in the document's order. While a doubt is open, the first value stands."""
    trees = [piece.tree for piece in pieces if piece.tree is not None]
    if not trees:
        return None
    if isinstance(trees[0], list):
        return _merged_list(pieces, node, doubts, path)
    if isinstance(trees[0], Trace):
        rivals = _rivals(trees)
        return (doubts.choose(path, rivals) if len(rivals) > 1 else None) or next(iter(rivals), trees[0])
    names = list(dict.fromkeys(name for tree in trees for name in tree))
    if path and non_null(node).get("properties"):
        pieces, doubts = _of_one_thing(pieces, names, doubts, path)
    return {
        name: merged([piece.inside(name) for piece in pieces], schema_at(node, name), doubts, (*path, name))
        for name in names
    }


def _rivals(trees: Sequence[Tree]) -> list[Trace]:
    """Returns the different values that are kept. One that a chunk's edge has cut is no rival to the whole of it."""
    different: dict[Any, Trace] = {}
    for tree in trees:
        if isinstance(tree, Trace) and tree.is_kept:
            different.setdefault(essence(tree.value), tree)
    return [one for one in different.values() if not any(_is_part_of(one, other) for other in different.values())]


def _is_part_of(part: Trace, whole: Trace) -> bool:
    if not (part.place and whole.place and part.place.overlaps(whole.place) and isinstance(part.value, str)):
        return False
    return isinstance(whole.value, str) and essence(part.value) in essence(whole.value) != essence(part.value)


def _of_one_thing(
    pieces: Sequence[Piece], names: list[str], doubts: Doubts, path: Path
) -> tuple[Sequence[Piece], Doubts]:
    """Keeps a struct from mixing two things: a value that loses a choice takes the values beside it along."""
    for name in names:
        own = [trace for piece in pieces if isinstance(trace := piece.inside(name).tree, Trace) and trace.is_checked]
        if len(rivals := _rivals(own)) < 2:
            continue
        if (winner := doubts.choose((*path, name), rivals)) is None:
            winner, doubts = rivals[0], doubts.muted()
        lost = [place for trace in own if not _may_name_the_same(trace, winner) for place in _places(trace)]
        near = [Place(column, start - _BESIDE, end + _BESIDE) for column, start, end in lost]
        # The winner's own chunk has seen such a value, and has taken it for the winner's.
        pieces = [
            piece if _says(piece.inside(name).tree, winner) else replace(piece, tree=_without(piece.tree, near))
            for piece in pieces
        ]
        pieces = [replace(piece, tree=_with_only(piece.tree, name, winner)) for piece in pieces]
    return pieces, doubts


def _says(tree: Tree, winner: Trace) -> bool:
    return isinstance(tree, Trace) and _may_name_the_same(tree, winner)


def _may_name_the_same(first: Trace, second: Trace) -> bool:
    """Returns whether two values are equal, or one is a shorter form of the other, as Acme is of Acme Ltd."""
    if not (isinstance(first.value, str) and isinstance(second.value, str)):
        return bool(first.value == second.value)
    shorter, longer = sorted((f" {essence(first.value)} ", f" {essence(second.value)} "), key=len)
    return shorter in longer


def _with_only(tree: Tree, name: str, winner: Trace) -> Tree:
    return {**tree, name: winner} if isinstance(tree, dict) else tree


def _without(tree: Tree, places: Sequence[Place]) -> Tree:
    """Leaves out the values at these places. Lists stay whole."""
    if isinstance(tree, dict):
        return {name: _without(inner, places) for name, inner in tree.items()}
    return None if isinstance(tree, Trace) and tree.place and any(map(tree.place.overlaps, places)) else tree


def _places(tree: Tree) -> list[Place]:
    return [trace.place for _, trace in traces_in(tree) if trace.place and trace.is_kept]


def _contents(item: Tree) -> frozenset[tuple[Path, Any]]:
    return frozenset((path, essence(trace.value)) for path, trace in traces_in(item))


def _merged_list(pieces: Sequence[Piece], node: Json, doubts: Doubts, path: Path) -> list[Tree]:
    """Joins the chunks' lists. Equal items at different places stay, unless they are mentions of one thing."""
    items = _joined(pieces)
    if non_null(node).get("uniqueItems"):
        first_ones: dict[Any, Tree] = {}
        return [item for item in items if first_ones.setdefault(_contents(item), item) is item]
    lists = [piece.tree for piece in pieces if piece.tree]
    if 4 * sum(len(set(map(_contents, one))) < len(one) for one in lists) > len(lists):
        return items  # the model itself lists repeats
    mentions = [some for some in _mentions(items) if len(some) > 1]
    verdicts = [doubts.are_one_item(path, *some[:2]) for some in mentions[:_REPEATS_TO_ASK_ABOUT]]
    verdicts += [all(verdicts)] * (len(mentions) - len(verdicts))
    in_place_of: dict[int, Tree] = {}
    for some in itertools.compress(mentions, verdicts):
        in_place_of.update(dict.fromkeys(map(id, some)))
        in_place_of[id(some[0])] = max(some, key=lambda item: len(_kept_contents(item)))
    return [kept for item in items if (kept := in_place_of.get(id(item), item)) is not None]


def _kept_contents(item: Tree) -> frozenset[tuple[Path, Any]]:
    return frozenset((path, essence(trace.value)) for path, trace in traces_in(item) if trace.place and trace.is_kept)


def _mentions(items: Sequence[Tree]) -> list[list[Tree]]:
    """Groups the items that may be one thing: each states all or a part of what the fullest one does."""
    groups: list[list[Tree]] = []
    by_value: defaultdict[Any, list[tuple[frozenset[Any], list[Tree]]]] = defaultdict(list)
    for item in sorted(items, key=lambda item: -len(_kept_contents(item))):
        if not (contents := _kept_contents(item)):
            continue
        candidates = min((by_value[value] for value in contents), key=len)
        if fuller := [group for whole, group in candidates if contents <= whole]:
            fuller[0].append(item)
            continue
        groups.append([item])
        for value in contents:
            by_value[value].append((contents, groups[-1]))
    order = {id(item): at for at, item in enumerate(items)}
    return sorted(
        (sorted(group, key=lambda item: order[id(item)]) for group in groups), key=lambda group: order[id(group[0])]
    )


def _joined(pieces: Sequence[Piece]) -> list[Tree]:
    """Joins lists, and unites the items that two chunks have both seen, whole or in part."""
    items: list[Tree] = []
    of_last_chunk: list[int] = []
    earlier_contents: set[Any] = set()
    for piece in pieces:
        own = [item for item in piece.tree or () if any(traces_in(item))]
        open_ones = [at for at in of_last_chunk if any(map(piece.repeats, _places(items[at])))]
        last, of_last_chunk = of_last_chunk[-1:], []
        for item in own:
            if not _places(item) and _contents(item) in earlier_contents:
                continue
            agreements = {at: _agreement(items[at], item, piece) for at in open_ones}
            same = max(agreements, key=agreements.__getitem__) if any(agreements.values()) else None
            if same is None and last and not of_last_chunk and _are_halves(items[last[0]], item):
                same = last[0]
            if same is None:
                of_last_chunk.append(len(items))
                items.append(item)
            else:
                of_last_chunk.append(same)
                items[same] = _united(items[same], item, piece)
                open_ones = [at for at in open_ones if at != same]
        earlier_contents.update(map(_contents, own))
    return items


def _placed_fields(item: Tree) -> dict[Path, tuple[Trace, Place]]:
    return {path: (one, one.place) for path, one in traces_in(item, into_lists=False) if one.place and one.is_kept}


def _agreement(earlier: Tree, later: Tree, piece: Piece) -> float:
    """Returns how strongly two chunks' items show themselves to be the same one, or 0 if they are not."""
    ours, theirs = _placed_fields(earlier), _placed_fields(later)
    if not (common := [(*ours[path], *theirs[path]) for path in ours if path in theirs]):
        shared = {place for place in _places(earlier) if piece.repeats(place)}
        has_lists = len(_places(earlier)) > len(ours) and len(_places(later)) > len(theirs)
        return float(has_lists and any(mine.overlaps(other) for mine in shared for other in _places(later)))
    agreeing = at_one_place = 0
    for first, first_place, second, second_place in common:
        if not piece.repeats(second_place):
            return 0  # the earlier chunk cannot have seen this value
        is_equal = essence(first.value) == essence(second.value)
        agreeing += (
            (is_equal and piece.repeats(first_place)) or _is_part_of(first, second) or _is_part_of(second, first)
        )
        at_one_place += first_place.overlaps(second_place)
    return agreeing + at_one_place if 2 * agreeing > len(common) else 0


def _are_halves(last: Tree, first: Tree) -> bool:
    """Returns whether the items on the two sides of a cut have different fields, and so complete each other."""
    if not (isinstance(last, dict) and isinstance(first, dict) and _places(last) and _places(first)):
        return False
    return not _placed_fields(last).keys() & _placed_fields(first).keys() and min(_places(last)) < min(_places(first))


def _united(earlier: Tree, later: Tree, piece: Piece) -> Tree:
    """Returns one item from two chunks' views of it."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(earlier, dict):
        return {name: _united(earlier.get(name), later.get(name), piece) for name in {**earlier, **later}}
    if isinstance(earlier, list):
        return _joined([Piece(earlier, ()), replace(piece, tree=later)])
    return later if later.is_kept and (not earlier.is_kept or _is_part_of(earlier, later)) else earlier
