site_name: dualtrain
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
hooks: [release/manual_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorials:
      - From photos to predictions: tutorial.md
      - From masks to masks: tutorial-masks.md
      - Install: install.md
      - Move over from timm's train.py: timm.md
  - How-to guides:
      - Pack images into shards: data.md
      - Cut out regions and patches: regions.md
      - Use channels, slices and slides: instruments.md
      - Predict each slice of a CT series: scans.md
      - Read TFRecords, tars and buckets: sources.md
      - Split for validation: validation.md
      - Choose a task and its metrics: tasks.md
      - Take the defaults, or give it hours: defaults.md
      - Segment images: segmentation.md
      - Set the batch, learning rate and stages: training.md
      - Augment: augmenting.md
      - Start from pretrained weights: weights.md
      - Train a head on cached features: features.md
      - Stop and resume: resuming.md
      - Speed up a GPU: speed.md
      - Use several GPUs and Slurm: clusters.md
      - Train on a TPU: tpu.md
      - Compare and blend runs: comparing.md
      - Pseudo-label and average weights: improving.md
      - Predict: predicting.md
      - Draw heat maps: explaining.md
      - Deploy: deploying.md
      - Call it from Python: python.md
      - Write a plugin: plugins.md
      - Write your own task: own-task.md
      - Use it in your own loop: own-loop.md
  - Reference:
      - Recipe keys: recipe.md
      - Python: api.md
      - The run folder: runs.md
      - Your files and secrets: outputs.md
      - Stored formats: formats.md
      - Glossary: glossary.md
      - Changelog: CHANGELOG.md
  - Explanation:
      - How a recipe is fitted into memory: memory.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md
