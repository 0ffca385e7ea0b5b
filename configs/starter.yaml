# Classify your own images. labels.csv has a column that names the files, and one that holds the class.
#
#   dualtrain pack labels.csv shards/mine --size 640
#   dualtrain train configs/starter.yaml
#   dualtrain predict runs/mine --input new-images/ --out predictions.csv
#
# Any key can be set on the command line, as in train.epochs=3. docs/recipe.md lists them all.

data:
  path: shards/mine
  label: label               # The column that holds the class.
  fit: pad                   # Keeps the whole image. Or crop, stretch.
  # The data's own split is used. Without one, a fifth is held out, with each patient and each copy on one side.
  # To choose it yourself, add `validation: {column: split, value: val}` or `validation: {folds: 5, fold: all}`.

model:
  name: resnet18.a1_in1k     # Any timm model, such as efficientnet_b2.ra_in1k.
  pretrained: true           # Downloaded on first use.

augment:
  crop_scale: [0.6, 1.0]
  flip: horizontal           # `both` where there is no up, `none` where left and right differ.

train:
  image_size: 512            # Pack a little larger than this, so that crops keep their detail.
  batch_size: 32             # Over all devices. It is accumulated where it does not fit at once.
  epochs: 10
  optimizer: adamw
  lr: 2e-3                   # Suits this model. Most others want less, such as 3e-4.
  weight_decay: 0.05
  warmup_epochs: 1
  label_smoothing: 0.1

run:
  dir: runs/mine             # The same command again resumes it. Give each experiment its own.
  time_limit: null           # Such as 8h30m: saves and stops in time.
