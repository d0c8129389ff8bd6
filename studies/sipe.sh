#!/usr/bin/env bash
# Runs one experiment of docs/results/sipe-results.md, and writes its figures to studies/results/. Run it again to resume.
#
#   studies/sipe.sh EXPERIMENT [DATA]
#
# EXPERIMENT: sipe, sipe_rotary, sipe_gpt2 or sipe_glue. DATA, or else $PE_JAX_DATA, holds books/, blimp/, syntaxgym/ and glue/.
# It needs the `syntax` extra and spaCy's en_core_web_sm. sipe_glue also needs transformers and torch.
source "$(dirname "$0")/common.sh"

models=$runs/$experiment

case $experiment in
  sipe)
    train() { pe-jax train sipe_decoder "data.path=$data/books/1[03]*" 'sweep.seed=[0,1,2]' run_dir="$models/$1" "${@:2}"; }
    train parsed
    train shuffled model.encoding=sipe data.tags=shuffled
    train own 'sweep.model.encoding=[sipe(site=input),sipe]' task.own_tags=true
    pe-jax eval perplexity "$models"/{parsed,shuffled} --tokens 16k --plot "$models/perplexity.png"
    pe-jax eval perplexity "$models/own" --tokens 16k --scoring causal
    keep '^perplexity' "$models"/{parsed,shuffled,own}
    ;;
  sipe_rotary)
    pe-jax train studies/sipe_rotary.yaml "data.path=$data/books/1[03]*" run_dir="$models"
    pe-jax eval perplexity "$models" --tokens 16k --scoring causal,conditional
    keep '^perplexity' "$models"
    ;;
  sipe_gpt2)
    pe-jax train studies/sipe_gpt2.yaml "data.path=$data/books/1342*" "data.validation_path=$data/books/768*" run_dir="$models"
    gzip -dc "$data/books/158-0.txt.gz" | sed -n 8000,9400p >"$runs/emma.txt"
    score() {
      local arguments=("$models/arm=$1",seed=? "${@:2}" --plot "$models/$1.png")
      pe-jax eval perplexity "${arguments[@]}" --data "$runs/emma.txt" --tokens 16k --stride 128
      pe-jax eval syntaxgym "${arguments[@]}" --data "$data/syntaxgym"
      pe-jax eval blimp "${arguments[@]}" --data "$data/blimp" --limit 15
    }
    score No_tags
    score SiPE --scoring causal,conditional
    score Shuffled_tags --scoring conditional
    score Own_tags --scoring causal
    keep '^perplexity|^(syntaxgym|blimp).*[ ,=]mean,' "$models"
    ;;
  sipe_glue)
    # This model was published with a classifier, and init_from reads a masked language model. Fine-tuning drops the untrained head.
    [ -f "$runs/nli/tokenizer.json" ] || python - cross-encoder/nli-MiniLM2-L6-H768 "$runs/nli" <<'END'
import sys
from transformers import AutoModelForMaskedLM, AutoTokenizer

for kind in AutoModelForMaskedLM, AutoTokenizer:
    kind.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
END
    train() { pe-jax train studies/sipe_glue.yaml task.subset="$1" data.path="$data/glue/$1" run_dir="$models/$1" "${@:2}"; }
    train RTE init_from="$runs/nli" train.length=96 train.batch_size=8 train.steps=80 train.learning_rate=3e-5
    train CoLA init_from=hf:distilbert/distilroberta-base train.length=20
    keep '^classification.*,dev,' "$models"/{CoLA,RTE}
    ;;
  *) unknown ;;
esac
