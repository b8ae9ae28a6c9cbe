site_name: zfx
site_description: A compiler for sharded training in PyTorch
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py*"
theme:
  name: readthedocs
  highlightjs: true
  hljs_languages: [diff, json]
extra_css: [site.css]
markdown_extensions:
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - quickstart.md
  - concepts.md
  - benchmarks.md
  - Guides:
      - guides/training.md
      - guides/memory.md
      - guides/quantization.md
      - guides/parallelism.md
      - guides/model-parallelism.md
      - guides/pipelines.md
      - guides/checkpoints.md
      - guides/frameworks.md
      - guides/migrating.md
      - guides/launching.md
      - guides/planning.md
      - guides/models.md
      - guides/weights.md
      - guides/troubleshooting.md
  - Reference:
      - reference/python.md
      - reference/options.md
      - reference/commands.md
      - reference/pytorch.md
      - reference/deepspeed-keys.md
      - reference/deepspeed-api.md
      - reference/checkpoint-format.md
  - Internals:
      - internals/architecture.md
      - internals/passes.md
      - internals/gpu.md
      - internals/kernels.md
      - internals/contributing.md
