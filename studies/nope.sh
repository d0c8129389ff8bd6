#!/usr/bin/env bash
# Runs one experiment of docs/results/nope.md or league.md, and writes its figures to studies/results/. Run it again to
# resume.
#
#   studies/nope.sh EXPERIMENT [DATA]
#
# EXPERIMENT: length_tasks, league, local_mixing, recipes, search, logit_scales, emergence, probes or windows.
# DATA, or else $PE_JAX_DATA, holds books/ and wikitext-2/. SmolLM3-3B is in smollm3.py.
source "$(dirname "$0")/common.sh"

league=$runs/league
recipe=$runs/pope_hybrid
grid=(--tasks 'passkey,multikey,variable' --depths '0.1,0.6')

# score PROBLEMS RUN... fills the league's columns, with that many problems at 64x. Recipes are chosen on problems of another seed.
score() {
  pe-jax eval length "${@:2}" --lengths 128,512,2k,8k --tokens 16k --span 2k
  pe-jax eval retrieval "${@:2}" "${grid[@]}" --seed 1 --lengths 128,512,2k --trials 15
  pe-jax eval retrieval "${@:2}" "${grid[@]}" --seed 1 --lengths 8k --trials "$1"
}
columns='^length.*--span 2k.*,loss,|^retrieval.*--seed 1.*,exact match,'

try() {
  pe-jax eval length "$@" --lengths 128 --tokens 8k
  pe-jax eval retrieval "$@" "${grid[@]}" --lengths 4k --trials 6
}

small=$runs/extrapolation # where the PoPE study has the same RoPE and PoPE models
nope=$small/encoding=nope
hybrid=$small/encoding=3_rope+window_32_nope
local_nope=$small/encoding=3_window_32_nope

case $experiment in
  length_tasks)
    pe-jax train length_tasks 'sweep.task.name=[copy,reverse,sorting]' run_dir="$runs/length_tasks"
    cp "$runs/length_tasks/accuracy.png" docs/results/length_tasks.png
    pe-jax eval ranks "$runs/length_tasks" --json >"$runs/ranks.json"
    keep '^accuracy.*,accuracy,|^ranks' "$runs/length_tasks" "$runs/ranks.json"
    ;;
  league)
    pe-jax train league data.path="$data/books" run_dir="$league"
    pe-jax train pope_hybrid data.path="$data/books" 'sweep.seed=[0,1,2]' run_dir="$recipe"
    rope=("$league"/encoding=rope,seed=?)
    score 20 "$league"/encoding={3_pope+window_32_nope,fox},seed=? "${rope[@]}"
    score 20 "${rope[@]}" --scaling yarn
    score 5 "$league"/encoding={3_rope+window_32_nope,path,path+fox},seed=? "$recipe"
    score 5 "${rope[@]}" --scaling 'self_extend,self_extend(group=32)'
    keep "$columns" "$league" "$recipe"
    # league.py adds a row only if its data has this digest.
    python -c 'import json, sys; print(json.load(sys.stdin)["data"]["hash"])' <"$recipe/seed=0/run.json" >studies/results/league.sha256
    ;;
  local_mixing)
    pe-jax train studies/local_mixing.yaml data.path="$data/books" run_dir="$runs/local_mixing"
    pe-jax train canon_hybrid data.path="$data/books" 'sweep.seed=[0,1,2]' run_dir="$runs/canon_hybrid"
    models=("$runs"/{local_mixing,canon_hybrid})
    pe-jax eval readout "${models[@]}" --untrained
    pe-jax eval readout "${models[@]}" --shuffled
    score 5 "$runs/local_mixing"
    score 20 "$runs/canon_hybrid"
    keep "$columns|^readout" "${models[@]}"
    ;;
  recipes) # after league
    pe-jax train studies/recipes.yaml data.path="$data/books" run_dir="$runs/recipes"
    start=$league/encoding=3_pope+window_32_nope,seed=0
    models=("$start" "$league/encoding=fox,seed=0" "$recipe/seed=0" "$runs/recipes")
    try "${models[@]}"
    try "$start" --scaling swan
    keep '^length.*--tokens 8k.*,loss,|^retrieval.*--lengths 4k.*,exact match,' "${models[@]}"
    ;;
  search)
    models=$runs/search
    pe-jax train studies/search.yaml data.path="$data/books" run_dir="$models"
    pe-jax eval length "$models" --lengths 128,8k --tokens 8k --span 2k
    pe-jax eval retrieval "$models" "${grid[@]}" --lengths 128,8k
    keep '^length.*--tokens 8k.*,loss,|^retrieval.*--lengths 128,8k.*,exact match,' "$models"
    ;;
  logit_scales)
    pe-jax train studies/logit_scales.yaml data.path="$data/books" run_dir="$small"
    passkeys=(--lengths '128,512,2k' --tasks passkey --trials 10)
    pe-jax eval length "$small" --lengths 128,141,154,512,2k --tokens 1k --scaling none,swan
    pe-jax eval retrieval "$small" "${passkeys[@]}"
    pe-jax eval retrieval "$small"/encoding=*nope,seed=? "${passkeys[@]}" --scaling swan
    keep '^length.*154,512,2k.*,loss,|^retrieval.*128,512,2k.*exact match' "$small"
    ;;
  emergence) # on models of logit_scales
    pe-jax train studies/logit_scales.yaml data.path="$data/books" run_dir="$small"
    models=("$nope",seed=? "$local_nope",seed=? "$hybrid",seed=?)
    pe-jax eval similarity "${models[@]}" --untrained
    pe-jax eval readout "${models[@]}"
    pe-jax eval mass "${models[@]}" --length 512
    keep '^(similarity|readout|mass)' "${models[@]}"
    ;;
  probes)
    split_wikitext
    pe-jax train lm_small data.path="$data/books" 'sweep.model.encoding=[nope]' run_dir="$runs/probes/nope"
    pe-jax eval probes "$runs/probes/nope" --data "$articles" --untrained
    stored probes hf:openai-community/gpt2 --data "$articles" --length 128
    keep '^probes' "$runs/probes/nope" "$runs/probes/probes.json"
    ;;
  windows)
    models=$runs/windows
    pe-jax train studies/windows.yaml data.path="$data/books" run_dir="$models"
    pe-jax eval length "$models" --lengths 128,141,154,512,2k --tokens 1k
    pe-jax eval retrieval "$models" --lengths 128,512,2k --tasks passkey --trials 10
    pe-jax eval mass "$models" --length 128
    pe-jax eval readout "$models"
    for length in 141 154; do # 1.1x and 1.2x. Each also has a row for the training length.
      pe-jax eval entropy "$models" --length $length
    done
    keep '^length.*154,512,2k.*,loss,|^retrieval.*128,512,2k.*exact match|^(mass|readout|entropy)' "$models"
    ;;
  *) unknown ;;
esac
