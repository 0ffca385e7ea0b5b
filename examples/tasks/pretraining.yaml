# Masked-image pretraining on shards without labels. Then start any run of the same model from its weights.
#
#   dualtrain train examples/tasks/pretraining.yaml --plugin examples/tasks/pretraining.py
#   dualtrain train recipe.yaml model.name=resnet18.a1_in1k model.init_from=runs/pretrained

data:
  path: shards/unlabelled

task:
  kind: pretraining
  args: {square: 32, hidden_share: 0.6}

model:
  name: resnet18.a1_in1k
  pretrained: true  # `false` to learn from your images alone.

augment:
  flip: horizontal
  crop_scale: [0.5, 1]

train:
  epochs: 20

run:
  dir: runs/pretrained
