"""A finished run's model, ready to score."""

from safetensors import SafetensorError
from safetensors.torch import load_file

from dualtrain.backends.protocol import Backend
from dualtrain.data.addresses import is_remote
from dualtrain.data.images import Packing
from dualtrain.errors import UserError
from dualtrain.models.build import build_model, check_model
from dualtrain.models.heads import TASK_HEAD
from dualtrain.models.network import Network, place_model
from dualtrain.recipe.schema import Hardware
from dualtrain.training.folder import RunFolder
from dualtrain.training.mirror import READ, Mirror


class TrainedRun:
    def __init__(self, address: str) -> None:
        folder = RunFolder(address)
        if is_remote(address):
            mirror = Mirror(address, Hardware().cache_dir, READ)
            folder = mirror.folder
            mirror.fetch(folder.card_file, folder.weights_file)
        self.address, self.card, self.recipe, self.weights_file = (
            address,
            folder.card(),
            folder.recipe(),
            folder.weights_file,
        )
        if not self.weights_file.is_file():
            raise UserError(f"{address} has no {self.weights_file.name} yet. Run train again to finish it.")
        # A run folder may be someone else's, and its recipe must not make timm open other files.
        check_model(self.recipe.model.model_copy(update={"pretrained": False}))
        self.packing = Packing.from_json(self.card.packing)

    @property
    def patches(self) -> int:
        return (self.packing.roi and self.packing.roi.patches) or 1

    def network(self, backend: Backend) -> Network:
        size = self.recipe.train.image_size
        try:
            weights = load_file(self.weights_file)
            pooled = any(name.startswith(f"{TASK_HEAD}.") for name in weights)
            model = build_model(self.recipe.model, len(self.card.classes), size, pooled=pooled)
            model.load_state_dict(weights)
        except (SafetensorError, RuntimeError) as error:
            raise UserError(f"{self.weights_file} is damaged or not this run's: {error}") from None
        return Network(place_model(model, backend), size, backend).eval()
