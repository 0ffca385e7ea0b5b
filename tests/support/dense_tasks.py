"""Small recipes for segmentation and for the tasks in examples/."""

import dualtrain
from tests.support.masks import mask_recipe, pack_scenes
from tests.support.own_tasks import own_recipe, pack_pictures

SHORT = {"train.optimizer": "sgd", "train.batch_size": 16, "train.norm_batch": 16}
OWN = {"train.optimizer": "sgd", "train.batch_size": 16, "train.norm_batch": 4, "train.image_size": 32}
EXAMPLES = ("boxes", "distillation", "pretraining")


def dense_recipes(folder):
    """By name. Their shards and runs go into `folder`."""
    scenes, pictures = pack_scenes(folder / "scenes"), pack_pictures(folder / "pictures")
    tiny = {"model.name": "tiny_norm_net"}
    teacher = dualtrain.train(own_recipe("multiclass", pictures, folder / "teacher", tiny)).dir
    of_masks = {"unet": SHORT, "fpn": SHORT | {"model.decoder": "fpn", "data.fit": "pad", "augment.rotate": 20}}
    own = {
        "boxes": {
            "data.label": "boxes",
            "task.args.width": 8,
            "augment": {"flip": "both", "rotate": 10, "crop_scale": [0.7, 1]},
        },
        "distillation": tiny | {"task.args.teacher": str(teacher), "model.init_from": str(teacher), "augment.mixup": 1},
        "pretraining": {"task.args.square": 8},
    }
    found = {name: mask_recipe(scenes, folder / name, keys) for name, keys in of_masks.items()}
    found |= {name: own_recipe(name, pictures, folder / name, OWN | keys) for name, keys in own.items()}
    return {name: dualtrain.load_recipe(each.model_dump(mode="json")) for name, each in found.items()}
