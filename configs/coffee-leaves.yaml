# Segmentation: a leaf and its lesions in photos of 2048x1024 px, on tiles at full resolution.
#
#   dualtrain pack leaves/images shards/coffee-leaves --masks leaves/masks --mask-classes '#000000=background,#00b000=leaf,#ff0000=lesion'
#   dualtrain train configs/coffee-leaves.yaml
#   dualtrain predict runs/coffee-leaves --input new-leaves --out found --flips both
#
# leaves/masks has a PNG for each photo, under its name. It needs the extra: pip install 'dualtrain[segmentation]'

data:
  path: shards/coffee-leaves
  fit: tile

task:
  kind: segmentation
  metrics: [dice, set_dice]

model:
  name: convnext_tiny.fb_in22k_ft_in1k
  decoder: unet

augment:  # A leaf has no left and no up. Its colours are what tell a lesion, so they change only a little.
  flip: both
  quarter_turns: true
  brightness: 0.1
  contrast: 0.1

train:
  image_size: 512
  epochs: 10

run:
  dir: runs/coffee-leaves
