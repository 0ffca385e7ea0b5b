"""TrivialAugment and RandAugment as strengths of operations that always run, and that at 0 change nothing."""

import numpy as np

from dualtrain.recipe.augment import Augment

OPERATIONS = (
    *("identity", "rotate", "shear_x", "shear_y", "shift_x", "shift_y"),
    *("brightness", "contrast", "saturation", "sharpness", "posterize", "solarize", "autocontrast", "equalize"),
)
# At full strength. They are those of the RandAugment paper.
DEGREES, SLOPE, SHIFT, FACTOR, LOST_BITS = 30, 0.3, 150 / 331, 0.9, 4
RANDOM_NUMBERS = 2 * len(OPERATIONS) + 2


def strengths(augment: Augment, random: np.ndarray) -> dict[str, np.ndarray]:
    """Each operation's strength: from -1 to 1 if it was drawn, and otherwise 0. None is drawn twice."""
    order, signs, (chance, level) = np.split(np.moveaxis(random, -1, 0), [len(OPERATIONS), 2 * len(OPERATIONS)])
    count, level = (1, level) if augment.policy == "trivial" else (augment.policy_ops, augment.policy_magnitude / 30)
    drawn = (order.argsort(0).argsort(0) < count) & (chance < augment.policy_chance * (augment.policy != "none"))
    signed = dict(zip(OPERATIONS, drawn * np.where(signs < 0.5, -level, level), strict=True))
    return signed | dict(zip(OPERATIONS[-2:], drawn[-2:], strict=True))
