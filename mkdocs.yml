site_name: peat-lightning
strict: true
use_directory_urls: false # so that the built site opens from a folder

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [griffe_sphinx] # it reads the `#:` comments on attributes
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Checks:
      - preflight.md
      - checking-kernels.md
      - checking-models.md
      - checking-training.md
      - resuming.md
      - baselines.md
      - my-check-failed.md
      - commands.md
      - ci.md
  - Training runs:
      - guard.md
      - faults.md
      - tensorboard.md
      - recording.md
      - campaigns.md
      - trainers.md
      - recipes.md
  - Reference:
      - glossary.md
      - api.md
      - budgets.md
      - recording-format.md
      - figures.md
      - contributing.md
