# Whole slides with one label each. A frozen backbone sees each tile once, and every step takes all of a slide's tiles.
#
#   dualtrain pack train.csv shards/slides --mpp 1
#   dualtrain train configs/slides.yaml
#   dualtrain predict runs/slides --input test --out predictions.csv
#   dualtrain explain runs/slides --input test --limit 2
#
# train.csv: image_id, label, beside train/. A scanner's own format, such as .ndpi, needs dualtrain[slides].

data:
  path: shards/slides
  views: {pick: all}
  validation: {folds: 5, fold: all}

task:
  metrics: [roc_auc, accuracy]

model:
  name: convnext_tiny.fb_in22k_ft_in1k  # One that was trained on slides does better. Name it as hf-hub:OWNER/NAME.
  view_pool: gated_attention
  dropout: 0.1

train:
  freeze: backbone
  image_size: 256
  batch_size: 8
  epochs: 20
  lr: 1e-3

run:
  dir: runs/slides
  time_limit: 8h30m
