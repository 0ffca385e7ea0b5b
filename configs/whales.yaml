# Which of 15,000 individuals, or a new one, scored by MAP@5. It is sized for 8 TPU cores: launch/tpu.sh takes the
# place of `dualtrain train` there.
#
#   dualtrain pack train.csv shards/whales --size 1024
#   dualtrain train configs/whales.yaml
#   dualtrain predict runs/whales --input test_images --gallery shards/whales --like sample_submission.csv --out submission.csv
#
# train.csv: image, species, individual_id, beside train_images/.

data:
  path: shards/whales
  label: individual_id
  fit: stretch
  validation: {folds: 5, fold: 0}

task:
  kind: retrieval
  new_label: new_individual
  auxiliary: [{label: species, weight: 0.5}]

model:
  name: tf_efficientnet_b7.ns_jft_in1k
  drop_path: 0.2
  pool: gem
  embedding: 512
  arcface: {scale: 30, margin: [0.05, 0.5], subcenters: 2}

augment:
  crop_scale: [0.8, 1.0]
  flip: horizontal
  rotate: 10
  brightness: 0.1
  contrast: 0.2
  saturation: 0.3

train:
  image_size: 768
  batch_size: 128
  norm_batch: 16
  epochs: 20
  lr: 6e-4
  warmup_epochs: 2
  clip_grad: 10

run:
  dir: runs/whales
  time_limit: 8h30m
