# `make docs` builds the site into site/. Any warning fails it.
site_name: truestep
site_description: A trainer for Hugging Face models that takes the same step however the batch is split.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/building/hooks.py]
watch: [README.md, CONTRIBUTING.md]
exclude_docs: |
  /building/
  /generate.py
  __pycache__/

theme:
  name: material
  font: false
  icon:
    logo: material/stairs
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light }
extra_css: [site.css]
extra:
  generator: false
  polyfills: [assets/iframe-worker.js]  # written by the hooks; under this name, `offline` does not fetch its own

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"/]+'
  - offline

markdown_extensions:
  - attr_list
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # the anchors of a git host

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/spreadsheet.md
      - tutorials/preferences.md
      - tutorials/preferences.ipynb.md
      - tutorials/rewards.md
  - Methods:
      - sft.md
      - preferences.md
      - kto.md
      - reward.md
      - distillation.md
      - grpo.md
      - reward-functions.md
      - trainer.md
  - Data:
      - data.md
      - data-files.md
      - chat-templates.md
      - prompts.md
      - images.md
  - Before and after training:
      - planning.md
      - tracking.md
      - comparing.md
      - serving.md
      - evaluation.md
      - search.md
  - Running at scale:
      - running.md
      - adapters.md
      - checkpoints.md
      - scaling.md
  - Going further:
      - differences.md
      - own-loss.md
      - subclasses.md
      - exactness.md
      - sampling.md
      - hybrids.md
  - Reference:
      - commands.md
      - settings.md
      - Python API:
          - Overview: api.md
          - api/trainers.md
          - api/methods.md
          - api/configs.md
          - api/losses.md
          - api/rewards.md
          - api/scripts.md
          - api/errors.md
      - benchmarks.md
      - architecture.md
      - contributing.md
