#!/bin/sh
# From nothing to VQA answers on two CPU cores, with the ordinary commands. Run it again to resume.
# Usage: sh launch/demo.sh [FOLDER]
set -eu
demo=${1:-demo}
scenes=$demo/scenes
export CUDA_VISIBLE_DEVICES="" DS_ACCELERATOR=cpu
heading() { printf '\n== %s\n' "$1"; }

heading "Drawing scenes"
if [ ! -d "$scenes" ]; then
    rm -rf "$demo/.scenes"
    vil-pretrain scenes --train 3000 --out "$demo/.scenes"
    mv "$demo/.scenes" "$scenes"
fi

heading "Extracting regions from the pixels, and parsing captions"
for split in train test; do
    [ -f "$demo/shards/$split/manifest.json" ] ||
        vil-pretrain shard --images "$scenes/images" --captions "$scenes/captions_$split.json" \
            --extractor grid --image_size 128 --out "$demo/shards/$split"
done

heading "Pretraining on two ZeRO-2 ranks"
port=$((20000 + $$ % 9000)) # below the ports that the system hands out to connections
deepspeed --hostfile /dev/null --num_accelerators 2 --master_port "$port" "$(dirname "$0")/pretrain.sh" \
    --recipe tiny --data.shards "$demo/shards/train" --out "$demo/pretraining" \
    --train.zero_stage 2 --objectives.group_size 32 --train.steps 350 --train.log_every 50 --model.dropout 0

heading "Fine-tuning for VQA"
vil-finetune train --recipe ernie-vil-tiny --init "$demo/pretraining/model" --out "$demo/vqa" \
    --data.shards "$demo/shards/train" \
    --data.questions "$scenes/questions_train.json" --data.annotations "$scenes/annotations_train.json" \
    --train.epochs 1.8 --optimizer.decay_epochs 1.4 --train.log_every 100 --model.dropout 0 --head_dropout 0

heading "Scoring on scenes that it never saw"
accuracy() {
    results=$demo/$1.json
    shift
    vil-finetune predict "$demo/vqa/model" --shards "$demo/shards/test" \
        --questions "$scenes/questions_test.json" --out "$results" "$@" &&
        vil-finetune score "$results" --annotations "$scenes/annotations_test.json" --json |
        python -c 'import json, sys; print(json.load(sys.stdin)["overall"])'
}
true_images=$(accuracy results)
shuffled_images=$(accuracy results_shuffled_images --shuffle_images)
echo "{\"accuracy\": $true_images, \"accuracy_shuffled_images\": $shuffled_images}" >"$demo/summary.json"

heading "A few answers"
python "$(dirname "$0")/demo_answers.py" "$scenes" "$demo/results.json"

heading "Writing the report"
vil-pretrain report "$demo/pretraining" "$demo/vqa" --shards "$demo/shards/test" --images "$scenes/images" \
    --out "$demo/report.html"

cat <<END

Accuracy: $true_images%, and $shuffled_images% with the images shuffled ($demo/summary.json)
Open $demo/report.html in a browser, for the curves and for what the model guesses.

Ask your own question (after: . .venv/bin/activate):
  vil-finetune ask $demo/vqa/model $scenes/images/3201.png "How many shapes are there?"

Then on your own data (docs/guide-own-data.md goes through it):
  vil-pretrain shard --captions captions.json --images photos --extractor siglip --out shards
  vil-pretrain train --recipe tiny --train.epochs 8 --data.shards shards --out run
  vil-finetune train --recipe ernie-vil-tiny --init run/model --data.shards shards \\
      --data.questions questions.json --data.annotations annotations.json --out vqa
END
