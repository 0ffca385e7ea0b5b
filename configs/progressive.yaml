# Small images first, where an epoch is cheap, and full size only at the end. The first epoch trains the head alone.
#
#   dualtrain pack labels.csv shards/mine --size 640
#   dualtrain train configs/progressive.yaml
#   dualtrain predict runs/progressive --input new-images --out predictions.csv
#
# labels.csv: a column that names the files, and label.

data:
  path: shards/mine
  label: label

model:
  name: resnet50.a1_in1k

augment:
  crop_scale: [0.6, 1.0]
  flip: horizontal

train:
  batch_size: 32
  lr: 1e-3
  weight_decay: 0.05
  warmup_epochs: 1
  label_smoothing: 0.1

stages:
  - {epochs: 1, image_size: 96, freeze: backbone, lr: 1e-2}
  - {epochs: 3, image_size: 96}
  - {epochs: 3, image_size: 256}
  - {epochs: 3, image_size: 512, augment: {crop_scale: [0.4, 1.0], mixup: 0.2}}

run:
  dir: runs/progressive
