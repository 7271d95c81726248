#!/bin/sh
# The real sample from photographs to test accuracy, with the ordinary commands. Run it again to resume.
# Usage: sh benchmarks/coco.sh SAMPLE OUT; docs/results.md says what SAMPLE holds.
set -eu
sample=$1 out=$2

for split in train val test; do
    [ -f "$out/$split/manifest.json" ] ||
        vil-pretrain shard --captions "$sample/captions_$split.json" --images "$sample/images" \
            --extractor grid --out "$out/$split"
done

vil-pretrain train --recipe tiny --data.shards "$out/train" --data.validation_shards "$out/val" \
    --train.validate_every 1000 --out "$out/pretraining"
vil-pretrain evaluate "$out/pretraining/model" --shards "$out/test" --json

for set in cocoqa vqa; do
    vil-finetune train --recipe ernie-vil-tiny --init "$out/pretraining/model" --out "$out/$set" \
        --data.shards "$out/train" "$out/val" \
        --data.questions "$sample/${set}_train_questions.json" \
        --data.annotations "$sample/${set}_train_annotations.json" \
        --data.validation_questions "$sample/${set}_val_questions.json" \
        --data.validation_annotations "$sample/${set}_val_annotations.json"
    for control in "" --shuffle_images; do
        echo "$set $control"
        vil-finetune predict "$out/$set/model" --shards "$out/test" $control \
            --questions "$sample/${set}_test_questions.json" --out "$out/$set$control.json"
        vil-finetune score "$out/$set$control.json" --annotations "$sample/${set}_test_annotations.json"
    done
done
