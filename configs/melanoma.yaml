# Skin lesions, with age, sex and site beside the image, scored by ROC AUC.
#
#   dualtrain pack train.csv shards/melanoma --size 768
#   dualtrain train configs/melanoma.yaml
#   dualtrain predict runs/melanoma --input test.csv --flips both --like sample_submission.csv --out submission.csv
#
# train.csv: image_name, patient_id, sex, age_approx, anatom_site_general_challenge, diagnosis, target (0 or 1),
# beside train/. Sex, age and site may be blank. test.csv lacks the last two columns, and lies beside test/.

data:
  path: shards/melanoma
  label: target
  inputs: [sex, age_approx, anatom_site_general_challenge]
  fit: crop
  validation: {folds: 5, fold: all, group: patient_id}

task:
  kind: binary
  loss: focal
  auxiliary: [{label: diagnosis, weight: 0.5}]
  metrics: [roc_auc, average_precision]

model:
  name: tf_efficientnet_b4.ns_jft_in1k
  dropout: 0.3
  drop_path: 0.2

augment:
  crop_scale: [0.6, 1.0]
  flip: horizontal
  quarter_turns: true
  brightness: 0.2
  contrast: 0.2
  saturation: 0.2
  hue: 0.03
  erase: 0.5

train:
  image_size: 512
  batch_size: 32
  epochs: 10
  lr: 3e-4
  warmup_epochs: 1
  patience: 3
  final_weights: best

run:
  dir: runs/melanoma
  time_limit: 8h30m
