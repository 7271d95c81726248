"""Draw scenes of shapes, with captions in COCO's layout and questions in VQA's, for each split."""

import random
from pathlib import Path

from tqdm import tqdm

from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.files import make_folder, require_empty, write_json, writing
from pretrain.corpora.scenes import SIDE, captions_of, draw_scene, questions_of, random_scene

_DEFAULT_SCENES = {"train": 4000, "val": 200, "test": 500}


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    for split, count in _DEFAULT_SCENES.items():
        parser.add_argument(f"--{split}", type=positive_int, default=count, help="scenes")
    parser.add_argument("--seed", type=int, default=0, help="of the scenes and their texts")
    options = parser.parse_args(arguments)
    require_empty(options.out)
    make_folder(options.out / "images")

    first = 1
    for split in _DEFAULT_SCENES:
        counts = _write_split(options.out, split, range(first, first + options[split]), options.seed)
        print_result({split: counts}, as_json=False)
        first += options[split]


def _write_split(folder: Path, split: str, image_ids: range, seed: int) -> dict[str, int]:
    images: list[dict[str, object]] = []
    captions: list[dict[str, object]] = []
    questions: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id in tqdm(image_ids, desc=split, unit="scene", disable=None):
        rng = random.Random(f"{seed} {image_id}")
        things = random_scene(rng)
        with writing(path := folder / "images" / f"{image_id}.png"):
            draw_scene(things, rng).save(path, compress_level=1)
        images.append({"id": image_id, "file_name": f"{image_id}.png", "width": SIDE, "height": SIDE})
        for caption in captions_of(things, rng):
            captions.append({"id": len(captions), "image_id": image_id, "caption": caption})
        for number, question in enumerate(questions_of(things, rng)):
            ids = {"question_id": 1000 * image_id + number, "image_id": image_id}
            questions.append({**ids, "question": question.text})
            annotations.append(
                {
                    **ids,
                    "question_type": question.question_type,
                    "answer_type": question.answer_type,
                    "multiple_choice_answer": question.answer,
                    "answers": [{"answer": question.answer, "answer_id": 1}],
                }
            )
    write_json(folder / f"captions_{split}.json", {"images": images, "annotations": captions}, indent=None)
    write_json(folder / f"questions_{split}.json", {"questions": questions}, indent=None)
    write_json(folder / f"annotations_{split}.json", {"annotations": annotations}, indent=None)
    return {"images": len(images), "captions": len(captions), "questions": len(questions)}
