# Several targets from one image: a garment's kind, colour and pattern. Some labels are missing.
#
#   dualtrain pack train.csv shards/garments --size 640
#   dualtrain train configs/targets.yaml
#   dualtrain predict runs/garments --input test --like sample_submission.csv --out submission.csv
#
# train.csv: image, kind, colour, pattern, and trust, which is lower for a doubtful row. The images lie in train/.
# sample_submission.csv: image, kind, colour, pattern.

data:
  path: shards/garments
  label: [kind, colour, pattern]
  blank_labels: ignore
  weight: trust

task:
  kind: multitarget
  metrics: [recall, accuracy, {name: top_k, args: {k: 2}}]

model:
  name: convnext_tiny.fb_in22k
  drop_path: 0.1

augment:
  crop_scale: [0.6, 1.0]
  flip: horizontal
  sharpen: 0.2
  erase: 0.3
  erase_boxes: 4

train:
  image_size: 512
  batch_size: 32
  epochs: 8
  lr: 1e-3
  lr_scale: {backbone: 0.1}
  label_smoothing: 0.1
  warmup_epochs: 1

run:
  dir: runs/garments
  time_limit: 8h30m
