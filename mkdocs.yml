site_name: mindspeed_ops
site_description: Fused operators for training large models on Huawei Ascend NPUs
site_dir: build/site
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, mindspeed_ops]

# docs/hooks.py makes index.md, changelog.md, contributing.md, reference/ and source/.
nav:
  - Home: index.md
  - Using it:
      - building.md
      - trainers.md
      - transformers.md
      - mindspeed.md
      - context-parallel.md
      - troubleshooting.md
      - changelog.md
  - Operators:
      - Common rules: operators.md
      - ops/attention.md
      - ops/sparse_attention.md
      - ops/linear_attention.md
      - ops/gemm.md
      - ops/moe.md
      - ops/loss.md
      - ops/norm.md
      - ops/rotary.md
      - ops/activation.md
      - ops/mhc.md
  - API reference:
      - reference/integrations.md
      - reference/attention.md
      - reference/sparse_attention.md
      - reference/linear_attention.md
      - reference/gemm.md
      - reference/moe.md
      - reference/loss.md
      - reference/norm.md
      - reference/rotary.md
      - reference/activation.md
      - reference/mhc.md
      - reference/distributed.md
      - reference/helpers.md
      - reference/sim.md
  - Speed and status:
      - benchmarks.md
      - npu.md
  - Development:
      - contributing.md
      - architecture.md
      - adding-an-operator.md
      - simulator.md
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The sources are only read, so the site needs neither torch nor a built wheel.
            allow_inspection: false
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false}
            # CPContext.admit serves only the operators.
            filters: ["!^_", "!^admit$"]
            line_length: 88
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
