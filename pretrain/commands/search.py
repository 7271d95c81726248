"""Rank photographs for a sentence, and show the best."""

from pathlib import Path

from pretrain.commandline import Parser, positive_int
from pretrain.commands.bulk import add_model_and_images
from pretrain.commands.shared import ranks_if_launched
from pretrain.files import to_json
from pretrain.inference.outputs import prepare_destination
from sgparse.safe_text import printable

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_MOST_DRAWN = 100


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_images(parser)
    parser.add_argument("sentence")
    parser.add_argument("--top", type=positive_int, default=10, metavar="N", help="photographs to show")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw them, from --images, on a sheet")
    options = parser.parse_args(arguments)
    if not options.images and (options.picture or not options.shards):
        parser.error(
            "shards hold no pixels, so --picture needs --images"
            if options.shards
            else "give --shards or --images"
        )
    if options.picture:
        prepare_destination(options.picture, _PICTURE_SUFFIXES, [options.images])

    from pretrain.inference.images import Album, images_for
    from pretrain.inference.scorer import Scorer
    from pretrain.inference.search import search
    from pretrain.report.contact_sheet import draw_contact_sheet
    from pretrain.sharding.photographs import ImageFolder

    model = Scorer.load(options.model, matching=True, extractor_weights=options.weights)
    images = images_for(model, options, any_name=False)
    with ranks_if_launched() as ranks:
        hits = search(model, options.sentence, images, ranks, top=options.top, batch_size=options.batch_size)
        if not ranks.is_main:
            return
        if options.json:
            print(to_json([{"image": hit.name, "match": hit.match} for hit in hits]))
        else:
            print("\n".join(f"{hit.match:7.2%}  {printable(hit.name)}" for hit in hits))
        if options.picture:
            album = images if isinstance(images, Album) else Album(ImageFolder(options.images, any_name=True))
            draw_contact_sheet(options.picture, options.sentence, hits[:_MOST_DRAWN], album)
