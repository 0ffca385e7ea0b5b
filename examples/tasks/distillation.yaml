# A small student of a finished run, or of all folds of one. The student keeps its teacher's split.
#
#   dualtrain train examples/tasks/distillation.yaml --plugin examples/tasks/distillation.py

data:
  path: shards/train

task:
  kind: distillation
  args: {teacher: runs/starter}

model:
  name: mobilenetv3_small_100.lamb_in1k

augment:  # The teacher labels each altered image anew, so a student gains from more augmentation.
  flip: horizontal
  crop_scale: [0.5, 1]
  mixup: 1

train:
  epochs: 20

run:
  dir: runs/student
