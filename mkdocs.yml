site_name: jaxopt_lite
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]

strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]

nav:
  - index.md
  - Guide:
      - solving.md
      - stopping.md
      - stepping.md
      - recipes.md
      - terms.md
      - constraints.md
      - roots.md
      - derivatives.md
      - mirror.md
      - stochastic.md
      - devices.md
      - theory.md
      - plots.md
      - migrating.md
  - Models:
      - risk.md
      - svm.md
      - estimators.md
  - The project:
      - benchmarks.md
      - architecture.md
  - Reference:
      - reference/solving.md
      - reference/solvers.md
      - reference/terms.md
      - reference/models.md
      - reference/tools.md
