"""A batch's scores to its sentences' structures, using only predicates that their words support."""

from collections.abc import Iterator, Sequence
from math import exp

import numpy as np

from sgparse.lexicon import ARTICLES, LITERAL, UNITS, VERB, Lexicon
from sgparse.network import CANDIDATE_ODDS, MAX_NODE_WORDS, Floats, Ints, Scores, log_softmax
from sgparse.sentences import is_content
from sgparse.structure import Predicate, Structure

# Probabilities, chosen on captions held out from training.
OBJECT_THRESHOLD = 0.45
ATTRIBUTE_THRESHOLD = 0.25
LINK_THRESHOLD = 0.6
# An attribute, or an object with no relationship, takes its best link on weaker evidence.
RESCUE_THRESHOLD = 0.25
# A link that needs the same words as a surer one takes stronger evidence.
RIVAL_THRESHOLD = 0.95
# A link is dropped if the best predicate that the words support has a lower log-probability.
PREDICATE_THRESHOLD = -5.0

_LIST_WORDS = frozenset({"and", "or", ",", "&", "/"})
_PLURAL_ENDINGS = ("s", "men", "people", "children", "sheep")
_TENS = frozenset({"twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"})
_MULTIPLES = frozenset({"dozen", "hundred", "thousand", "million"})

Words = Sequence[str]
Pair = tuple[int, range, range]  # a sentence of the batch, and two of its nodes
Link = tuple[range, Predicate, range]
Markers = list[tuple[range, list[int]]]


def decode(sentences: Sequence[Words], scores: Scores, lexicon: Lexicon) -> list[Structure]:
    object_tags, attribute_tags = log_softmax(scores.object_tags), log_softmax(scores.attribute_tags)
    ends_nothing = object_tags[:, 0] + attribute_tags[:, 0]
    objects = _find_nodes(sentences, scores, object_tags, ends_nothing, OBJECT_THRESHOLD)
    attributes = _find_nodes(sentences, scores, attribute_tags, ends_nothing, ATTRIBUTE_THRESHOLD)
    structures = [Structure(nodes, [], []) for nodes in objects]
    for sentence, attribute, owner in _attach(attributes, objects, scores):
        structures[sentence].attributes.append((attribute, owner))
    for sentence, links in _relate(sentences, structures, scores, lexicon):
        structures[sentence].relationships.extend(links)
    for words, structure in zip(sentences, structures, strict=True):
        _add_counts(words, structure, lexicon)
        _join_numbers(words, structure)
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
    pairs = _pairs(attributes, objects)
    links = iter(_sigmoid(scores.links("attribute", _places(pairs))).tolist())
    for sentence, (nodes, owners) in enumerate(zip(attributes, objects, strict=True)):
        for attribute in nodes:
            row = [next(links) for _ in owners]
            best = max([*row, RESCUE_THRESHOLD])
            for owner, link in zip(owners, row, strict=True):
                if (link > LINK_THRESHOLD or link == best) and attribute[-1] not in owner:
                    yield sentence, attribute, owner


def _add_counts(words: Words, structure: Structure, lexicon: Lexicon) -> None:
    """FACTUAL leaves many counts out, as in "two goats next to each other", and the network follows it."""
    for noun in structure.objects:
        place = structure.phrase_start(noun) - 1
        is_number = place >= 0 and lexicon.attribute_names.get(words[place], words[place]).isdecimal()
        if is_number and words[noun[-1]].endswith(_PLURAL_ENDINGS) and place not in structure.used_words():
            structure.attributes.append((range(place, place + 1), noun))
            structure.attributes.sort(key=lambda attribute: attribute[0].stop)


def _join_numbers(words: Words, structure: Structure) -> None:
    """There are not two of "two hundred people", nor of "twenty two sheep"."""
    for index in range(len(structure.attributes) - 1, 0, -1):
        (first, owner), (second, same) = structure.attributes[index - 1 : index + 1]
        before, after = words[first[-1]], words[second.start]
        is_number = after in _MULTIPLES or (before in _TENS and after in UNITS)
        if is_number and owner == same and first.stop == second.start:
            structure.attributes[index - 1 : index + 1] = [(range(first.start, second.stop), owner)]


def _relate(
    sentences: Sequence[Words], structures: list[Structure], scores: Scores, lexicon: Lexicon
) -> Iterator[tuple[int, list[Link]]]:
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
        logits[pair] = templates, pointers

    for sentence, words in enumerate(sentences):
        if not (chosen := _choose_links(links[sentence])):
            continue
        markers = _whole_markers(words, objects[sentence], lexicon)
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
        for (subject, target), belief in chosen.items():
            pair = sentence, subject, target
            if predicate := _best_predicate(subject, target, verbs, markers, *logits[pair], lexicon):
                link = _in_word_order(words, (subject, predicate, target), lexicon)
                if belief > RIVAL_THRESHOLD or not any(_are_rivals(words, link, surer) for surer in kept):
                    kept.append(link)
        yield sentence, sorted(kept, key=lambda link: (link[0].stop, link[2].stop))


def _whole_markers(words: Words, objects: list[range], lexicon: Lexicon) -> Markers:
    """The "of" in "on each side of" is no marker by itself, unless the side is an object."""
    found, named = list(lexicon.find_markers(words)), {i for node in objects for i in node}
    tails = {
        range(marker[-1], marker.stop)
        for marker, _ in found
        if len(marker) > 2 and words[marker[-1]] == "of" and named.isdisjoint(marker)
    }
    return [*(each for each in found if each[0] not in tails), (range(0), lexicon.markers[""])]


def _in_word_order(words: Words, link: Link, lexicon: Lexicon) -> Link:
    """Neither "dog ear" nor "cup on desk" can run from right to left. A paraphrase can: "ear of dog"."""
    subject, predicate, target = link
    template, verb, marker = predicate
    if marker:
        is_backwards = template == LITERAL and target.stop <= marker.start < subject.start
    else:
        is_part_first = lexicon.implies_object(words[min(subject[-1], target[-1])])
        is_backwards = verb is None and (target.start < subject.start) != is_part_first
    return (target, predicate, subject) if is_backwards else link


def _are_rivals(words: Words, first: Link, second: Link) -> bool:
    """One preposition or verb serves two links only if they differ in the items of a list."""
    (subject, predicate, target), (other_subject, other, other_target) = first, second
    if predicate.marker or other.marker:
        if not set(predicate.marker).intersection(other.marker):
            return False
    elif predicate.verb is None or predicate.verb != other.verb:
        return False
    return not all(
        a == b or not _LIST_WORDS.isdisjoint(words[min(a.stop, b.stop) : max(a.start, b.start)])
        for a, b in [(subject, other_subject), (target, other_target)]
    )


def _choose_links(links: dict[tuple[range, range], float]) -> dict[tuple[range, range], float]:
    """Surest first. Two objects get one link at most; doubt about its direction is not held against it."""
    merged = {}
    for (subject, target), link in links.items():
        reverse = links.get((target, subject), 0) if subject != target else 0
        if link >= reverse and (target, subject) not in merged:
            merged[subject, target] = link + reverse
    chosen, related = {}, set[range]()
    for pair in sorted(merged, key=merged.__getitem__, reverse=True):
        if merged[pair] > (LINK_THRESHOLD if related.issuperset(pair) else RESCUE_THRESHOLD):
            chosen[pair] = merged[pair]
            related.update(pair)
    return chosen


def _best_predicate(
    subject: range,
    target: range,
    verbs: list[int],
    markers: Markers,
    templates: Floats,
    pointers: Floats,
    lexicon: Lexicon,
) -> Predicate | None:
    """Marker, template and verb are scored together, so they cannot disagree."""
    taken = {*subject, *target}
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
            if verb is not None and VERB in template and score + as_verb[verb] > best_score:
                best_score, best = score + as_verb[verb], Predicate(template, verb, marker)
            # With neither verb nor marker, only a compound relates two objects: "dog ear".
            has_name = template != VERB if marker else template != LITERAL and _gap(subject, target) == 0
            if has_name and score > best_score:
                best_score, best = score, Predicate(template, None, marker)
    return best


def _pairs(sources: list[list[range]], targets: list[list[range]]) -> list[Pair]:
    return [(i, a, b) for i, nodes in enumerate(sources) for a in nodes for b in targets[i]]


def _places(pairs: list[Pair]) -> Ints:
    return np.array([(i, a.stop - 1, b.stop - 1) for i, a, b in pairs], dtype=np.int64).reshape(-1, 3)


def _gap(first: range, second: range) -> int:
    """The number of words between two nodes; negative if they overlap."""
    return max(first.start, second.start) - min(first.stop, second.stop)


def _sigmoid(odds: Floats) -> Floats:
    return (np.tanh(odds / 2) + 1) / 2
