"""Print a few of the demo's test questions, with the model's answer and the true one."""

import sys
from pathlib import Path

from finetune.vqa.joining import read_annotated_questions, read_annotated_results

scenes, results = map(Path, sys.argv[1:])
questions = read_annotated_questions(scenes / "questions_test.json", scenes / "annotations_test.json")
answers, annotations, _ = read_annotated_results(results, scenes / "annotations_test.json")
for question, answer, truth in list(zip(questions, answers, annotations, strict=True))[:40:5]:
    image = scenes / "images" / f"{question.image}.png"
    print(f"{image}  {question.text:<40} {answer:<9} (true: {truth.answers[0]})")
