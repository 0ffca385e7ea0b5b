# Cells in four stains, each a file of its own, with several labels an image, as in the Human Protein Atlas.
#
#   dualtrain pack train.csv shards/cells --image-column '{Id}_{channel}.png' --channels red,green,blue,yellow --size 1024
#   dualtrain train configs/microscope.yaml
#   dualtrain predict runs/cells --input sample_submission.csv --images test --like sample_submission.csv --out submission.csv
#
# train.csv: Id, Target (labels between spaces), beside train/. sample_submission.csv: Id, Predicted, beside test/.

data:
  path: shards/cells
  label: Target

task:
  kind: multilabel
  loss: focal
  metrics: [f1, roc_auc]

model:
  name: efficientnet_b2.ra_in1k  # Its first layer is widened to four channels.

augment:
  crop_scale: [0.6, 1.0]
  flip: horizontal
  quarter_turns: true
  brightness: 0.2
  gamma: 0.3

train:
  image_size: 1024
  batch_size: 32
  epochs: 12
  lr: 1e-3
  warmup_epochs: 1
  balance: 0.5

run:
  dir: runs/cells
  time_limit: 8h30m
