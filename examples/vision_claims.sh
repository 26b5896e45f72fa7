#!/usr/bin/env bash
# The runs behind docs/vision-results.md. Usage: examples/vision_claims.sh train-images-idx3-ubyte.gz OUT
set -euo pipefail
images=$1 out=$2
small=(--shared 32 --candidates 32 --extra 4000 --batch-size 32)

byheart demo vision --out "$out/digits" # its encoder is the donor
byheart vision study "$images" --out "$out/study" "${small[@]}" --width 8 --epochs 800 --augment weak \
  --seeds 3 --vary norm --values batch group
for seed in 0 1 2; do
  pair=$out/study/pairs/batch-seed-$seed
  byheart vision prune "$pair" --out "$out/prune-$seed"
  byheart vision finetune "$pair" --out "$out/finetune-$seed"
  byheart vision swap-layers "$pair" --out "$out/swap-$seed" --donor "$out/digits/pair" --counts 1 3
done
vit=("${small[@]}" --architecture vit-tiny --width 64)
byheart vision train-pair "$images" --out "$out/mae" "${vit[@]}" --depth 6 --method mae --epochs 1500 --learning-rate 0.003
byheart vision train-pair "$images" --out "$out/simclr" "${vit[@]}" --depth 4 --augment weak --epochs 800
for method in mae simclr; do
  byheart vision localize "$out/$method" --out "$out/$method-scores"
done
