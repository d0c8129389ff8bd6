#!/usr/bin/env bash
# Runs one experiment of docs/results/three-streams.md, and writes its figures to studies/results/. Run it again to resume.
#
#   studies/encoders.sh EXPERIMENT [DATA]
#
# EXPERIMENT: encoders, and after it linguistics or encoders_glue; table_rank; openings; public_tables; or modernbert.
# DATA, or else $PE_JAX_DATA, holds books/, wikitext-2/, ud/, blimp/ and glue/.
source "$(dirname "$0")/common.sh"

models=$runs/encoders
streams=$models/arm=Streams_normalised
learned=$models/arm=Learned_plain
rope=$models/arm=RoPE_plain

split_wikitext

case $experiment in
  encoders)
    pe-jax train studies/encoders.yaml data.path="$data/books" run_dir="$models"
    pe-jax eval spectrum "$models"/arm={Streams,Learned}_* --data "$articles" --sequences 1 --untrained
    pe-jax eval subspaces "$learned",seed=? --data "$articles" --sequences 400
    pe-jax eval structure "$streams",seed=? "$models"/arm={Learned,T5,RoPE}_plain,seed=? --data "$articles" --sequences 400
    keep '^(length.*,pseudo loss,|spectrum|subspaces|structure)' "$models"
    (
      cd "$models"
      roles=(roles arm=Streams_normalised,seed=? --data ../wikitext --sequences 128)
      pe-jax eval "${roles[@]}" --untrained >"$OLDPWD/$results/roles.txt"
      pe-jax eval "${roles[@]}" --plot "$OLDPWD/docs/results/roles.png"
      pe-jax eval spectrum arm={Streams_normalised,Learned_plain},seed=0 --data ../wikitext --sequences 1 \
        --plot "$OLDPWD/docs/results/spectrum.png"
    )
    ;;
  linguistics)
    for seed in 0 1 2; do
      pe-jax eval linguistics "$streams,seed=$seed" "$models"/arm={Learned,T5,RoPE}_plain,seed=$seed --limit 200 \
        --treebank "$data/ud/en_ewt-ud-dev.conllu" --blimp "$data/blimp" --plot "$models/linguistics-$seed.png"
    done | sed "s|$models/||" >studies/results/linguistics.txt
    ;;
  encoders_glue)
    for task in CoLA SST-2 RTE STS-B; do
      for run in "$streams,seed=0" "$rope,seed=0"; do
        # The three-stream encoder has a table of 64 positions, so both models get no more.
        pe-jax train glue init_from="$run" seed=0 task.subset=$task data.path="$data/glue/$task" \
          train.length=64 eval.context=64 run_dir="$runs/$experiment/$task/$(basename "$run")"
      done
    done
    keep '^classification' "$runs/$experiment"/*
    ;;
  table_rank)
    pe-jax train studies/table_rank.yaml data.path="$data/books" run_dir="$runs/$experiment"
    pe-jax eval spectrum "$runs/$experiment" --data "$articles" --sequences 1 --untrained
    keep '^(length.*,pseudo loss,|spectrum)' "$runs/$experiment"
    ;;
  openings)
    chapters=$runs/chapters # as documents, since there are too few books to learn how one starts
    if [ ! -d "$chapters" ]; then
      mkdir -p "$chapters.part"
      gzip -dcf "$data"/books/* | LC_ALL=C awk -v to="$chapters.part" \
        'toupper($0) ~ /^ *CHAPTER / { close(file); file = to "/" (10000 + n++) ".txt" } file { print > file }'
      find "$chapters.part" -type f -size -4097c -delete # the lines of tables of contents
      mv "$chapters.part" "$chapters"
    fi
    pe-jax train studies/openings.yaml data.path="$chapters" run_dir="$runs/$experiment"
    pe-jax eval spectrum "$runs/$experiment" --data "$articles" --sequences 1 --untrained
    keep '^(length.*,pseudo loss,|spectrum)' "$runs/$experiment"
    ;;
  modernbert) # on the sample that public_tables gives BERT
    stored structure hf:answerdotai/ModernBERT-base --data "$articles" --length 512 --sequences 64 --untrained
    keep '^structure' "$runs/$experiment/structure.json"
    ;;
  public_tables)
    public=(hf:google-bert/bert-base-uncased hf:FacebookAI/roberta-base)
    stored spectrum "${public[@]}" hf:openai-community/gpt2 --data "$articles" --length 512 --sequences 1 --untrained
    stored subspaces "${public[@]}" hf:openai-community/gpt2 --data "$articles" --length 128
    stored structure "${public[@]}" --data "$articles" --length 512 --sequences 64 --untrained
    keep '^(spectrum|subspaces|structure)' "$runs/$experiment"/*.json
    ;;
  *) unknown ;;
esac
