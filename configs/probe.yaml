# No fine-tuning: the backbone only runs forward, and an SVM learns from its features.
#
#   dualtrain pack labels.csv shards/mine --size 640
#   dualtrain embed configs/probe.yaml --flips horizontal --out features.parquet
#   dualtrain embed configs/probe.yaml --flips horizontal --input new-images --out new.parquet
#   dualtrain probe configs/probe.yaml --features features.parquet --out out-of-fold.csv --test new.parquet --test-out predictions.csv
#
# labels.csv: a column that names the files, and label. For numbers, set task.kind=regression.

data:
  path: shards/mine
  label: label
  validation: {folds: 5}

model:
  name: resnet50.a1_in1k

train:
  image_size: 384
