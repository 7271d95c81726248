"""Examples to tensors. A batch holds sentences of one length, so nothing is padded.

Axes:  B sentences   T words   F features   D a vector's width   P related pairs
       N facts of the sentences that have a word of negation
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgparse.model.lexicon import LITERAL, VERB, Lexicon
from sgparse.model.vocabulary import Vocabulary
from sgparse.training.examples import Example

IGNORED = -100


class Batch(NamedTuple):
    """The inputs and targets of one step."""

    ids_BTF: Tensor
    vectors_BTD: Tensor
    pieces: list[list[int]]  # of each word, end to end
    object_tags_BT: Tensor
    attribute_tags_BT: Tensor
    attribute_links_BTT: Tensor
    relationship_links_BTT: Tensor
    pairs_P3: Tensor  # sentence, subject, object
    templates_P: Tensor
    pointers_P3: Tensor  # the verb, the marker's first word and its last; T means nowhere
    may_negate_BT: Tensor
    facts_N3: Tensor  # sentence, attribute or subject, object
    negations_N: Tensor  # the word that negates a fact, or T


def group_by_length(examples: Iterable[Example], batch_words: int, rng: random.Random) -> list[list[Example]]:
    by_length = defaultdict(list)
    for example in examples:
        by_length[len(example.words)].append(example)
    groups = []
    for length, same in by_length.items():
        rng.shuffle(same)
        count = -(-len(same) * length // batch_words)
        groups += [same[i::count] for i in range(min(count, len(same)))]
    rng.shuffle(groups)
    return groups


def collate(examples: Sequence[Example], vocabulary: Vocabulary, lexicon: Lexicon) -> Batch:
    size, length = len(examples), len(examples[0].words)
    words = [word for example in examples for word in example.words]
    ids, vectors = vocabulary.encode(words)
    object_tags, attribute_tags = np.zeros((2, size, length), dtype=np.int64)
    attribute_links, relationship_links = np.zeros((2, size, length, length), dtype=np.float32)
    template_ids = {template: i for i, template in enumerate(lexicon.templates)}
    may_negate = np.zeros((size, length), dtype=bool)
    pairs, templates, pointers, facts, negations = [], [], [], [], []

    for b, example in enumerate(examples):
        object_tags[b, example.unsure] = attribute_tags[b, example.unsure] = IGNORED
        for node in example.structure.objects:
            object_tags[b, node[-1]] = len(node)
        for node, owner in example.structure.attributes:
            attribute_tags[b, node[-1]] = len(node)
            attribute_links[b, node[-1], owner[-1]] = 1
        for subject, (template, verb, marker), target in example.structure.relationships:
            relationship_links[b, subject[-1], target[-1]] = 1
            pairs.append((b, subject[-1], target[-1]))
            is_usual = template == f"{VERB} {lexicon.marker_name(example.words[marker.start : marker.stop])}"
            templates.append(template_ids.get(LITERAL if is_usual else template, IGNORED))
            first, last = (marker[0], marker[-1]) if marker else (length, length)
            pointers.append((length if verb is None else verb, first, last))
        if candidates := lexicon.find_negations(example.words):
            may_negate[b, candidates] = True
            for source, target in example.structure.facts():
                facts.append((b, source[-1], target[-1]))
                negations.append(example.structure.negations.get((source[-1], target[-1]), length))

    return Batch(
        torch.from_numpy(ids).view(size, length, -1),
        torch.from_numpy(vectors).view(size, length, -1),
        list(map(vocabulary.pieces_of, words)),
        torch.from_numpy(object_tags),
        torch.from_numpy(attribute_tags),
        torch.from_numpy(attribute_links),
        torch.from_numpy(relationship_links),
        torch.tensor(pairs, dtype=torch.int64).view(-1, 3),
        torch.tensor(templates, dtype=torch.int64),
        torch.tensor(pointers, dtype=torch.int64).view(-1, 3),
        torch.from_numpy(may_negate),
        torch.tensor(facts, dtype=torch.int64).view(-1, 3),
        torch.tensor(negations, dtype=torch.int64),
    )
