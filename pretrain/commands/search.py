"""Rank photographs for a sentence, and show the best."""

import heapq
import logging
from operator import itemgetter
from pathlib import Path

from pretrain.commands.bulk import add_model_and_images
from pretrain.common.commandline import Parser, positive_int
from pretrain.common.files import to_json
from pretrain.inference.outputs import prepare_destination
from sgparse.safe_text import printable

log = logging.getLogger(__name__)

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_MOST_DRAWN = 100


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_images(parser)
    parser.add_argument("sentence")
    parser.add_argument("--top", type=positive_int, default=10, metavar="N", help="photographs to show")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw them, from --images, on a sheet")
    options = parser.parse_args(arguments)
    if not options.images and not options.shards:
        parser.error("give --shards or --images")
    if options.picture and not options.images:
        parser.error("shards hold no pixels, so --picture needs --images")
    if options.picture:
        prepare_destination(options.picture, _PICTURE_SUFFIXES, [options.images])

    import torch

    from pretrain.inference.images import images_for
    from pretrain.inference.loop import running
    from pretrain.inference.scorer import Scorer
    from pretrain.inference.table import Entry, PairTable
    from pretrain.model.pairs import match_odds
    from pretrain.model.prompts import checked_text
    from pretrain.report.samples import draw_contact_sheet

    sentence = checked_text(options.sentence, "sentence")
    model = Scorer.from_pretrained(options.model, extractor_weights=options.weights)
    model.require_trained("matching_decoder")
    images = images_for(model, options, any_name=False)
    entries = (Entry(image, sentence, {}) for image in range(images.image_count))
    work = PairTable(entries, images, numbered=True)
    with running(model, options.precision) as ranks:
        counts = work.measure(model, match_odds, images, ranks, options.batch_size)
        if not ranks.is_main:
            return
        if unreadable := counts["unreadable_images"]:
            log.warning(f"{unreadable:,} of the {len(work):,} photographs cannot be read, and are left out")
        scored = zip(images.records(), work.results(), strict=True)
        odds = ((record, result.item()) for record, result in scored if result is not None)
        best = heapq.nlargest(options.top, odds, key=itemgetter(1))
        hits = [(record, torch.tensor(own).sigmoid().item()) for record, own in best]
        if options.json:
            print(to_json([{"image": record.name, "match": match} for record, match in hits]))
        else:
            print("\n".join(f"{match:7.2%}  {printable(record.name)}" for record, match in hits))
        if options.picture:
            draw_contact_sheet(options.picture, sentence, hits[:_MOST_DRAWN], options.images)
