"""The `Task` protocol: who may know a kind of task, and how declared targets move with their image and back."""

import re
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch

import dualtrain
from dualtrain.backends.protocol import Traits
from dualtrain.loading.cropping import Cropping
from dualtrain.loading.decoding import Canvas
from dualtrain.loading.draws import draw
from dualtrain.loading.loader import empty_batch
from dualtrain.recipe.augment import Augment
from dualtrain.recipe.task import TaskKind
from dualtrain.tasks.kinds import task_types
from dualtrain.tasks.micro_batch import MicroBatch
from dualtrain.transforms.augment import augmented
from dualtrain.transforms.geometry import Geometry
from dualtrain.transforms.resample import resample

MOVES = {"crop_scale": (0.7, 1), "flip": "both", "rotate": 30, "shear": 10, "shift": 0.05}
HEIGHT, WIDTH, COUNT = 60, 90, 16


def test_the_recipe_knows_the_kind_of_each_task():
    assert set(get_args(TaskKind)) == set(task_types())


def test_of_our_tasks_only_regression_is_not_cropped_by_default():
    assert [kind for kind, task in task_types().items() if not task.survives_cropping] == ["regression"]


def test_only_tasks_and_the_recipe_name_a_kind_of_task():
    root, named = Path(dualtrain.__file__).parent, re.compile(rf"""["']({"|".join(task_types())})["']""")
    files = {path.relative_to(root).as_posix() for path in root.rglob("*.py") if named.search(path.read_text("utf-8"))}
    # In these two, "segmentation" is a user's folder and a key of COCO's JSON.
    homonyms = {"packing/folders.py", "packing/masks/polygons.py"}
    assert {name.partition("/")[0] for name in files - homonyms} == {"tasks", "recipe", "migrations.py"}


def moved(size, box, fit="pad", **moves):
    """The model's inputs for an image that is white within the box, and their geometry."""
    augment, (x0, y0, x1, y1) = Augment(**moves), box
    batch = empty_batch(Canvas(1, HEIGHT, WIDTH), COUNT, lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    batch.pixels[..., y0:y1, x0:x1] = 255
    batch.sizes[:] = torch.tensor([HEIGHT, WIDTH])
    sizes = np.tile([HEIGHT, WIDTH], (COUNT, 1))
    batch.windows[:, 0] = torch.from_numpy(Cropping(size, fit, augment).augmented(sizes, 0, 0, np.arange(COUNT)))
    batch.draws[:] = torch.from_numpy(draw(augment, size, 0, 0, COUNT, 1))
    images = augmented(resample(batch, size, torch.float32), batch, augment)
    return images[:, 0], Geometry(batch, size, augment, Traits("fp32"))


def shares(*rows):
    scale = torch.tensor([WIDTH, HEIGHT] * (len(rows[0]) // 2) + [1])
    return (torch.tensor(rows) / scale).expand(COUNT, -1, -1)


@pytest.mark.parametrize(
    ("size", "moves"),
    [
        ((64, 64), MOVES | {"quarter_turns": True}),
        ((48, 80), MOVES),
        ((96, 128), {"elastic": 1, "elastic_shift": 0.05}),
        ((64, 64), {"policy": "rand", "policy_chance": 1, "elastic": 1}),
    ],
)
def test_a_point_stays_on_its_spot(size, moves):
    images, geometry = moved(size, (51, 23, 53, 25), **moves)
    images = (images - images.flatten(1).median(1).values[:, None, None]).abs()
    y, x = torch.meshgrid(*(torch.arange(side) + 0.5 for side in size), indexing="ij")
    centres = torch.stack([(images * each).sum((1, 2)) / images.sum((1, 2)) for each in (x, y)], 1)
    points = dualtrain.Points().moved(shares([52, 24, 1]), geometry)[:, 0]
    errors = (points[:, :2] - centres).norm(dim=1)
    assert centres.std(0).min() > 0.5 and points[:, 2].all()
    assert errors.median() < 0.3 if "policy" in moves else errors.max() < 0.3  # A policy may also repaint the image.


@pytest.mark.parametrize("moves", [MOVES, {"crop_scale": (0.15, 0.3), "flip": "both", "quarter_turns": True}])
def test_a_box_stays_round_what_is_left_of_its_object(moves):
    images, geometry = moved((96, 96), (30, 14, 56, 40), **moves)
    boxes = dualtrain.Boxes().moved(shares([30, 14, 56, 40, 1], [0, 0, 0, 0, -1]), geometry)
    assert (boxes[:, 1, 4] == -1).all() and (boxes[:, 0, 4] == 1).sum() > COUNT / 2
    for image, box in zip(images, boxes[:, 0], strict=True):
        if box[4] == 1:
            y, x = (image > 0.4).nonzero().T
            assert torch.allclose(box[:4], torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]).float(), atol=2)


def test_what_a_crop_leaves_out_is_dropped():
    images, geometry = moved((32, 32), (4, 20, 12, 28), "crop")
    assert not images.any()
    assert not dualtrain.Points().moved(shares([8, 24, 1]), geometry)[..., 2].any()
    assert (dualtrain.Boxes().moved(shares([4, 20, 16, 28, 0]), geometry)[..., 4] == -1).all()


def test_left_and_right_points_change_places_in_a_mirror_image():
    _, geometry = moved((60, 90), (0, 0, 1, 1), flip="horizontal")
    points = dualtrain.Points(mirrored=[1, 0]).moved(shares([20, 30, 1], [50, 30, 1]), geometry)
    assert set(points[:, 0, 0].round().tolist()) == {20, 40} and (points[:, 0, 0] < points[:, 1, 0]).all()


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
@pytest.mark.parametrize("flip", [(), (3,), (2, 3)])
def test_a_prediction_goes_back_to_where_its_target_came_from(fit, flip):
    _, geometry = moved((64, 48), (0, 0, 1, 1), fit)
    box = dualtrain.Boxes().moved(shares([35, 14, 56, 40, 1]), geometry)
    for axis in flip:
        sides = [3 - axis, 5 - axis]
        box[..., sides] = geometry.size[axis - 2] - box[..., sides[::-1]]
    flipped = Geometry(geometry.batch, geometry.size, geometry.augment, geometry.traits, flip)
    back = dualtrain.Boxes().restored(torch.cat([box, torch.full((COUNT, 1, 1), 0.5)], 2), (3, 6), flipped)
    assert torch.allclose(back[:, :1, :5], shares([35, 14, 56, 40, 1]), atol=1e-5) and (back[:, 1:, 4] == -1).all()


def test_the_boxes_of_several_models_are_fused_by_confidence():
    none = [0, 0, 0, 0, -1, 0]
    first = [[0, 0, 10, 10, 0, 0.9], [20, 20, 30, 30, 0, 0.4], none]
    second = [[0, 0, 10, 10, 1, 0.8], [0, 0, 14, 10, 0, 0.3], none]
    fused = dualtrain.Boxes().merged(torch.tensor([[first], [second]]))[0]
    assert torch.allclose(
        fused, torch.tensor([[0, 0, 11, 10, 0, 0.6], [0, 0, 10, 10, 1, 0.4], [20, 20, 30, 30, 0, 0.2]])
    )
    assert torch.allclose(dualtrain.Boxes().merged(torch.tensor([[first]] * 3))[0], torch.tensor(first))


def test_a_batchs_random_numbers_are_uniform_and_follow_only_from_each_samples_key():
    def drawn(*keys):
        batch = MicroBatch(None, None, None, torch.tensor(keys).float(), None)
        return torch.stack([batch.random(40, 50), batch.random(40, 50)], 1).flatten(0, 1).flatten(1)

    numbers = drawn(0, 1, 2**24 - 1)
    assert torch.equal(numbers[2:4], drawn(1)) and 0 < numbers.min() < numbers.max() < 1
    assert (torch.corrcoef(numbers) - torch.eye(6)).abs().max() < 0.08
    assert (numbers.histc(10, 0, 1) / 1200 - 1).abs().max() < 0.1
