"""Every key of a recipe, with its default and its meaning."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationError, WrapValidator, model_validator

from dualtrain.arguments import args_of
from dualtrain.plugins import Kind
from dualtrain.recipe.augment import Augment as Augment
from dualtrain.recipe.label_map import LabelMap
from dualtrain.recipe.section import Section, chosen
from dualtrain.recipe.task import TaskSection, VectorKind
from dualtrain.recipe.values import (
    MAX_COUNT,
    MAX_SIDE,
    MAX_STEP,
    Arguments,
    Columns,
    CountOrAuto,
    DeviceMemory,
    DiskRoom,
    Duration,
    Freeze,
    HostMemory,
    ImageSize,
    Margin,
    Name,
    Named,
    NameList,
    Scales,
    Share,
    ShareRange,
    Size,
    Switch,
    Text,
    WorkersOrAuto,
    args_apart,
    expecting,
    listed,
    sources_or_text,
)
from dualtrain.recipe.where import Where

MAX_VIEWS = 256
DEFAULT_FOLDS = 5
Fit = Literal["pad", "stretch", "crop", "tile"]
Precision = Literal["bf16", "fp16", "fp32"]
SCHEDULES = ("wsd", "cosine", "constant", "step", "one_cycle")


class Validation(Section):
    column: Name | None = Field(None, description="Validate on the rows whose cell in this column is `value`.")
    value: Text | None = Field(None, description="The cell's text, exactly as in the table.")
    folds: int | None = Field(
        None, ge=2, le=10_000, description="Or split into this many folds, stratified by label. By default, five."
    )
    fold: Annotated[Literal["all"] | NonNegativeInt, expecting("a fold's number or all")] = Field(
        0, description="The fold, or the value of `column`, to validate on, counted from 0. `all` trains each in turn."
    )
    group: Columns | None = chosen(
        None, "Rows that share a value in this column, or in any of a list, stay on one side."
    )
    leaks: Literal["stop", "drop", "allow"] = Field(
        "stop",
        description="What happens where the split [leaks](validation.md#leaks): `stop`, `drop` the samples that "
        "leak, or `allow` them.",
    )

    @property
    def groups(self) -> list[str]:
        return [] if self.group is None else listed(self.group)

    @model_validator(mode="after")
    def _one_form(self) -> "Validation":
        if self.column is None and self.folds is None and self.value is None:
            vars(self)["folds"] = DEFAULT_FOLDS  # It still counts as left out, so that the data may state a split.
        by_value = self.value is not None and self.fold == 0
        by_column = self.folds is None and (by_value or (self.value is None and "fold" in self.model_fields_set))
        if not (by_column if self.column is not None else self.value is None):
            raise ValueError(
                "expected either {column: NAME, value: TEXT}, {column: NAME, fold: all} or {folds: 5, fold: 0, "
                "group: NAME}"
            )
        if self.folds is not None and self.fold != "all" and self.fold >= self.folds:
            raise ValueError(f"fold counts from 0, so the last of {self.folds} folds is {self.folds - 1}")
        return self


class Source(Section):
    path: Name = Field(description="Shards, WebDataset tars or TFRecords: a path, a pattern or an fsspec address.")
    training_only: bool = Field(False, description="Never validate on this source.")
    pseudo_labels: Name | None = Field(
        None, description="The file of [pseudo-labels](improving.md#pseudo-labels) that stand in for this source's own."
    )
    image_feature: Name | None = Field(None, description="The feature of a TFRecord that holds the image.")
    id_feature: Name | None = Field(None, description="The feature of a TFRecord that holds the id.")

    @model_validator(mode="after")
    def _never_validated(self) -> "Source":
        if self.pseudo_labels:
            vars(self)["training_only"] = True
        return self


class Views(Section):
    by: NameList = Field(
        [], description="Images that share these columns form one sample, such as `[patient_id, side]`."
    )
    count: int = chosen(16, "The most images of a sample that a step takes.", ge=1, le=MAX_VIEWS)
    pick: Literal["first", "random", "even", "all"] = Field(
        "random",
        description="[Which of them](instruments.md#bags): `random` anew each time, `even`ly spaced, or the `first`. "
        "Over [cached features](features.md#whole-bags), `all` takes the whole bag.",
    )
    score: Literal["auto", "all", "count"] = Field(
        "auto", description="How many are validated and predicted on. `auto` is `count` with `pick: first`, else `all`."
    )

    @property
    def scores_all(self) -> bool:
        return self.score == "all" or (self.score == "auto" and self.pick != "first")

    @property
    def keeps_all(self) -> bool:
        """Then `count` counts patches, frames and tiles. Otherwise it counts files, each with all its patches."""
        return self.scores_all or self.pick != "first" or not self.by

    @model_validator(mode="after")
    def _consistent(self) -> "Views":
        if self.count == 1 and self.scores_all:
            raise ValueError("a count of 1 learns no pooling: raise it, or set data.views.score=count")
        return self


class Data(Section):
    path: Annotated[Name | list[Source], WrapValidator(sources_or_text)] = Field(
        description="The folder that `dualtrain pack` wrote, another [container](sources.md), or a list of them. "
        "An entry is a path, or a section with these keys."
    )
    table: Name | None = Field(None, description="A table whose columns are added to the packed ones, or replace them.")
    table_key: Name | None = Field(
        None, description="The column by which `table` is joined. By default, the one that holds the samples' ids."
    )
    table_missing: Literal["stop", "keep", "drop"] = chosen(
        "stop", "What happens to images without a row in `table`: `stop`, `keep` their packed cells, or `drop` them."
    )
    where: Where = chosen(
        {}, "[Keep only the rows](tasks.md#choosing-rows) with these cells, as in `{split: [train, val]}`."
    )
    views: Views | None = chosen(None, "Several images as one sample.")
    label: Columns = chosen("label", "The column that holds the class or value, or [several](tasks.md).")
    image_label: Columns | None = Field(
        None,
        description="The column or columns with [a label for each image](scans.md#a-label-for-each-slice) of a bag. If "
        "`label` names the same, each bag's label follows from its images'.",
    )
    label_map: LabelMap = Field(
        {}, description="[What label cells stand for](tasks.md#uncertain-and-blank-labels), as in `{-1: 1, null: 0}`."
    )
    blank_labels: Literal["refuse", "ignore"] = Field(
        "refuse", description="With `ignore`, a blank label adds no loss and no metric."
    )
    weight: Name | None = Field(None, description="A column by which each training sample's loss is multiplied.")
    inputs: NameList = Field([], description="Columns that the model gets beside the image, such as `[age, sex]`.")
    categorical: NameList = Field([], description="Those of `inputs` whose numbers stand for categories.")
    fraction: Share = Field(1.0, description="Use only this share, stratified and in whole groups, for a quick trial.")
    fit: Fit = chosen(
        "pad",
        "How another aspect ratio fills the frame: `pad` with black, `stretch`, or `crop` the centre. "
        "With masks, `tile` takes [tiles at full resolution](segmentation.md#tiles-or-whole-images).",
    )
    validation: Validation | None = chosen(
        Validation(), "The [samples held out](validation.md). With `null`, nothing is validated."
    )
    max_unreadable: float = Field(
        0.01, ge=0, le=1, description="The share of samples, rounded up, that may be unreadable in an epoch."
    )

    @model_validator(mode="after")
    def _consistent(self) -> "Data":
        if stray := set(self.categorical) - set(self.inputs):
            raise ValueError(f"data.categorical names {min(stray)}, which is not in data.inputs")
        return self

    @property
    def labels_only_images(self) -> bool:
        """Whether `label` is a label of each image, from which a bag's own follows."""
        own, images = ([name.casefold() for name in listed(each or [])] for each in (self.label, self.image_label))
        return own == images

    @property
    def masks_labels(self) -> bool:
        """Whether a cell of `label` may count as unknown."""
        maps: list[dict[str, Any]] = [
            self.label_map,
            *(each for each in self.label_map.values() if isinstance(each, dict)),
        ]
        return self.blank_labels == "ignore" or any("" in each.values() for each in maps)

    @property
    def sources(self) -> list[Source]:
        return [Source(path=self.path)] if isinstance(self.path, str) else self.path


class ArcFace(Section):
    scale: float = Field(30, gt=0, description="Cosines are multiplied by this.")
    margin: Margin = Field(
        (0.3, 0.3), description="In radians. `[low, high]` gives the largest class the low one, the smallest the high."
    )
    subcenters: int = Field(1, ge=1, le=16, description="Centres per class. The nearest counts.")


class Lora(Section):
    rank: int = Field(8, ge=1, le=1024, description="Of each layer's update.")
    alpha: PositiveFloat | None = Field(None, description="The update is scaled by `alpha / rank`, by default by 1.")
    layers: NameList = Field([], description="Patterns, such as `blocks.*.attn`. By default, every linear layer.")
    also_train: NameList = Field(
        [], description="Patterns of what is trained in full beside the head, such as `*norm*`."
    )


class Model(Section):
    name: Name = Field(
        description="A timm model, such as `efficientnet_b2.ra_in1k`, `hf-hub:OWNER/NAME` or `local-dir:FOLDER`."
    )
    pretrained: bool = Field(True, description="Start from timm's weights.")
    args: Arguments = Field({}, description="Passed to `timm.create_model`, such as `{output_stride: 16}`.")
    view_pool: Literal["mean", "max", "attention", "gated_attention", "gru", "transformer"] = chosen(
        "mean", "[How the features](regions.md#pooling) of a sample's patches, views, slices or tiles become one."
    )
    init_from: Name | None = Field(None, description="Start from a run or a weights file instead, with no download.")
    init_ema: bool = Field(True, description="Where that file holds both, take the averaged weights.")
    mean: Scales | None = Field(None, description="Subtracted from the pixels, of 0 to 1. By default, the model's own.")
    std: Scales | None = Field(None, description="They are then divided by this. Each is one number, or one a channel.")
    lora: Lora | None = Field(None, description="Train [low-rank updates](weights.md#lora). `{}` takes the defaults.")
    dropout: float = Field(0, ge=0, lt=1, description="The share of features dropped before the classifier.")
    drop_path: float = Field(0, ge=0, lt=1, description="Stochastic depth: the last block's chance to be skipped.")
    pool: Literal["default", "gem"] = Field("default", description="`gem` pools the feature map by a learned power.")
    embedding: int | None = Field(
        None, ge=1, le=MAX_SIDE, description="Project the features to this many, with BatchNorm."
    )
    decoder: Literal["unet", "fpn", "deeplabv3plus"] = Field("unet", description="The head that gives masks.")
    arcface: ArcFace | None = Field(None, description="Classify by angle, with a margin. `{}` takes the defaults.")

    @property
    def reads_order(self) -> bool:
        """Whether the order of a sample's images changes the result."""
        return self.view_pool in ("gru", "transformer")

    @model_validator(mode="before")
    @classmethod
    def _name_and_args(cls, value: Any) -> Any:
        return args_apart(value, "name", "args")

    @model_validator(mode="after")
    def _consistent(self) -> "Model":
        if self.std and min(self.std) <= 0:
            raise ValueError("model.std must be above 0")
        return self


class RandomFreeze(Section):
    share: float = Field(gt=0, lt=1, description="Each tensor's or weight's chance to be held still.")
    per: Literal["epoch", "step"] = Field("epoch", description="How often they are drawn.")
    unit: Literal["tensor", "weight"] = Field("tensor", description="What is drawn.")


class Train(Section):
    image_size: ImageSize = chosen((224, 224), "The model's input: `N` or `[height, width]`.")
    batch_size: int = chosen(32, "Samples per optimizer step, over all replicas.", ge=1, le=MAX_COUNT)
    norm_batch: CountOrAuto = Field(
        "auto",
        description="Images that share BatchNorm statistics. `auto` is the largest divisor of the batch up "
        "to 32 at 512 px, falling with the area to 8 at 1024 px.",
    )
    epochs: int = Field(
        10,
        ge=1,
        le=MAX_COUNT,
        description="Passes over the training samples. You can [raise it later](resuming.md#more-epochs-later).",
    )
    optimizer: Name = Field("adamw", description="A timm optimizer, or a plugin's.")
    optimizer_args: Arguments = Field({}, description="Passed to the optimizer, such as `{eps: 1e-6}`.")
    lr: float = chosen(1e-3, "The learning rate after warm-up.", gt=0)
    weight_decay: float = Field(0.01, ge=0, description="Not applied to biases and normalisation layers.")
    layer_decay: Share | None = Field(None, description="Each layer's learning rate is this share of the next one's.")
    lr_scale: dict[Name, PositiveFloat] = chosen(
        {},
        "[Learning rate factors](training.md#a-learning-rate-for-each-layer), as in `{backbone: 0.1}`.",
    )
    schedule: Named = Field(
        "wsd",
        description="The [learning rate's course](training.md#learning-rate-schedules): `wsd` (warm-up, stable, "
        "decay), `cosine`, `constant`, `step`, `one_cycle`, or a plugin's.",
    )
    decay_share: Share = Field(0.4, description="The last share of the epochs, over which `wsd` falls to 0.")
    schedule_per_stage: bool = Field(False, description="Start warm-up and schedule afresh in each stage.")
    step_at: list[Share] = Field([0.6, 0.85], description="The shares of the epochs after which `step` falls.")
    step_factor: Share = Field(0.1, description="What it multiplies the learning rate by.")
    cycle_momentum: ShareRange = Field((0.85, 0.95), description="`one_cycle`'s momentum at its peak, and at its ends.")
    warmup_epochs: float = chosen(0, "The learning rate rises linearly over these epochs.", ge=0)
    clip_grad: float | None = chosen(None, "The largest norm of the whole gradient.", gt=0)
    label_smoothing: float = Field(0, ge=0, lt=1, description="The share of the target spread over classes.")
    freeze: Freeze = Field(
        0,
        description="Parameters that stay fixed: a count or a fraction of the leading tensors, module "
        "names or patterns, or `backbone`. Frozen BatchNorm layers use and keep their running statistics.",
    )
    unfreeze_epochs: int = Field(
        0, ge=0, le=MAX_COUNT, description="`freeze` thaws from its end over this many epochs."
    )
    random_freeze: RandomFreeze | None = Field(None, description="Hold a random part of the backbone still.")
    balance: float = chosen(0, "Sample rare classes more often: 1 makes all equally frequent.", ge=0, le=1)
    ema: float | None = Field(None, gt=0, lt=1, description="Validate and save an EMA of the weights, with this decay.")
    patience: int | None = Field(
        None, ge=1, le=MAX_COUNT, description="Finish after this many epochs without a better first metric."
    )
    final_weights: Literal["last", "best"] = Field("last", description="Which become model.safetensors.")
    int8_activations: bool = Field(
        False,
        description="Keep activations for the backward pass in 8 bits. Gradients become approximate, and "
        "nothing is recomputed.",
    )

    @property
    def norm_group(self) -> int:
        """`norm_batch` as a number. It follows from the recipe alone, never from the hardware."""
        if self.norm_batch != "auto":
            return self.norm_batch
        height, width = self.image_size
        limit = min(32, max(8, 32 * 512**2 // (height * width)))
        return max(size for size in range(1, limit + 1) if self.batch_size % size == 0)

    @model_validator(mode="before")
    @classmethod
    def _name_and_args(cls, value: Any) -> Any:
        return args_apart(value, "optimizer", "optimizer_args")

    @model_validator(mode="after")
    def _consistent(self) -> "Train":
        if self.schedule in SCHEDULES and args_of(self.schedule):
            raise ValueError(f"train.schedule {self.schedule} is built in, and has keys of its own in place of args")
        if self.batch_size % self.norm_group:
            divisors = [str(n) for n in range(1, min(self.batch_size, 512) + 1) if self.batch_size % n == 0]
            raise ValueError(
                f"train.norm_batch {self.norm_batch} does not divide train.batch_size {self.batch_size}: "
                f"use one of {', '.join(divisors)}"
            )
        if self.warmup_epochs > self.epochs:
            raise ValueError(f"train.warmup_epochs {self.warmup_epochs:g} exceeds train.epochs {self.epochs}")
        if self.cycle_momentum[1] >= 1:
            raise ValueError("train.cycle_momentum must stay below 1")
        return self


class Stage(Section):
    epochs: int = Field(
        ge=1, le=MAX_COUNT, description="Its length. Any other key that a stage leaves out comes from `train`."
    )
    image_size: ImageSize | None = Field(None, description="As in `train`.")
    batch_size: int | None = Field(None, ge=1, le=MAX_COUNT, description="As in `train`.")
    norm_batch: CountOrAuto | None = Field(None, description="As in `train`.")
    freeze: Freeze | None = Field(None, description="As in `train`.")
    lr: float | None = Field(None, gt=0, description="The learning rate that the schedule scales during this stage.")
    augment: Arguments = Field({}, description="The keys of `augment` that differ.")


class Hardware(Section):
    backend: Literal["auto", "cuda", "cpu", "xla"] = Field(
        "auto", description="`auto` takes a TPU, then a GPU, then the CPU, and says which."
    )
    precision: Literal["auto", Precision] = Field(
        "auto",
        description="`auto` is bf16 on a TPU and from compute capability 8, fp16 below, and fp32 on the CPU.",
    )
    replicas: WorkersOrAuto = Field(
        "auto", description="GPU or CPU processes to start. `auto` is all GPUs. Launchers and XLA set their own."
    )
    side_by_side: Switch = Field(
        "auto",
        description="Give each fold or run of a sweep [a GPU of its own](clusters.md#folds-side-by-side). `auto` does "
        "where it fits and is faster.",
    )
    micro_batch: CountOrAuto = Field("auto", description="Images per forward pass on one replica.")
    workers: WorkersOrAuto = Field("auto", description="Decoding threads per replica.")
    memory: DeviceMemory = Field(
        "auto", description="Memory per device, such as `4.7GB`; `min` asks for the smallest plan."
    )
    compile: Switch = Field(
        "auto", description="`torch.compile` the blocks and the input handling. `auto` leaves it to the trial."
    )
    cuda_graph: Switch = Field("auto", description="Replay each pass as one CUDA graph. `auto` leaves it to the trial.")
    autotune: Switch = Field(
        "auto", description="Let cuDNN search for kernels within `memory`. `auto` leaves it to the trial."
    )
    trial: Switch = Field(
        "auto",
        description="[Try those three](speed.md) on the device before step 1. `auto` does on a GPU, from 20 minutes "
        "of steps.",
    )
    replay: bool = Field(
        True, description="On XLA, [trace each kind of pass once](tpu.md#replaying), and launch its graph again."
    )
    profile: bool = Field(False, description="Trace steps 3 to 5 of this command, and say where their time went.")
    host_memory: HostMemory = Field(
        "auto", description="RAM for all replicas of a machine. `auto` is the cgroup's or machine's limit."
    )
    reads: WorkersOrAuto = Field(
        "auto", description="Reads under way at once, per replica. `auto` is 32 over a network."
    )
    cache: Size | None = Field(None, description="Keep up to this much of the data on a local disk, such as `20GB`.")
    feature_cache: DiskRoom = Field(
        "auto",
        description="The room for a frozen backbone's [cached features](features.md), such as `50GB`, or `off`. "
        "`auto` is half of the disk's free space.",
    )
    cache_dir: Name = Field(
        "~/.cache/dualtrain", description="For both caches, indexes, compiled code and remote runs."
    )


class Run(Section):
    dir: Name = Field(
        "runs/default",
        description="The run folder, local or in a bucket. The same command again resumes it.",
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Sets initial weights, order, augmentation and dropout.")
    time_limit: Duration | None = Field(
        None, description="Save and exit within this time, such as `8h30m`. A Slurm job's own limit holds too."
    )
    stop_at_step: int | None = Field(None, ge=1, le=MAX_STEP, description="Stop here, with the schedule unchanged.")
    resume_from: Name | None = Field(None, description="An earlier run folder to continue. It is only read.")
    checkpoint_every: Duration = Field("10m", description="Time between checkpoints.")
    keep_checkpoints: int = Field(2, ge=1, le=MAX_STEP, description="Recent checkpoints kept, beside the best one.")
    drop_checkpoints: bool = Field(
        False, description="Delete the checkpoints once the run has finished. It can then not be given more epochs."
    )
    edited_plugins: Literal["refuse", "accept"] = Field(
        "refuse", description="What a resume does if a [plugin](plugins.md#resuming) has been edited since."
    )
    log_every: int = Field(10, ge=1, le=MAX_STEP, description="Steps between rows of metrics.jsonl.")
    trackers: NameList = Field(["tensorboard"], description="Where else the rows go, such as `wandb` or `mlflow`.")
    report: bool = Field(True, description="Write report.html when the run ends or stops.")


class Recipe(Section):
    """A checked, read-only recipe. `load_recipe` makes one."""

    data: Data
    task: TaskSection = TaskSection()
    model: Model
    augment: Augment = Augment()
    train: Train = Train()
    stages: list[Stage] = Field([], max_length=1000)
    hardware: Hardware = Hardware()
    run: Run = Run()

    @property
    def plugin_names(self) -> list[tuple[Kind, str]]:
        """All that it names which a plugin may have registered."""
        names: list[tuple[Kind, str]] = [("task", self.task.kind), ("model", self.model.name), ("loss", self.task.loss)]
        names += [("optimizer", self.train.optimizer), ("schedule", self.train.schedule)]
        names += [("metric", name) for name in self.task.metrics]
        for augment in (stage.augment for stage in self.stage_recipes()):
            names += [("augmentation", name) for name in augment.custom]
            names += [("transform", name) for name in augment.transforms]
        return names

    @property
    def freezes_backbone(self) -> bool:
        """Whether it says that no stage trains the backbone."""
        return (
            all(stage.train.freeze == "backbone" for stage in self.stage_recipes()) and not self.train.unfreeze_epochs
        )

    def stage_recipes(self) -> list["Recipe"]:
        """Each stage as a recipe without stages. The last describes the finished model."""
        return [self._staged(number, stage) for number, stage in enumerate(self.stages)] or [self]

    def _staged(self, number: int, stage: Stage) -> "Recipe":
        changes = stage.model_dump(exclude={"augment"}, exclude_none=True) | {"warmup_epochs": 0}
        try:
            train = Train.model_validate(self.train.model_dump(exclude_unset=True) | changes)
            augment = Augment.model_validate(self.augment.model_dump() | stage.augment)
        except ValidationError as error:
            problem = error.errors()[0]
            key = f".augment.{problem['loc'][0]}" if problem["loc"] else ""
            message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise ValueError(f"stages.{number}{key}: {message.removeprefix('Value error, ')}") from None
        return self.model_copy(update={"train": train, "augment": augment, "stages": []})

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        train, kind, stages = self.train, self.task.kind, self.stage_recipes()
        if (epochs := sum(stage.train.epochs for stage in stages)) != train.epochs:
            raise ValueError(
                f"the stages add up to {epochs} epochs, and train.epochs is {train.epochs}: remove it. To train for "
                f"longer, raise stages.{len(stages) - 1}.epochs"
            )
        for stage in stages:
            if stage.augment.quarter_turns and len(set(stage.train.image_size)) > 1:
                raise ValueError("augment.quarter_turns needs a square train.image_size")
            if stage.augment.mixes and stage.train.batch_size % 2:
                raise ValueError("augment.mixup and cutmix pair samples, so train.batch_size must be even")
            if train.schedule_per_stage and train.warmup_epochs > stage.train.epochs:
                raise ValueError("train.warmup_epochs exceeds a stage, and train.schedule_per_stage is on")
        if train.unfreeze_epochs and not any(stage.train.freeze for stage in stages):
            raise ValueError("train.unfreeze_epochs has nothing to thaw: set train.freeze")
        if self.data.validation is None and (train.patience or train.final_weights == "best"):
            raise ValueError("train.patience and train.final_weights=best need data.validation")
        if kind == "retrieval" and self.data.masks_labels:
            raise ValueError("retrieval needs every sample's identity: leave the others out with data.where")
        if any(each.pseudo_labels for each in self.data.sources) and (kind == "retrieval" or self.model.arcface):
            raise ValueError("pseudo_labels are soft, which suits neither retrieval nor model.arcface")
        if self.model.arcface and (kind not in ("multiclass", "retrieval") or isinstance(self.data.label, list)):
            raise ValueError("model.arcface needs one column of classes, and task.kind multiclass or retrieval")
        if self.data.image_label and (key := self._unfit_for_image_labels(stages)):
            raise ValueError(f"data.image_label does not go with {key}: remove one")
        if self.task.has_masks and (key := self._unfit_for_masks(stages)):
            raise ValueError(f"{key} does not apply to segmentation: remove it")
        return self

    def _unfit_for_image_labels(self, stages: list["Recipe"]) -> str | None:
        data, kind = self.data, self.task.kind
        keys = {
            f"task.kind={kind}": kind not in get_args(VectorKind)
            and (data.labels_only_images or kind != "multitarget"),
            "data.views.score=count or pick=first, which leave images out": data.views and not data.views.scores_all,
            "masks in task.auxiliary": any(each.kind == "segmentation" for each in self.task.auxiliary),
            "augment.mixup or cutmix": any(stage.augment.mixes for stage in stages),
            "pseudo_labels": any(each.pseudo_labels for each in data.sources),
        }
        return next((key for key, value in keys.items() if value), None)

    def _unfit_for_masks(self, stages: list["Recipe"]) -> str | None:
        data, task, model = self.data, self.task, self.model
        keys = {
            "data.fit=crop": data.fit == "crop",
            "pseudo_labels": any(each.pseudo_labels for each in data.sources),
            "model.pool": model.pool != "default",
            "model.embedding": model.embedding,
            "train.label_smoothing": self.train.label_smoothing,
            **{f"data.{name}": getattr(data, name) for name in ("views", "inputs", "label_map")},
            **{f"task.{name}": getattr(task, name) for name in ("classes", "class_weights", "auxiliary", "pool_by")},
            **{
                f"augment.{name}": any(getattr(stage.augment, name) for stage in stages)
                for name in ("mixup", "cutmix", "transforms")
            },
        }
        return next((key for key, value in keys.items() if value), None)
