# A detector. The table's column `boxes` holds JSON such as [[x0, y0, x1, y1, "rbc"], ...], in the pixels of the
# original image. A blank cell or [] is an image without a box.
#
#   dualtrain pack boxes.csv shards/boxes
#   dualtrain train examples/tasks/boxes.yaml --plugin examples/tasks/boxes.py
#   dualtrain predict runs/boxes --plugin examples/tasks/boxes.py --input new-images --out found.csv

data:
  path: shards/boxes
  label: boxes

task:
  kind: boxes
  args: {stride: 8}

model:
  name: resnet18.a1_in1k  # Any timm model that gives feature maps.

augment:
  flip: horizontal  # `both` if there is no up, as under a microscope. `none` if left and right are classes.
  brightness: 0.1
  contrast: 0.1

train:
  epochs: 20

run:
  dir: runs/boxes
