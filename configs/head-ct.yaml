# Head CT with a label for each slice. Three windows are the channels, and a step takes 24 of a scan's slices.
#
#   dualtrain pack train.csv shards/heads --series --windows brain,subdural,bone --bits 8
#   dualtrain train configs/head-ct.yaml
#   dualtrain predict runs/heads --input test --out predictions.csv
#
# train.csv has a row for each DICOM file in train/: image, patient_id, and that slice's label bleed (0 or 1).
# `pack` adds the column series. test/ holds DICOM files, in any folders. `predict` writes a row for each
# scan, and into predictions.images.csv one for each slice.

data:
  path: shards/heads
  label: bleed
  image_label: bleed  # A scan bleeds if any slice does. If only the scans have labels, remove this line.
  views: {by: series, count: 24, pick: random}  # Validation and predict take all slices.
  validation: {folds: 5, fold: 0, group: patient_id}

task:
  kind: binary

model:
  name: resnet18.a1_in1k
  view_pool: transformer  # It is told each slice's position.

augment:
  crop_scale: [0.8, 1.0]
  flip: horizontal
  rotate: 15

train:
  image_size: 512
  batch_size: 8
  norm_batch: 2
  epochs: 8
  lr: 5e-4
  warmup_epochs: 1

run:
  dir: runs/heads
  time_limit: 8h30m
