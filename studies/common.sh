# What the studies share: their arguments, where runs go, and how figures are stored.
set -euo pipefail
experiment=${1:?name an experiment: see the top of this script}
data=$(cd "${2:-${PE_JAX_DATA:-.}}" && pwd)
cd "$(dirname "${BASH_SOURCE[0]}")/.."
runs=runs/studies
results=studies/results

# REHEARSE=1 tries an experiment before its hours are spent. It trains only the first run of each sweep, for two steps
# and with any settings that follow DATA, and keeps everything under runs/rehearsal. Those that sweep `arms` allow it.
if [ -n "${REHEARSE:-}" ]; then
  runs=runs/rehearsal
  results=$runs/results
  briefly=(train.steps=2 train.warmup_steps=1 "${@:3}" --index 0)
  pe-jax() {
    if [ "$1" = train ]; then command pe-jax "$@" "${briefly[@]}"; else command pe-jax "$@"; fi
  }
fi
mkdir -p "$results"

# Seeds share their compiled programs.
export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-$PWD/$runs/compiled}

# keep PATTERN RUN... stores the lines of those runs' report that match PATTERN, without this machine's folders.
keep() {
  local report=$runs/reports/$experiment
  pe-jax report "${@:2}" --out "$report"
  { head -n 1 "$report/report.csv" && tail -n +2 "$report/report.csv" | grep -E "$1"; } |
    sed -e "s|$data/||g; s|$PWD/||g; s|\r$||" >"$results/$experiment.csv"
}

# stored EVALUATION OPTION... evaluates public models, which have no folder for results, unless that was done already.
stored() {
  local name=$runs/$experiment/$1
  mkdir -p "$runs/$experiment"
  if [ ! -f "$name.json" ]; then
    pe-jax eval "$@" --json --plot "$name.png" >"$name.part"
    mv "$name.part" "$name.json"
  fi
}

# A probe is scored on other documents than it is fitted to, so each of WikiText's articles becomes a file in $articles.
split_wikitext() {
  articles=$runs/wikitext
  if [ ! -d "$articles" ]; then
    mkdir -p "$articles"
    awk -v to="$articles" '/^ = [^=]/ && last ~ /^ *$/ { close(file); file = to "/" (1000 + n++) ".txt" } file { print > file } { last = $0 }' \
      "$data"/wikitext-2/wiki.{valid,test}.raw
  fi
}

unknown() {
  echo "unknown experiment $experiment: see the top of this script" >&2
  exit 2
}
