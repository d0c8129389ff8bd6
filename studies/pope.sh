#!/usr/bin/env bash
# Runs one experiment of docs/results/pope.md, and writes its figures to studies/results/. Run it again to resume.
#
#   studies/pope.sh EXPERIMENT [DATA]
#
# EXPERIMENT: position_indexing, content_indexing, jsb, midi, genome, ablations, lm_small,
#   zeroshot, frequencies, public_frequencies, extrapolation or proportions. Indirect Indexing is in indexing.py.
# DATA, or else $PE_JAX_DATA, holds jsb/, midi/, genome/, books/, blimp/ and downstream/{lambada,piqa,arc_easy}/.
source "$(dirname "$0")/common.sh"

train() { pe-jax train "$1" run_dir="$runs/$1" "${@:2}"; }

score() {
  pe-jax eval length "$@" --lengths 128,512,1280,4k --tokens 1k
  pe-jax eval retrieval "$@" --lengths 128,512,1280,4k --tasks passkey --depths 0,0.5,1 --trials 8
}

case $experiment in
  position_indexing | content_indexing)
    train "$experiment"
    keep ^accuracy "$runs/$experiment"
    ;;
  jsb | midi | genome)
    train "$experiment" data.path="$data/$experiment"
    keep ^perplexity "$runs/$experiment"
    ;;
  ablations | lm_small)
    train "$experiment" data.path="$data/books"
    keep '^length.*,loss,' "$runs/$experiment"
    ;;
  zeroshot)
    train lm_small data.path="$data/books"
    pe-jax eval zeroshot "$runs/lm_small" --lambada "$data/downstream/lambada" --blimp "$data/blimp" \
      --piqa "$data/downstream/piqa" --arc-easy "$data/downstream/arc_easy" --limit 200
    keep ^zeroshot "$runs/lm_small"
    ;;
  frequencies)
    train lm_small data.path="$data/books"
    pe-jax eval frequencies "$runs/lm_small"
    (cd "$runs/lm_small" && pe-jax eval frequencies encoding={rope,pope},seed=0 --plot "$OLDPWD/docs/results/frequencies.png")
    keep ^frequencies "$runs/lm_small"
    ;;
  public_frequencies)
    stored frequencies hf:HuggingFaceTB/SmolLM2-135M --data "$data/books" --length 128 --untrained
    cp "$runs/$experiment/frequencies.png" docs/results/public_frequencies.png
    keep ^frequencies "$runs/$experiment/frequencies.json"
    ;;
  extrapolation)
    train extrapolation data.path="$data/books"
    for seed in 0 1 2; do
      for pair in "rope rope(scaling=yarn(factor=4,original_length=128))" "pope pope"; do
        pe-jax train finetune init_from="$runs/extrapolation/encoding=${pair% *},seed=$seed" seed=$seed \
          model.encoding="${pair#* }" run_dir="$runs/finetuned/encoding=${pair% *},seed=$seed"
      done
    done
    score "$runs"/extrapolation/encoding={rope,pope},seed=? --scaling none,yarn
    score "$runs/finetuned"
    keep 1280,4k "$runs"/extrapolation/encoding={rope,pope},seed=? "$runs/finetuned"
    ;;
  proportions)
    models=$runs/proportions
    pe-jax train studies/proportions.yaml data.path="$data/books" run_dir="$models/trained"
    shopt -s nullglob
    for run in "$models"/trained/arm=*_64_1000,seed=?; do
      name=$(basename "$run")
      encoding='pope(base=1000)'
      [[ $name == arm=PoPE* ]] || encoding='rope(base=1000,scaling=yarn(factor=4,original_length=128))'
      pe-jax train finetune init_from="$run" seed="${name##*=}" model.encoding="$encoding" run_dir="$models/finetuned/$name"
    done
    score "$models/trained" --scaling none,yarn
    score "$models/finetuned"
    keep 1280,4k "$models"/{trained,finetuned}
    ;;
  *) unknown ;;
esac
