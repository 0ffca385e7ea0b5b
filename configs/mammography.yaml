# Screening mammograms: 2% positives, several images for each breast, scored by probabilistic F1.
#
#   dualtrain pack train.csv shards/mammography --image-column '{patient_id}/{image_id}.dcm' --size 1024 --roi-foreground --mirror left
#   dualtrain train configs/mammography.yaml
#   dualtrain predict runs/mammography --input test.csv --image-column '{patient_id}/{image_id}.dcm' --flips horizontal --threshold saved --like sample_submission.csv --out submission.csv
#
# train.csv: patient_id, image_id, laterality, cancer (0 or 1), density (may be blank), beside train_images/.
# test.csv: patient_id, image_id, laterality, prediction_id, beside test_images/.

data:
  path: shards/mammography
  label: cancer
  validation: {folds: 4, fold: all, group: patient_id}

task:
  kind: binary
  auxiliary: [{label: density, weight: 0.1}]
  metrics: [f1, pf1, roc_auc]          # f1 is the probabilistic F1 of predictions cut at a tuned threshold.
  pool_by: [patient_id, laterality]

model:
  name: efficientnet_b2.ra_in1k
  dropout: 0.3
  drop_path: 0.2

augment:
  crop_scale: [0.8, 1.0]
  flip: both
  rotate: 15
  brightness: 0.15
  contrast: 0.15
  erase: 0.25

train:
  image_size: 1024
  batch_size: 32
  norm_batch: 8
  epochs: 5
  lr: 3e-4
  warmup_epochs: 0.5
  clip_grad: 5
  balance: 0.5                         # Takes 2% of positives to 12% of an epoch.
  ema: 0.999
  final_weights: best

run:
  dir: runs/mammography
  time_limit: 8h30m
