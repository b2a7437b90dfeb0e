site_name: gradrules
site_description: Automatic differentiation for NumPy, built around rules that you write once.
strict: true
use_directory_urls: false # so that site/index.html can be read without a server
theme:
  name: mkdocs
  highlightjs: false # it would be fetched from another site
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Your model:
      - Differentiating: differentiating.md
      - "Unmodified code: overdub": overdub.md
      - SciPy: scipy.md
      - "Making it fast: prepare": prepare.md
      - Loops and branches: loops.md
      - Notebooks and the prompt: notebooks.md
      - Backends and sparsity: backends.md
      - Kinks, NaN and factorisations: awkward-points.md
      - Bridges: bridges.md
      - Exporting C and running in parallel: deploying.md
      - Your own transformations: transformations.md
  - Your routine:
      - Writing a rule: rule-authors.md
      - Wrapping compiled code: compiled-code.md
      - Ready-made rules: ready-made.md
      - Checking derivatives: checking.md
  - Your package: package-authors.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - Public names: reference.md
      - Rules in full: rules.md
      - When warnings are given: warnings.md
      - NumPy coverage: coverage.md
      - Performance: performance.md
  - Limits: limits.md
  - Internals: internals.md
