# Where each "mean ± spread" in the manual comes from, for test_studies.py. A page lists its tables in order.
# The fields of `all`, of a cell's column and of its row pick one line of studies/results/FILE.csv.
# `labels` counts the columns that name a row, `times` scales a figure, `?` is any character, and `layer: last` is the deepest.
# `first_word` and `last_word` are those of an arm's name, for a table that crosses two choices.
# `single` has the figures of one model, with no spread. It finds a table by its first heading, and checks the rows that it names.

shared:
  - &rope {encoding: rope}
  - &pope {encoding: pope}
  - &uniform {encoding: pope(phase_init=uniform)}
  - &passkeys {metric: exact match at the worst depth, times: 100}
  - &small
    Windowed PoPE, global NoPE: {encoding: "3*pope+window(32), nope"}
    Windowed RoPE, global NoPE: {encoding: "3*rope+window(32), nope"}
    Windowed NoPE, global NoPE: {encoding: "3*nope+window(32), nope"}
    FoX: {encoding: fox}
    ALiBi: {encoding: alibi}
    T5: {encoding: t5}
    PoPE: *pope
    RoPE: *rope
    Sinusoidal: {encoding: sinusoidal}
    NoPE: {encoding: nope}
  - &pope_hybrid {encoding: "3*pope+window(32), nope", qk_norm: "True"}
  - &loss {metric: loss, times: 1}
  - &canon_hybrid {file: local_mixing, encoding: "pope+window(32)+canon, swan(base=128)+canon"}
  - &local_mixing
    Canon hybrid: *canon_hybrid
    Delta hybrid: {file: local_mixing, encoding: "3*delta, nope"}
    KDA hybrid: {file: local_mixing, encoding: "3*kda, nope"}
    NoPE with Canon: {file: local_mixing, encoding: nope+canon}
    Lag profiles: {file: local_mixing, encoding: lag_profile}
    HoPE: {file: local_mixing, encoding: hope}
  - &league_table
    all: {file: league, metric: exact match, times: 100}
    rows:
      <<: *local_mixing
      The preset `canon_hybrid`: *canon_hybrid
      PoPE hybrid without QK-norm: &recipe {<<: *pope_hybrid, qk_norm: "False"}
      PoPE hybrid: *pope_hybrid
      Windowed PoPE, global NoPE: *pope_hybrid
      RoPE hybrid: {encoding: "3*rope+window(32), nope"}
      FoX: {encoding: fox}
      PaTH with FoX: {encoding: path+fox}
      PaTH: {encoding: path}
      RoPE: *rope
      RoPE with YaRN: {encoding: rope, variant: yarn}
      Self-Extend, groups of 8: {encoding: rope, variant: self_extend}
      Self-Extend, groups of 32: {encoding: rope, variant: self_extend(group=32)}
    columns:
      - Loss at 1x: {<<: *loss, length: 128}
      - 64x: {<<: *loss, length: 8192}
      - Passkey at 1x: {task: passkey, length: 128}
      - 64x: {task: passkey, length: 8192}
      - Multi-key at 1x: {task: multikey, length: 128}
      - 64x: {task: multikey, length: 8192}
      - Variable at 1x: {task: variable, length: 128}
      - 64x: {task: variable, length: 8192}
  - &scaled {variant: swan}
  - &extrapolation
    rows:
      RoPE: *rope
      RoPE with YaRN: {encoding: rope, variant: yarn}
      RoPE with YaRN, fine-tuned: {encoding: "rope(scaling=yarn(factor=4,original_length=128))"}
      PoPE: {encoding: pope, steps: 1500}
      PoPE, fine-tuned: {encoding: pope, steps: 50}
    columns: [{1x: {length: 128}}, {4x: {length: 512}}, {10x: {length: 1280}}, {32x: {length: 4096}}]

pages:
  README.md:
    tables: [*league_table]

  docs/results/pope.md:
    tables:
      - all: {metric: accuracy, split: test, times: 100}
        rows: {By position alone: {file: position_indexing}, By content alone: {file: content_indexing}}
        columns: [{Examples: null}, {RoPE: *rope}, {PoPE: *uniform}]
      - all: {metric: loss, split: test}
        rows: {JSB Chorales: {file: jsb}, Piano performances: {file: midi}, The human genome: {file: genome}}
        columns: [{RoPE: *rope}, {PoPE: *uniform}]
      - rows:
          RoPE: *rope
          PoPE: *pope
          "`pope(magnitude=identity)`": {encoding: pope(magnitude=identity)}
          "`pope(magnitude=relu)`": {encoding: pope(magnitude=relu)}
          "`pope(phase=false)`": {encoding: pope(phase=false)}
          "`pope(phase_init=uniform)`": *uniform
        columns: [{0.16M: {file: ablations}}, {0.9M: {file: lm_small}}]
      - all: {file: zeroshot, times: 100}
        rows: {"RoPE, 0.9M": *rope, "PoPE, 0.9M": *pope}
        columns:
          - LAMBADA: {benchmark: LAMBADA}
          - BLiMP: {benchmark: BLiMP}
          - PIQA: {benchmark: PIQA}
          - ARC-Easy: {benchmark: ARC-Easy}
      - {<<: *extrapolation, all: {file: extrapolation, metric: loss}}
      - {<<: *extrapolation, all: {file: extrapolation, metric: exact match, times: 100}}
      - all: {file: proportions, metric: loss}
        rows:
          "PoPE, 64 and 1,000": {arm: PoPE 64 1000}
          "PoPE, 64 and 1,000, fine-tuned": {arm: pope(base=1000)}
          "PoPE, 64 and 10,000": {arm: PoPE 64 10000}
          "PoPE, 16 and 1,000": {arm: PoPE 16 1000}
          "RoPE, 64 and 1,000": {arm: RoPE 64 1000}
          "RoPE with YaRN, 64 and 1,000": {arm: RoPE 64 1000, variant: yarn}
          "RoPE with YaRN, 64 and 1,000, fine-tuned": {arm: "rope(base=1000, scaling=yarn(factor=4,original_length=128))"}
          "RoPE, 64 and 10,000": {arm: RoPE 64 10000}
          "RoPE with YaRN, 64 and 10,000": {arm: RoPE 64 10000, variant: yarn}
          "RoPE, 16 and 1,000": {arm: RoPE 16 1000}
          "RoPE with YaRN, 16 and 1,000": {arm: RoPE 16 1000, variant: yarn}
        columns:
          - Loss at 1x: {length: 128}
          - 4x: {length: 512}
          - 10x: {length: 1280}
          - 32x: {length: 4096}
          - Passkeys at 10x, %: {metric: exact match, length: 1280, times: 100}
      - all: {file: frequencies, metric: query size}
        rows: {RoPE's queries: *rope, PoPE's queries: *pope, "PoPE's phase, in radians": {<<: *pope, metric: phase}}
        columns: [{Fastest third: {band: fast}}, {Middle: {band: middle}}, {Slowest third: {band: slow}}]

  docs/results/league.md:
    tables:
      - *league_table
      - <<: *league_table
        columns:
          - Loss at 4x: {<<: *loss, length: 512}
          - 16x: {<<: *loss, length: 2048}
          - Passkey at 4x: {task: passkey, length: 512}
          - 16x: {task: passkey, length: 2048}
          - Multi-key at 4x: {task: multikey, length: 512}
          - 16x: {task: multikey, length: 2048}
          - Variable at 4x: {task: variable, length: 512}
          - 16x: {task: variable, length: 2048}
      - all: {metric: alignment, settings: "", layer: 3, times: 1000}
        rows: *local_mixing
        columns:
          - Last layer: {}
          - On shuffled tokens: &shuffled {settings: "'--shuffled True"}
          - Untrained: {variant: untrained}
          - First layer: {layer: 0}
          - On shuffled tokens: {<<: *shuffled, layer: 0}
          - Untrained: {variant: untrained, layer: 0}

  docs/results/nope.md:
    tables:
      - all: {file: logit_scales, metric: loss}
        rows: *small
        columns:
          - 1x: {length: 128}
          - 1.1x: {length: 141}
          - 1.2x: {length: 154}
          - 4x: {length: 512}
          - 16x: {length: 2048}
          - "Scaled: 1.1x": {<<: *scaled, length: 141}
          - 1.2x: {<<: *scaled, length: 154}
          - 4x: {<<: *scaled, length: 512}
          - 16x: {<<: *scaled, length: 2048}
      - all: {<<: *passkeys, file: logit_scales}
        rows: *small
        columns:
          - 1x: {length: 128}
          - 4x: {length: 512}
          - 16x: {length: 2048}
          - "Scaled: 4x": {<<: *scaled, length: 512}
          - 16x: {<<: *scaled, length: 2048}
      - all: {file: probes, positions: inside}
        rows: {NoPE: {encoding: nope}, "NoPE, untrained": {encoding: nope, variant: untrained}}
        columns: &probed
          - At the input: {layer: 0}
          - After layer 1: {layer: 1}
          - After layer 2: {layer: 2}
          - After layer 4: {layer: 4}
          - Beyond the training length: {layer: 4, positions: beyond}
      - all: {file: emergence}
        rows:
          <<: *small
          NoPE, untrained: {encoding: nope, variant: untrained}
          Windowed NoPE, global NoPE, untrained: {encoding: "3*nope+window(32), nope", variant: untrained}
          Windowed RoPE, global NoPE, untrained: {encoding: "3*rope+window(32), nope", variant: untrained}
        columns:
          - Adjacency after layer 1: {metric: adjacency, layer: 1}
          - After layer 3: {metric: adjacency, layer: 3}
      - all: {file: emergence, metric: mass, times: 100}
        rows:
          The RoPE hybrid's global layer, at 4x: {encoding: "3*rope+window(32), nope", kind: NoPE}
          Its windowed layers: {encoding: "3*rope+window(32), nope", kind: RoPE+window(32)}
          All layers of plain NoPE: {encoding: nope}
        columns: [{Beginning: {part: beginning}}, {Needle: {part: needle}}, {Context: {part: context}}, {End: {part: end}}]
      - all: {file: windows}
        rows: &windows
          "`rope, nope`": {arm: Alternating}
          "`3*rope, nope`": {arm: No window}
          With a window of 8: {arm: Window 8}
          With a window of 16: {arm: Window 16}
          With a window of 32: {arm: Window 32}
          With a window of 64: {arm: Window 64}
          RoPE: {arm: RoPE}
          NoPE: {arm: NoPE}
        columns:
          - Loss at 1x: {metric: loss, length: 128}
          - 16x: {metric: loss, length: 2048}
          - Passkeys at 1x, %: {<<: *passkeys, length: 128}
          - 4x: {<<: *passkeys, length: 512}
          - 16x: {<<: *passkeys, length: 2048}
      - all: {file: windows, metric: mass, part: needle, times: 100}
        rows: *windows
        columns: [{NoPE layers: {kind: NoPE}}, {RoPE layers: {kind: RoPE}}]
      - all: {file: windows, metric: entropy}
        rows:
          Plain NoPE: {arm: NoPE}
          Plain RoPE: {arm: RoPE}
          The NoPE layers of `rope, nope`: {arm: Alternating, kind: NoPE}
          Its RoPE layers: {arm: Alternating, kind: RoPE}
        columns:
          - 1x: {position: 128, settings: "'--length 154"}
          - 1.1x: {position: 141, settings: "'--length 141"}
          - 1.2x: {position: 154, settings: "'--length 154"}
      - all: {file: length_tasks, split: test, times: 100}
        rows: {<<: *small, RoPE: {encoding: rope(fraction=0.25)}}
        columns:
          - Copy: {name: copy, lengths: as trained}
          - Longer: {name: copy, lengths: longer}
          - Reverse: {name: reverse, lengths: as trained}
          - Longer: {name: reverse, lengths: longer}
          - Sort: {name: sorting, lengths: as trained}
          - Longer: {name: sorting, lengths: longer}
    prose:
      - &alignment {file: emergence, encoding: "3*nope+window(32), nope", layer: 3, metric: alignment}
      - {<<: *alignment, metric: alignment of random projections}

  docs/results/three-streams.md:
    tables:
      - all: {file: encoders, metric: pseudo loss}
        rows: {With the plain residual: {last_word: plain}, With the normalised residual: {last_word: normalised}}
        columns:
          - Three streams: {first_word: Streams}
          - Learned: {first_word: Learned}
          - T5: {first_word: T5}
          - RoPE: {first_word: RoPE}
      - all: {file: encoders, metric: cumulative variance, layer: 0}
        rows:
          In two components: {component: 2}
          In four: {component: 4}
          In two, untrained: {component: 2, variant: untrained}
          Share of the first component's power in the lowest five bins: {metric: low frequency, component: 1}
        columns:
          - Three streams: &streams {arm: Streams normalised}
          - Learned: &learned {arm: Learned plain}
          - Learned, with the normalised residual: {arm: Learned normalised}
      - all: {file: table_rank}
        rows:
          None: {arm: Streams plain, file: encoders}
          Weight decay of 0.3, on the table too: {encoding: Decayed}
          Twice the length, on as many tokens: {encoding: Longer}
          Three times the steps: {encoding: More steps}
          "The control: untrained, at a length of 64": {encoding: Decayed, variant: untrained}
        columns:
          - Variance in two components: {metric: cumulative variance, layer: 0, component: 2}
          - In four: {metric: cumulative variance, layer: 0, component: 4}
          - Masked loss: {metric: pseudo loss}
      - all: {file: openings, metric: cumulative variance}
        rows:
          From a chapter's start: {arm: From the start}
          From anywhere: {arm: From anywhere}
          "The control: untrained": {arm: From anywhere, variant: untrained}
        columns:
          - The table's variance in two components: {layer: 0, component: 2}
          - Its first component's power in the lowest five bins: {metric: low frequency, layer: 0, component: 1}
          - The last position stream's variance in two components: {layer: last, component: 2}
          - Masked loss: {metric: pseudo loss}
      - all: {file: encoders, metric: r squared}
        rows:
          "Three streams: position": {<<: *streams, stream: position}
          "Three streams: semantic": {<<: *streams, stream: semantic}
          Learned: *learned
          T5: {arm: T5 plain}
          RoPE: {arm: RoPE plain}
        columns:
          - Position, at the input: {target: position, layer: 0}
          - Position, last state: {target: position, layer: last}
          - Segment, last state: {target: segment, layer: last}
          - Progress, last state: {target: progress, layer: last}
    prose: [{<<: *learned, file: encoders, target: position, layer: 2}]

  docs/results/penorm-results.md:
    tables:
      - all: {file: formal, split: test, times: 100}
        labels: 3
        rows:
          Parity-Odd: {name: parity_odd}
          Parity: {name: parity}
          First: {name: first}
          Majority: {name: majority}
          Dyck-1: {name: dyck}
          As trained: {lengths: as trained}
          Longer: {lengths: longer}
        columns:
          - Sinusoidal: {encoding: sinusoidal}
          - With PeNorm: {encoding: "penorm(length=??)"}
          - Learned: {encoding: learned}
          - With PeNorm: {encoding: "penorm(of=learned, length=??)"}
      - all: {file: penorm_text}
        rows:
          Validation loss: {metric: loss, table: ""}
          Mean cosine: {metric: mean cosine}
          Adjacent cosine: {metric: adjacent cosine}
          Least distance: {metric: least distance}
          Effective rank: {metric: effective rank}
        columns:
          - Sinusoidal: {encoding: sinusoidal}
          - With PeNorm: {encoding: penorm, table: normalised}
          - Learned: {encoding: learned}
          - With PeNorm: {encoding: penorm(of=learned), table: normalised}

  docs/results/sipe-results.md:
    tables:
      - all: {file: sipe, metric: perplexity}
        rows:
          Transformer-XL, which reads no tags: {encoding: xl, variant: ""}
          SiPE at the input: {encoding: sipe(site=input), own_tags: False}
          At the input, trained on its own tags: {encoding: sipe(site=input), own_tags: True}
          SiPE, multiplicative: {encoding: sipe, own_tags: False}
          Multiplicative, trained on its own tags: {encoding: sipe, own_tags: True}
          Multiplicative, with shuffled tags: {encoding: sipe, data: "1[03]* (299076)"}  # the tags are in the hash
        columns:
          - Conditional on the parse: &conditional {variant: conditional on the parse}
          - Causal: {variant: causal}
          - Joint bound: {variant: joint bound}
      - all: {file: sipe_rotary, metric: perplexity}
        rows:
          No tags: {arm: No tags, variant: ""}
          SiPE: {arm: SiPE}
          Trained on its own tags: {arm: Own tags}
          Shuffled tags: {arm: Shuffled tags}
        columns: [{Conditional on the parse: *conditional}, {Causal: {variant: causal}}]
      - all: {file: sipe_gpt2}
        labels: 2
        rows:
          No tags: {encoding: No tags}
          SiPE: {encoding: SiPE}
          Trained on its own tags: {encoding: Own tags}
          Shuffled tags: {encoding: Shuffled tags}
          Conditional: *conditional
          Causal: {variant: causal}
        columns:
          - Perplexity: {metric: perplexity}
          - SyntaxGym: {evaluation: syntaxgym, times: 100}
          - BLiMP: {evaluation: blimp, times: 100}
      - all: {file: sipe_glue, metric: score, times: 100}
        rows:
          No tags: {arm: No tags}
          SiPE: {arm: SiPE}
          Shuffled tags: {arm: Shuffled tags}
        columns: [{"CoLA, Matthews": {by_metric: matthews}}, {"RTE, accuracy": {by_metric: accuracy}}]

  docs/results/axes-results.md:
    tables:
      - all: {file: resolution, metric: accuracy, times: 100}
        rows:
          Learned table: {encoding: learned}
          NoPE: {encoding: nope}
          Axial RoPE: {encoding: axial_rope}
          RoPE-Mixed: {encoding: mixed_rope}
          Axial PoPE: {encoding: axial_pope}
          2-D ALiBi: {encoding: axial_alibi}
        columns:
          - 1x: {coordinates: extended, size: 24}
          - 1.5x: {coordinates: extended, size: 36}
          - 2x: {coordinates: extended, size: 48}
          - 3x: {coordinates: extended, size: 72}
          - "Rescaled: 1.5x": {coordinates: rescaled, size: 36}
          - 2x: {coordinates: rescaled, size: 48}
          - 3x: {coordinates: rescaled, size: 72}

  docs/results/flip-flop.md:
    tables:
      - all: {file: flip_flop, metric: error, times: 100}
        rows:
          RoPE: {encoding: rope}
          FoX: {encoding: fox}
          Stick-breaking: {encoding: stick_breaking}
          PaTH: {encoding: path}
        columns: [{As trained: {test: as trained}}, {Sparse: {test: sparse}}, {Dense: {test: dense}}]

single:
  docs/results/pope.md:
    Mean size in SmolLM2:
      all: {file: public_frequencies, metric: query size}
      rows: {Queries: {}, Keys: {metric: key size}, "Queries, untrained": {variant: untrained}}
      columns: [{Fastest third: {band: fast}}, {Middle: {band: middle}}, {Slowest third: {band: slow}}]

  docs/results/league.md:
    Recipe:
      all: {file: recipes, metric: exact match, times: 100}
      rows:
        The PoPE hybrid: *pope_hybrid
        With SWAN's factor: {<<: *pope_hybrid, variant: swan}
        Without QK-norm: *recipe
        FoX in the last layer: {encoding: "3*pope+window(32), fox"}
        FoX in the last two: {encoding: "2*pope+window(32), 2*fox"}
        FoX in the last three: {encoding: "pope+window(32), 3*fox"}
        FoX alone: {encoding: fox}
      columns: [{Loss at 1x: *loss}, {Passkey at 32x: {task: passkey}}, {Multi-key: {task: multikey}}, {Variable: {task: variable}}]
    Candidate:
      all: {file: search, metric: exact match, times: 100, length: 8192}
      rows:
        "`fox+canon`": {arm: FoX}
        "`pope+window(16)+canon, canon+swan(base=128)`": {arm: Alternating}
        The same, without SWAN's factor: {arm: No factor}
        The same, without Canon: {arm: No Canon}
        The same, with a window of 32: {arm: Wider window}
      columns:
        - Loss at 1x: {<<: *loss, length: 128}
        - 64x: *loss
        - Passkey at 64x: {task: passkey}
        - Multi-key: {task: multikey}
        - Variable: {task: variable}

  docs/results/nope.md:
    Probe's error:
      all: {file: probes}
      rows: {"GPT-2, which has a table": &gpt2 {encoding: "hf:openai-community/gpt2"}}
      columns: *probed
    SmolLM3's heads:
      all: &smollm3 {file: smollm3, keys: [value], run: "hf:HuggingFaceTB/SmolLM3-3B + bfloat16"}
      rows:
        On the books: {text: books}
        On shuffled tokens: {text: shuffled}
        Untrained, on the books: {run: "hf:HuggingFaceTB/SmolLM3-3B + bfloat16 + untrained"}
      columns:
        - "NoPE, of 144: read lag": {kind: NoPE, measure: aligned heads}
        - Prefer near keys: {kind: NoPE, measure: heads that prefer near keys}
        - Mean alignment, over random: {kind: NoPE, measure: mean alignment over random}
        - "RoPE, of 432: read lag": {kind: RoPE, measure: aligned heads}
        - Prefer near keys: {kind: RoPE, measure: heads that prefer near keys}
        - Mean alignment, over random: {kind: RoPE, measure: mean alignment over random}
    Attention in large hybrids, %:
      all: {<<: *smollm3, times: 100}
      rows: {SmolLM3's NoPE layers: {kind: NoPE}, SmolLM3's RoPE layers: {kind: RoPE}}
      columns:
        - Beginning: {measure: attention on the beginning}
        - Needle: {measure: attention on the needle}
        - Context: {measure: attention on the context}
        - End: {measure: attention on the end}

  docs/results/three-streams.md:
    Seed 0 on GLUE:
      all: {file: encoders_glue, metric: score, split: dev}
      rows: {Three streams: {encoding: "streams(width=16, residual=normalised), from arm=Streams_normalised"}, RoPE: {encoding: "rope, from arm=RoPE_plain"}}
      columns:
        - CoLA, Matthews: {data: CoLA}
        - SST-2, accuracy: {data: SST-2}
        - RTE, accuracy: {data: RTE}
        - STS-B, Pearson: {by_metric: pearson}
    The table's first 512 rows:
      all: {file: public_tables, metric: cumulative variance}
      rows:
        BERT: &bert {encoding: "hf:google-bert/bert-base-uncased"}
        RoBERTa: &roberta {encoding: "hf:FacebookAI/roberta-base"}
        GPT-2: *gpt2
        BERT, untrained: &untrained_bert {<<: *bert, variant: untrained}
      columns:
        - Variance in two components: {component: 2}
        - In eight: {component: 8}
        - First component's power in the lowest five bins: {metric: low frequency, component: 1}
    Least angle between position and meaning, in degrees:
      all: {file: public_tables, angle: 1}
      rows: {BERT: *bert, RoBERTa: *roberta, GPT-2: *gpt2}
      columns: [{At the input: {layer: 0}}, {After six layers: {layer: 6}}, {After twelve: {layer: 12}}]
    R² of a ridge probe:
      all: {file: public_tables}
      rows:
        BERT: *bert
        BERT, untrained: *untrained_bert
        RoBERTa: *roberta
        RoBERTa, untrained: {<<: *roberta, variant: untrained}
      columns:
        - Position, at the input: {target: position, layer: 0}
        - After twelve layers: {target: position, layer: 12}
        - Segment, at the input: {target: segment, layer: 0}
        - After twelve: {target: segment, layer: 12}
        - Progress, at the input: {target: progress, layer: 0}
        - After six: {target: progress, layer: 6}
        - After twelve: {target: progress, layer: 12}
    R² in ModernBERT:
      all: {file: modernbert}
      rows:
        Position: {target: position}
        Segment: {target: segment}
        Progress: {target: progress}
        Segment, untrained: {target: segment, variant: untrained}
      columns:
        - At the input: {layer: 0}
        - After 4 layers: {layer: 4}
        - After 8: {layer: 8}
        - After 12: {layer: 12}
        - After 16: {layer: 16}
        - After 22: {layer: 22}

  docs/results/extension.md:
    Method:
      all: {file: extension, keys: [loss]}
      rows:
        None: {method: none}
        YaRN: {method: yarn(factor=4)}
        Self-Extend: {method: self_extend}
        ReRoPE: {method: rerope}
        Dual Chunk Attention: {method: dual_chunk}
        StreamingLLM: {method: streaming}
      columns:
        - Loss at 1x: {length: 8192}
        - 2x: {length: 16384}
        - 4x: {length: 32768}
        - LongPPL at 1x: {keys: [longppl], length: 8192}
        - 2x: {keys: [longppl], length: 16384}
        - 4x: {keys: [longppl], length: 32768}
        - Passkeys at 1x: &found {keys: [found_at_0.1, found_at_0.5, found_at_0.9], between: ", ", length: 8192}
        - 2x: {<<: *found, length: 16384}
        - 4x: {<<: *found, length: 32768}

  docs/results/conversion.md:
    Model:
      all: {keys: [loss], targets: final}
      rows:
        The original: {file: conversion/original}
        PoPE: {file: conversion/pope}
        PoPE, matched first: {file: conversion/pope_matched}
        The hybrid: {file: conversion/hybrid}
        The hybrid, matched first: {file: conversion/hybrid_matched}
        DroPE: {file: conversion/drope}
        DroPE, matched first: {file: conversion/drope_matched}
      columns: [{Loss at 256 tokens: {length: 256}}, {"At 1,024": {length: 1024}}]
