"""A sentence's scores to its structure, using only predicates that its words support."""

from collections.abc import Iterator, Sequence

import numpy as np

from sgparse.lexicon import ARTICLES, VERB, Lexicon
from sgparse.network import Floats, Ints, Scores
from sgparse.sentences import is_content
from sgparse.structure import Predicate, Structure

# Thresholds on log-odds, chosen on captions held out from training.
OBJECT_THRESHOLD = -0.5
ATTRIBUTE_THRESHOLD = 0.0
LINK_THRESHOLD = 0.0
# An object with no relationship takes its best one on weaker evidence.
RESCUE_THRESHOLD = -2.0
# A link is dropped if the best predicate that the words support has a lower log-probability.
PREDICATE_THRESHOLD = -7.0
# With neither verb nor marker, only a compound relates two objects: "dog ear", "dark haired girl".
MAX_IMPLIED_GAP = 0


def decode(words: Sequence[str], scores: Scores, lexicon: Lexicon) -> Structure:
    objects = _find_nodes(words, scores.object_tags, OBJECT_THRESHOLD)
    if not objects:
        return Structure([], [], [])
    attributes = _find_nodes(words, scores.attribute_tags, ATTRIBUTE_THRESHOLD)
    return Structure(
        objects,
        list(_attach(attributes, objects, scores)),
        list(_relate(words, objects, scores, lexicon)),
    )


def _find_nodes(words: Sequence[str], tags: Floats, threshold: float) -> list[range]:
    odds = np.logaddexp.reduce(tags[:, 1:], axis=1) - tags[:, 0]
    nodes: list[range] = []
    for last in sorted(np.flatnonzero(odds > threshold).tolist(), key=odds.__getitem__, reverse=True):
        node = range(last - int(tags[last, 1 : last + 2].argmax()), last + 1)
        is_new = all(_gap(node, surer) >= 0 for surer in nodes)
        if is_new and is_content(words[node[0]]) and is_content(words[last]):
            nodes.append(node)
    return sorted(nodes, key=lambda node: node.stop)


def _attach(attributes: list[range], objects: list[range], scores: Scores) -> Iterator[tuple[range, range]]:
    if not attributes:
        return
    links = scores.links("attribute", _last_words(attributes), _last_words(objects))
    for attribute, row in zip(attributes, links.tolist(), strict=True):
        best = max(*row, RESCUE_THRESHOLD)
        for owner, odds in zip(objects, row, strict=True):
            if (odds > LINK_THRESHOLD or odds == best) and attribute[-1] not in owner:
                yield attribute, owner


def _relate(
    words: Sequence[str], objects: list[range], scores: Scores, lexicon: Lexicon
) -> Iterator[tuple[range, Predicate, range]]:
    last_words = _last_words(objects)
    subjects, targets = _choose_pairs(scores.links("relationship", last_words, last_words))
    if not len(subjects):
        return
    markers = [*lexicon.find_markers(words), (range(0), lexicon.markers[""])]
    logits = _normalise(*scores.predicates(last_words[subjects], last_words[targets]))
    for s, o, templates, pointers in zip(subjects, targets, *logits, strict=True):
        candidates = _supported_predicates(
            words, objects[s], objects[o], markers, templates, pointers, lexicon
        )
        best = max(candidates, key=lambda candidate: candidate[0], default=None)
        if best and best[0] > PREDICATE_THRESHOLD:
            yield objects[s], best[1], objects[o]


def _normalise(templates: Floats, pointers: Floats) -> tuple[Floats, Floats]:
    """Shift the template logits so that a template's and its pointers' add up to a log-probability."""
    pointer_totals = np.logaddexp.reduce(pointers, axis=1, initial=0).sum(axis=1, keepdims=True)
    return templates - np.logaddexp.reduce(templates, axis=1, keepdims=True) - pointer_totals, pointers


def _choose_pairs(links: Floats) -> tuple[Ints, ...]:
    chosen = links > LINK_THRESHOLD
    for lone in np.flatnonzero(~(chosen | chosen.T).any(axis=0)):
        outgoing, incoming = (lone, links[lone].argmax()), (links[:, lone].argmax(), lone)
        best = outgoing if links[outgoing] > links[incoming] else incoming
        chosen[best] = links[best] > RESCUE_THRESHOLD
    return np.nonzero(chosen)


def _supported_predicates(
    words: Sequence[str],
    subject: range,
    target: range,
    markers: list[tuple[range, list[int]]],
    templates: Floats,
    pointers: Floats,
    lexicon: Lexicon,
) -> Iterator[tuple[float, Predicate]]:
    """Each marker with each of its templates and the best verb. Scored jointly, they cannot disagree."""
    taken = {*subject, *target}
    as_verb, as_first, as_last = pointers.T.tolist()
    verbs = [i for i, word in enumerate(words) if i not in taken and word.isalpha() and word not in ARTICLES]
    verbs.sort(key=as_verb.__getitem__, reverse=True)
    for marker, supported in markers:
        if not taken.isdisjoint(marker):
            continue
        marker_score = as_first[marker[0]] + as_last[marker[-1]] if marker else 0.0
        verb = next((i for i in verbs if i not in marker), None)
        for index in supported:
            template, score = lexicon.templates[index], marker_score + float(templates[index])
            if template != VERB and (marker or _gap(subject, target) <= MAX_IMPLIED_GAP):
                yield score, Predicate(template, None, marker)
            if VERB in template and verb is not None:
                yield score + as_verb[verb], Predicate(template, verb, marker)


def _gap(first: range, second: range) -> int:
    """The number of words between two nodes; negative if they overlap."""
    return max(first.start, second.start) - min(first.stop, second.stop)


def _last_words(nodes: list[range]) -> Ints:
    return np.array([node[-1] for node in nodes])
