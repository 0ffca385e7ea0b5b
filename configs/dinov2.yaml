# A large DINOv2 at 1022 px on one 16 GB GPU. Only low-rank updates and the head are trained.
#
#   dualtrain pack labels.csv shards/mine --size 1024
#   dualtrain train configs/dinov2.yaml
#   dualtrain predict runs/dinov2 --input new-images --out predictions.csv
#
# labels.csv: a column that names the files, and `label`.

data:
  path: shards/mine

task:
  metrics: [balanced_accuracy, accuracy, mcc]

model:
  name: vit_large_patch14_reg4_dinov2.lvd142m
  lora: {rank: 16, layers: [blocks.*.attn]}

augment:
  crop_scale: [0.5, 1.0]
  flip: horizontal
  policy: trivial

train:
  image_size: 1022  # A multiple of its patch of 14 px.
  batch_size: 32
  epochs: 5
  lr: 5e-4
  lr_scale: {head: 4}
  warmup_epochs: 0.5
  clip_grad: 1

run:
  dir: runs/dinov2
  time_limit: 8h30m
