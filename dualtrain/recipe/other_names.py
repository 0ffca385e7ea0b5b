"""What timm's train.py, Lightning and transformers call the recipe's keys."""

import difflib
from collections.abc import Iterable

_NAMES = {
    "data.path": "data_dir dataset data_path root train_dir dataset_name",
    "data.label": "target target_key label_column label_column_name label_names labels",
    "data.validation": "val_split valid_split val eval_dataset validation_split train_val_split test_size",
    "data.validation.folds": "n_folds num_folds n_splits kfold k",
    "data.validation.group": "groups group_by",
    "data.fraction": "limit_train_batches max_train_samples train_num_samples subset",
    "data.where": "filter query",
    "task.kind": "type problem_type",
    "task.loss": "criterion loss_fn bce_loss",
    "task.metrics": "monitor eval_metric metric metric_for_best_model",
    "task.class_weights": "pos_weight class_weight bce_pos_weight",
    "model.name": "arch architecture backbone model_name model_name_or_path encoder",
    "model.args": "model_kwargs kwargs init_args",
    "model.init_from": "initial_checkpoint checkpoint_path pretrained_path weights checkpoint",
    "model.dropout": "drop drop_rate classifier_dropout",
    "model.drop_path": "drop_path_rate stochastic_depth",
    "model.pool": "gp global_pool",
    "augment": "aug augmentation augmentations transforms",
    "augment.flip": "hflip vflip horizontal_flip vertical_flip",
    "augment.crop_scale": "scale random_resized_crop",
    "augment.rotate": "rotation degrees",
    "augment.brightness": "color_jitter",
    "augment.policy": "aa auto_augment randaugment rand_augment trivial_augment trivialaugment",
    "augment.erase_boxes": "recount",
    "augment.blur": "gaussian_blur gaussian_blur_prob",
    "augment.noise": "gaussian_noise gauss_noise",
    "augment.transforms": "albumentations",
    "data.weight": "sample_weight sample_weights",
    "train.lr_scale": "head_lr backbone_lr",
    "augment.erase": "reprob random_erasing cutout",
    "augment.mixup": "mixup_alpha",
    "augment.cutmix": "cutmix_alpha",
    "augment.mix_chance": "mixup_prob",
    "train": "trainer training training_args",
    "train.lr": "learning_rate base_lr lr_base max_lr init_lr",
    "train.epochs": "max_epochs num_epochs n_epochs num_train_epochs",
    "train.batch_size": "bs batch train_batch_size global_batch_size",
    "train.image_size": "img_size input_size size resolution imgsz",
    "train.norm_batch": "sync_bn sync_batchnorm",
    "train.optimizer": "opt optim",
    "train.optimizer_args": "opt_kwargs optim_args momentum betas opt_betas opt_eps eps "
    "adam_beta1 adam_beta2 adam_epsilon",
    "train.weight_decay": "wd",
    "train.schedule": "sched scheduler lr_scheduler lr_scheduler_type",
    "train.step_at": "milestones decay_milestones decay_epochs step_size",
    "train.step_factor": "decay_rate lr_decay gamma lr_gamma",
    "train.warmup_epochs": "warmup warmup_steps warmup_ratio num_warmup_steps",
    "train.clip_grad": "gradient_clip_val max_grad_norm grad_clip clip_grad_norm",
    "train.label_smoothing": "smoothing label_smoothing_factor",
    "train.ema": "model_ema model_ema_decay ema_decay",
    "train.patience": "early_stopping early_stopping_patience",
    "train.final_weights": "load_best_model_at_end",
    "train.freeze": "freeze_backbone frozen_layers",
    "hardware.backend": "device accelerator",
    "hardware.replicas": "devices gpus num_gpus num_processes",
    "hardware.precision": "amp amp_dtype fp16 bf16 mixed_precision dtype",
    "hardware.micro_batch": "per_device_train_batch_size grad_accum_steps accumulate_grad_batches "
    "gradient_accumulation_steps accumulation",
    "hardware.workers": "num_workers dataloader_num_workers",
    "hardware.memory": "grad_checkpointing gradient_checkpointing",
    "hardware.compile": "torchcompile torch_compile",
    "hardware.autotune": "benchmark",
    "run.dir": "output output_dir out default_root_dir save_dir experiment",
    "run.seed": "random_state seed_everything",
    "run.time_limit": "max_time",
    "run.stop_at_step": "max_steps",
    "run.resume_from": "resume ckpt_path resume_from_checkpoint",
    "run.checkpoint_every": "save_steps save_strategy recovery_interval",
    "run.keep_checkpoints": "checkpoint_hist save_total_limit save_top_k",
    "run.log_every": "log_interval logging_steps log_every_n_steps",
    "run.trackers": "report_to logger log_wandb",
}
_KEYS = {name: key for key, names in _NAMES.items() for name in names.split()}


def meant_key(key: str, known: Iterable[str]) -> str | None:
    """The key that an unknown one stands for: in another place, under another trainer's name, or misspelt."""
    section, _, name = key[:200].casefold().replace("-", "_").rpartition(".")
    ordered = sorted(known, key=lambda other: other.rpartition(".")[0] != section)
    own = {other.rpartition(".")[2]: other for other in reversed(ordered)}
    meanings = {other: meant for other, meant in _KEYS.items() if meant in ordered} | own
    # Other trainers have many names that differ by little, such as min_lr and init_lr.
    nearest = difflib.get_close_matches(name, meanings, 1, 0.88) or difflib.get_close_matches(name, own, 1, 0.75)
    return meanings[nearest[0]] if nearest else None
