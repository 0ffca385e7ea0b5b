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
  # The data's own split is used. Without one, a fifth is held out, with each patient and each copy on one side.
  # To choose it yourself, add `validation: {column: split, value: val}` or `validation: {folds: 5, fold: all}`.

model:
  name: convnext_tiny.fb_in22k_ft_in1k  # Any timm model, such as efficientnet_b2.ra_in1k.
  pretrained: true           # Downloaded on first use.

augment:
  flip: none                 # `horizontal` if a mirror image has the same label, `both` if there is no up either.

train:
  epochs: 10                 # You can raise it later, and the run goes on.
  # The image size, the batch and the learning rates are chosen for the data and the model, and printed.

run:
  dir: runs/mine             # The same command again resumes it. Give each experiment its own.
  time_limit: null           # Such as 8h30m: saves and stops in time.
