site_name: pe_jax
site_dir: build/docs
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  keys.toml
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
markdown_extensions: [tables, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py:FencedExamples, docs/hooks.py:Exports]
            docstring_options: {warn_missing_types: false}
            filters: public
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - guides/comparing.md
  - guides/idea-to-release.md
  - Guides:
      - guides/attention.md
      - guides/flax.md
      - guides/other-models.md
      - guides/adding-an-encoding.md
      - guides/seeing-an-encoding.md
      - guides/python.md
      - guides/training.md
      - guides/scaling.md
      - guides/data.md
      - guides/tasks.md
      - guides/evaluation.md
      - guides/reports.md
      - guides/analyses.md
      - guides/hybrids.md
      - guides/long-context.md
      - guides/data-dependent.md
      - guides/axes.md
      - guides/images.md
      - guides/public-models.md
      - guides/fine-tuning.md
      - guides/export.md
      - guides/generation.md
      - guides/encoders.md
      - guides/sipe.md
      - guides/penorm.md
      - guides/translation.md
  - Reference:
      - reference/api.md
      - reference/config.md
      - reference/presets.md
      - reference/limits.md
      - reference/encodings.md
      - reference/mixers.md
      - reference/methods.md
      - reference/hooks.md
      - reference/attention.md
      - reference/flax.md
      - reference/long-context.md
      - reference/public-models.md
      - reference/fine-tuning.md
      - reference/export.md
      - reference/generation.md
      - reference/runs.md
      - reference/hosts.md
      - reference/python.md
      - reference/corpora.md
      - reference/tasks.md
      - reference/evaluations.md
      - reference/analyses.md
      - reference/reports.md
      - reference/tpu.md
      - reference/gpu.md
      - reference/step.md
      - reference/formats.md
      - reference/architecture.md
  - Results:
      - results/quickstart.md
      - results/league.md
      - results/pope.md
      - results/nope.md
      - results/three-streams.md
      - results/sipe-results.md
      - results/penorm-results.md
      - results/axes-results.md
      - results/flip-flop.md
      - results/extension.md
      - results/conversion.md
      - speed.md
