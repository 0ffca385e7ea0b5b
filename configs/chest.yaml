# Chest films with CheXpert's labels: 1 is present, 0 absent, -1 uncertain, and a blank was not mentioned.
#
#   dualtrain pack train.csv shards/chest --size 1024
#   dualtrain train configs/chest.yaml
#   dualtrain evaluate runs/chest --input valid.csv
#
# train.csv and valid.csv: Path, patient, and a column for each finding.

data:
  path: shards/chest
  label: [Atelectasis, Cardiomegaly, Consolidation, Edema, Pleural Effusion]
  label_map:
    null: 0
    -1: null  # An uncertain finding adds no loss and no metric,
    Atelectasis: {-1: 1}  # except these two, which then count as present.
    Edema: {-1: 1}
  validation: {folds: 5, fold: 0, group: patient}

task:
  kind: multilabel
  metrics: [roc_auc, partial_auc, recall, specificity]

model:
  name: densenet121.ra_in1k

augment:
  crop_scale: [0.8, 1.0]
  rotate: 10
  gamma: 0.5
  blur: 0.2
  noise: 0.2
  elastic: 0.3

train:
  image_size: 1024
  batch_size: 32
  epochs: 3
  lr: 1e-3
  lr_scale: {backbone: 0.1}
  warmup_epochs: 0.2

run:
  dir: runs/chest
  time_limit: 8h30m
