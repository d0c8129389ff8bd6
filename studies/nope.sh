#!/usr/bin/env bash
# Runs one experiment of docs/results/nope.md, and writes its figures to studies/results/. Run it again to resume.
#
#   studies/nope.sh EXPERIMENT [DATA]
#
# EXPERIMENT: length_tasks, league, logit_scales, emergence or probes. DATA, or else $PE_JAX_DATA, holds books/ and
# wikitext-2/.
source "$(dirname "$0")/common.sh"

league=$runs/extrapolation # where the PoPE study has the same RoPE and PoPE models
train_league() { pe-jax train league data.path="$data/books" run_dir="$league"; }
nope=$league/encoding=nope
hybrid=$league/encoding=3_rope+window_32_nope
local_nope=$league/encoding=3_window_32_nope

score() {
  pe-jax eval length "$@" --lengths 128,141,154,512,2k --tokens 1k
  pe-jax eval retrieval "$@" --lengths 128,512,2k --tasks passkey --trials 10
}
scored='^length.*154,512,2k.*,loss,|^retrieval.*128,512,2k.*exact match'

case $experiment in
  length_tasks)
    pe-jax train length_tasks 'sweep.task.name=[copy,reverse,sorting]' run_dir="$runs/length_tasks"
    cp "$runs/length_tasks/accuracy.png" docs/results/length_tasks.png
    pe-jax eval ranks "$runs/length_tasks" --json >"$runs/ranks.json"
    keep '^accuracy.*,accuracy,|^ranks' "$runs/length_tasks" "$runs/ranks.json"
    ;;
  league)
    train_league
    score "$league"
    score "$league"/encoding=rope,seed=? --scaling yarn
    keep "$scored" "$league"
    # league.py adds a row only if its data has this digest.
    python -c 'import json, sys; print(json.load(sys.stdin)["data"]["hash"])' <"$nope,seed=0/run.json" >studies/results/league.sha256
    ;;
  logit_scales) # after league
    pe-jax eval length "$league" --lengths 128,141,154,512,2k --tokens 1k --scaling swan
    pe-jax eval retrieval "$league"/encoding=*nope,seed=? --lengths 128,512,2k --tasks passkey --trials 10 --scaling swan
    keep "$scored" "$league"
    sed -i -n '1p; /+ swan/p' studies/results/logit_scales.csv
    ;;
  emergence) # after league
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
  *) unknown ;;
esac
