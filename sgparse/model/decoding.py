"""Decodes a batch's scores into its sentences' structures."""

from collections.abc import Iterator, Sequence
from math import exp

import numpy as np

from sgparse.model.lexicon import ARTICLES, LITERAL, POSSESSIVES, VERB, Lexicon
from sgparse.model.network import CANDIDATE_ODDS, MAX_NODE_WORDS, Floats, Ints, Scores, log_softmax
from sgparse.model.sentences import Link, Predicate, Structure, is_content

# Probabilities, chosen on captions held out from training.
OBJECT_THRESHOLD = 0.45
ATTRIBUTE_THRESHOLD = 0.25
LINK_THRESHOLD = 0.6
# An attribute, or an object with no relationship, takes its best link on weaker evidence.
RESCUE_THRESHOLD = 0.25
# A link is dropped if the best predicate that the words support has a lower log-probability.
PREDICATE_THRESHOLD = -5.0
# Two verbs that both have this share of a pointer both relate its objects: "peels and slices an apple".
SHARED_THRESHOLD = 0.2

Words = Sequence[str]
Pair = tuple[int, range, range]  # a sentence of the batch, and two of its nodes
Markers = list[tuple[range, list[int]]]


def decode(sentences: Sequence[Words], scores: Scores, lexicon: Lexicon) -> list[Structure]:
    object_tags, attribute_tags = log_softmax(scores.object_tags), log_softmax(scores.attribute_tags)
    ends_nothing = object_tags[:, 0] + attribute_tags[:, 0]
    objects = _find_nodes(sentences, scores, object_tags, ends_nothing, OBJECT_THRESHOLD)
    attributes = _find_nodes(sentences, scores, attribute_tags, ends_nothing, ATTRIBUTE_THRESHOLD)
    structures = [Structure(nodes) for nodes in objects]
    for sentence, attribute, owner in _attach(attributes, objects, scores):
        structures[sentence].attributes.append((attribute, owner))
    _relate(sentences, structures, scores, lexicon)
    _negate(sentences, structures, scores, lexicon)
    return structures


def _find_nodes(
    sentences: Sequence[Words], scores: Scores, tags: Floats, ends_nothing: Floats, threshold: float
) -> list[list[range]]:
    """Each sentence's nodes, in reading order. Of two that overlap, the surer stays."""
    ends = np.flatnonzero(tags[:, 0] < np.log1p(-threshold))
    ends = ends[np.argsort(tags[ends, 0], kind="stable")]
    owners = np.searchsorted(scores.starts, ends, side="right") - 1
    places = ends - scores.starts[owners]
    # A word joins the node only as far as it is not a node itself: "tennis court", but "stone" "wall".
    back = np.arange(MAX_NODE_WORDS)
    inside = ends_nothing[np.maximum(ends[:, None] - back, 0)] * (back > 0)
    fits = np.where(back <= places[:, None], tags[ends, 1:] + inside.cumsum(axis=1), -np.inf)

    found: list[list[range]] = [[] for _ in sentences]
    for owner, last, extra in zip(
        owners.tolist(), places.tolist(), fits.argmax(axis=1).tolist(), strict=True
    ):
        words, node = sentences[owner], range(last - extra, last + 1)
        is_new = all(_gap(node, surer) >= 0 for surer in found[owner])
        if is_new and is_content(words[node.start]) and is_content(words[last]):
            found[owner].append(node)
    return [sorted(nodes, key=lambda node: node.stop) for nodes in found]


def _attach(attributes: list[list[range]], objects: list[list[range]], scores: Scores) -> Iterator[Pair]:
    """Yield each attribute with the objects that it describes."""
    pairs = _pairs(attributes, objects)
    links = iter(_sigmoid(scores.links("attribute", _places(pairs))).tolist())
    for sentence, (nodes, owners) in enumerate(zip(attributes, objects, strict=True)):
        for attribute in nodes:
            row = [next(links) for _ in owners]
            best = max([*row, RESCUE_THRESHOLD])
            for owner, link in zip(owners, row, strict=True):
                if (link > LINK_THRESHOLD or link == best) and attribute[-1] not in owner:
                    yield sentence, attribute, owner


def _relate(
    sentences: Sequence[Words], structures: list[Structure], scores: Scores, lexicon: Lexicon
) -> None:
    """Add the relationships to each structure."""
    objects = [structure.objects for structure in structures]
    pairs = _pairs(objects, objects)
    places = _places(pairs)
    odds = scores.links("relationship", places)
    candidates = np.flatnonzero(odds > CANDIDATE_ODDS)
    links: list[dict[tuple[range, range], float]] = [{} for _ in sentences]
    logits = {}
    for index, verdict, templates, pointers in sorted(scores.predicates(places[candidates])):
        sentence, subject, target = pair = pairs[candidates[index]]
        links[sentence][subject, target] = 1 / (1 + exp(-(float(odds[candidates[index]]) + verdict) / 2))
        logits[pair] = templates, pointers[:3]

    for sentence, words in enumerate(sentences):
        if not (chosen := _choose_links(links[sentence])):
            continue
        markers = [*lexicon.find_markers(words), (range(0), lexicon.markers[""])]
        # An attribute in front of its noun is no verb: "a red circle".
        modifiers = {
            i for node, owner in structures[sentence].attributes if node.start < owner.start for i in node
        }
        verbs = [
            i
            for i, word in enumerate(words)
            if word.isalpha() and word not in ARTICLES and i not in modifiers
        ]
        kept: list[Link] = []
        for subject, target in chosen:
            pair = sentence, subject, target
            if predicate := _best_predicate(words, pair, verbs, markers, *logits[pair], lexicon):
                shared = _shared_verbs(predicate, verbs, markers, logits[pair][1])
                kept += [(subject, each, target) for each in shared or [predicate]]
        structures[sentence].relationships = sorted(kept, key=lambda link: (link[0].stop, link[2].stop))


def _choose_links(links: dict[tuple[range, range], float]) -> list[tuple[range, range]]:
    """Choose the pairs to link, surest first. Each is linked one way, on the evidence for both ways."""
    merged = {}
    for (subject, target), link in links.items():
        reverse = links.get((target, subject), 0) if subject != target else 0
        if link >= reverse and (target, subject) not in merged:
            merged[subject, target] = link + reverse
    chosen, related = [], set[range]()
    for pair in sorted(merged, key=merged.__getitem__, reverse=True):
        if merged[pair] > (LINK_THRESHOLD if related.issuperset(pair) else RESCUE_THRESHOLD):
            chosen.append(pair)
            related.update(pair)
    return chosen


def _best_predicate(
    words: Words,
    pair: Pair,
    verbs: list[int],
    markers: Markers,
    templates: Floats,
    pointers: Floats,
    lexicon: Lexicon,
) -> Predicate | None:
    """Choose a marker, a template that it supports and a verb together, so that they cannot disagree."""
    _, subject, target = pair
    taken = {*subject, *target}
    # With neither verb nor marker, a link is implied: "dog ear", "its long tail", "1girl, red hair".
    is_compound = _gap(subject, target) == 0
    is_owner = subject.stop < target.start and (
        words[subject.stop] == "," or words[subject[-1]] in POSSESSIVES
    )
    as_verb, as_first, as_last = pointers.tolist()
    verbs = sorted((i for i in verbs if i not in taken), key=as_verb.__getitem__, reverse=True)
    best_score, best = PREDICATE_THRESHOLD, None
    for marker, supported in markers:
        if not taken.isdisjoint(marker):
            continue
        marker_score = as_first[marker[0]] + as_last[marker[-1]] if marker else 0.0
        verb = next((i for i in verbs if i not in marker), None)
        for index in supported:
            template, score = lexicon.templates[index], marker_score + templates.item(index)
            takes_verb = VERB in template if marker else template == LITERAL
            if verb is not None and takes_verb and score + as_verb[verb] > best_score:
                best_score, best = score + as_verb[verb], Predicate(template, verb, marker)
            is_implied = (is_compound and template != LITERAL) or (is_owner and VERB not in template)
            has_name = template != VERB if marker else is_implied
            if has_name and score > best_score:
                best_score, best = score, Predicate(template, None, marker)
    return best


def _shared_verbs(best: Predicate, verbs: list[int], markers: Markers, pointers: Floats) -> list[Predicate]:
    """A predicate for each verb, if there are several. Each takes a likely marker that follows it."""
    if best.verb is None:
        return []
    as_verb, as_first, _ = np.exp(pointers - np.logaddexp.reduce(pointers, axis=1, initial=0)[:, None])
    if len(likely := [verb for verb in verbs if as_verb[verb] > SHARED_THRESHOLD]) < 2:
        return []
    following = {m.start - 1: m for m, _ in reversed(markers) if m and as_first[m.start] > SHARED_THRESHOLD}
    return [Predicate(LITERAL, verb, following.get(verb, range(0))) for verb in likely]


def _negate(
    sentences: Sequence[Words], structures: list[Structure], scores: Scores, lexicon: Lexicon
) -> None:
    """Record the word that negates each fact, if the network points at one."""
    candidates = list(map(lexicon.find_negations, sentences))
    facts = [
        (sentence, *fact)
        for sentence, structure in enumerate(structures)
        if candidates[sentence]
        for fact in structure.facts()
    ]
    for index, _, _, pointers in scores.predicates(_places(facts)) if facts else ():
        sentence, source, target = facts[index]
        word = max(candidates[sentence], key=pointers[3].item)
        if pointers[3, word] > 0:
            structures[sentence].negations[source[-1], target[-1]] = word


def _pairs(sources: list[list[range]], targets: list[list[range]]) -> list[Pair]:
    return [(i, a, b) for i, nodes in enumerate(sources) for a in nodes for b in targets[i]]


def _places(pairs: list[Pair]) -> Ints:
    return np.array([(i, a.stop - 1, b.stop - 1) for i, a, b in pairs], dtype=np.int64).reshape(-1, 3)


def _gap(first: range, second: range) -> int:
    """The number of words between two nodes; negative if they overlap."""
    return max(first.start, second.start) - min(first.stop, second.stop)


def _sigmoid(odds: Floats) -> Floats:
    return (np.tanh(odds / 2) + 1) / 2
