# Whole slides with one label each. A step takes 64 of a slide's tiles, and validation all of them.
#
#   dualtrain pack train.csv shards/slides --mpp 1
#   dualtrain train configs/slides.yaml
#   dualtrain predict runs/slides --input test --out predictions.csv
#   dualtrain explain runs/slides --input test --limit 2
#
# train.csv: image_id, label, beside train/. A scanner's own format, such as .ndpi, needs dualtrain[slides].

data:
  path: shards/slides
  views: {count: 64, pick: random}

task:
  metrics: [roc_auc, accuracy]

model:
  name: resnet18.a1_in1k
  view_pool: attention

augment:
  flip: horizontal
  quarter_turns: true
  brightness: 0.1
  saturation: 0.2
  hue: 0.03

train:
  image_size: 256
  batch_size: 8
  norm_batch: 2
  epochs: 15
  lr: 3e-4
  warmup_epochs: 1

run:
  dir: runs/slides
  time_limit: 8h30m
