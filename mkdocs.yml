site_name: Draftlane
site_description: Speculative decoding as services, with the same tokens as plain decoding
site_dir: build/site
strict: true

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - tutorial.md
      - vllm.md
      - performance.md
      - glossary.md
  - Guides:
      - drafters.md
      - heads.md
      - learning.md
      - pricing.md
      - load-test.md
      - kubernetes.md
      - operations.md
      - security.md
      - gpu.md
      - tensor-parallel.md
      - quantization.md
      - adapters.md
      - training.md
      - agents.md
      - tools.md
      - prefixes.md
      - decide.md
      - batches.md
  - Reference:
      - api.md
      - python-api.md
      - services.md
      - models.md
      - formats.md
      - probes.md
      - compare.md
  - Internals:
      - architecture.md
      - exactness.md
      - pricing-internals.md
