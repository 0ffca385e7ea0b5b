"""Overrides for `table_shards` that together use every task, head, loss and augmentation."""

AUXILIARY = [{"label": "sparse"}, {"label": "age", "kind": "regression"}, {"label": "is_warm", "kind": "binary"}]
TASKS = {
    "soft": {
        "data.label": ["soft_blue", "soft_green", "soft_red"],
        "task": {"loss": "focal", "class_weights": "balanced", "auxiliary": AUXILIARY},
        "augment": {"quarter_turns": True, "rotate": 20, "shear": 5, "zoom": 0.1, "shift": 0.05},
    },
    "inputs": {
        "data.label": "secret",
        "data.inputs": ["age", "side"],
        "task": {"kind": "binary", "loss": "focal", "class_weights": {"yes": 2}, "pool_by": ["patient", "secret"]},
        "augment": {"mixup": 0.4, "cutmix": 1, "erase": 0.5},
        "model.view_pool": "mean",
    },
    "multilabel": {
        "data.label": "tags",
        "task.kind": "multilabel",
        "augment": {"brightness": 0.1, "contrast": 0.1, "saturation": 0.1, "hue": 0.02},
        "train.balance": 1,
        "train.schedule": "one_cycle",
        "train.random_freeze": {"share": 0.3, "per": "step", "unit": "weight"},
    },
    "regression": {
        "data.label": "amount",
        "task": {"kind": "regression", "loss": "huber", "metrics": ["rmse"]},
        "train.random_freeze": {"share": 0.3, "per": "step"},
        "train.schedule": "one_cycle",
        "train.optimizer": "adamw",
        "train.lr": 0.03,
    },
    "targets": {
        "data.label": ["label", "sparse", "is_warm"],
        "data.blank_labels": "ignore",
        "data.weight": "soft_red",
        "task": {"kind": "multitarget", "class_weights": "balanced", "metrics": ["accuracy", "roc_auc"]},
        "train.label_smoothing": 0.1,
        "train.lr_scale": {"backbone": 0.5},
    },
    "retrieval": {
        "task.kind": "retrieval",
        "model.pool": "gem",
        "model.embedding": 8,
        "model.arcface": {"scale": 4, "margin": [0.1, 0.3], "subcenters": 2},
        "train.ema": 0.9,
        "train.norm_batch": 8,
    },
}
EFFECTS = {"gamma": 0.5, "blur": 0.5, "sharpen": 0.5, "noise": 0.5, "elastic": 0.5, "elastic_shift": 0.05}
EFFECTS |= {"policy": "rand", "erase": 0.5, "erase_boxes": 3}
STAGED = {
    "train.final_weights": "best",
    "stages": [{"epochs": 1, "image_size": 8, "freeze": "backbone"}, {"epochs": 1}],
}
