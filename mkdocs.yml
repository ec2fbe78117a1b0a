site_name: emapytree
site_description: An exponential moving average of any nested structure of tensors
strict: true
validation:
  anchors: warn
  omitted_files: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Guide:
      - index.md
      - decay.md
      - trainers.md
      - recipes.md
      - limits.md
  - Topics:
      - large-models.md
      - jax.md
      - posthoc.md
      - checkpoint-files.md
      - migration.md
      - trees.md
  - Reference:
      - api.md
      - formats.md
      - performance.md
      - support.md
      - architecture.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^on_(?!change|nonfinite)"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
