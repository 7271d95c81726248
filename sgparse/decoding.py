"""A sentence's scores to its structure, using only predicates that its words support."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from sgparse.lexicon import ARTICLES, VERB, Lexicon
from sgparse.network import Floats, Ints, Scores
from sgparse.sentences import is_content
from sgparse.structure import Predicate, Structure

# Thresholds on log-odds, chosen on captions held out from training.
OBJECT_THRESHOLD = 0.0
ATTRIBUTE_THRESHOLD = -0.5
LINK_THRESHOLD = -0.5
# An object with no relationship takes its best one on weaker evidence.
RESCUE_THRESHOLD = -2.0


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
    nodes = []
    for last in np.flatnonzero(odds > threshold).tolist():
        first = last - int(tags[last, 1 : last + 2].argmax())
        if is_content(words[last]):
            while not is_content(words[first]):
                first += 1
            nodes.append(range(first, last + 1))
    return nodes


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
    logits = scores.predicates(last_words[subjects], last_words[targets])
    for s, o, templates, pointers in zip(subjects, targets, *logits, strict=True):
        taken = set(chain(objects[s], objects[o]))
        candidates = _supported_predicates(words, markers, taken, templates, pointers, lexicon)
        if best := max(candidates, key=lambda candidate: candidate[0], default=None):
            yield objects[s], best[1], objects[o]


def _choose_pairs(links: Floats) -> tuple[Ints, ...]:
    chosen = links > LINK_THRESHOLD
    for lone in np.flatnonzero(~(chosen | chosen.T).any(axis=0)):
        outgoing, incoming = (lone, links[lone].argmax()), (links[:, lone].argmax(), lone)
        best = outgoing if links[outgoing] > links[incoming] else incoming
        chosen[best] = links[best] > RESCUE_THRESHOLD
    return np.nonzero(chosen)


def _supported_predicates(
    words: Sequence[str],
    markers: list[tuple[range, list[int]]],
    taken: set[int],
    templates: Floats,
    pointers: Floats,
    lexicon: Lexicon,
) -> Iterator[tuple[float, Predicate]]:
    """Each marker with each of its templates and the best verb. Scored jointly, they cannot disagree."""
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
            if template != VERB:
                yield score, Predicate(template, None, marker)
            if VERB in template and verb is not None:
                yield score + as_verb[verb], Predicate(template, verb, marker)


def _last_words(nodes: list[range]) -> Ints:
    return np.array([node[-1] for node in nodes])
