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
  - Using:
      - Differentiating: differentiating.md
      - Backends: backends.md
      - Prepared functions: prepare.md
      - Loops and branches: loops.md
      - overdub: overdub.md
      - Deploying: deploying.md
      - Transformations: transformations.md
  - Rules:
      - Writing a rule: rule-authors.md
      - Wrapping compiled code: compiled-code.md
      - Rules in full: rules.md
      - Ready-made rules: ready-made.md
      - Checking: checking.md
      - Warnings: warnings.md
      - Shipping rules: package-authors.md
      - Bridges: bridges.md
  - Look-up:
      - Reference: reference.md
      - NumPy coverage: coverage.md
      - SciPy coverage: scipy.md
      - Awkward points: awkward-points.md
      - Known limits: limits.md
      - Performance: performance.md
  - Internals: internals.md
