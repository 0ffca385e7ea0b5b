"""Every key of a recipe, with its default and its meaning."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, model_validator

from dualtrain.recipe.values import (
    Arguments,
    CountOrAuto,
    DeviceMemory,
    Duration,
    Freeze,
    HostMemory,
    ImageSize,
    Name,
    Names,
    ShareRange,
    Size,
    sources_or_text,
)

Fit = Literal["pad", "stretch", "crop"]
Precision = Literal["bf16", "fp16", "fp32"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Validation(Section):
    column: Name | None = Field(None, description="Validate on the rows whose cell in this column is `value`.")
    value: str | None = Field(None, description="The cell's text, exactly as in the table.")
    folds: int | None = Field(None, ge=2, description="Or split into this many folds, stratified by label.")
    fold: int = Field(0, ge=0, description="The fold to validate on, counted from 0.")
    group: Name | None = Field(None, description="Rows that share this column's value stay in one fold.")

    @model_validator(mode="after")
    def _one_form(self) -> "Validation":
        by_column = self.column is not None or self.value is not None
        by_folds = self.folds is not None or self.fold != 0 or self.group is not None
        whole = None not in (self.column, self.value) if by_column else self.folds is not None
        if by_column == by_folds or not whole:
            raise ValueError("expected either {column: NAME, value: TEXT} or {folds: 5, fold: 0, group: NAME}")
        if self.folds is not None and self.fold >= self.folds:
            raise ValueError(f"fold counts from 0, so the last of {self.folds} folds is {self.folds - 1}")
        return self


class Source(Section):
    path: Name = Field(description="Shards, WebDataset tars or TFRecords: a path, a pattern or an fsspec address.")
    training_only: bool = Field(False, description="Never validate on this source, as for pseudo-labels.")
    image_feature: Name | None = Field(None, description="The feature of a TFRecord that holds the image.")
    id_feature: Name | None = Field(None, description="The feature of a TFRecord that holds the id.")


class Views(Section):
    by: Names = Field(description="Images that share these columns form one sample, such as `[patient_id, side]`.")
    count: int = Field(ge=1, le=256, description="The most images that a sample keeps.")


class Data(Section):
    path: Annotated[Name | list[Source], WrapValidator(sources_or_text)] = Field(
        description="The folder that `dualtrain pack` wrote, another [container](sources.md), or a list of them. "
        "An entry is a path, or a section with these keys."
    )
    table: Name | None = Field(None, description="A table whose columns are added to the packed ones, or replace them.")
    table_key: Name | None = Field(
        None, description="The column by which `table` is joined. By default, the one that holds the samples' ids."
    )
    views: Views | None = Field(None, description="Several images as one sample.")
    label: Name = Field("label", description="The column that holds the class.")
    fit: Fit = Field(
        "pad",
        description="How another aspect ratio fills the frame: `pad` with black, `stretch`, or `crop` the centre.",
    )
    validation: Validation | None = Field(
        Validation(folds=5), description="The samples held out; `null` trains on all."
    )
    max_unreadable: float = Field(
        0.01, ge=0, le=1, description="The share of samples, rounded up, that may be unreadable in an epoch."
    )

    @property
    def sources(self) -> list[Source]:
        return [Source(path=self.path)] if isinstance(self.path, str) else self.path


class Model(Section):
    name: Name = Field(description="A timm model, such as `efficientnet_b2.ra_in1k`.")
    pretrained: bool = Field(True, description="Start from timm's weights.")
    args: Arguments = Field({}, description="Passed to `timm.create_model`, such as `{drop_path_rate: 0.1}`.")
    view_pool: Literal["mean", "max", "attention"] = Field(
        "mean", description="How the features of a sample's patches or views become one."
    )


class Augment(Section):
    crop_scale: ShareRange = Field(
        (1.0, 1.0),
        description="A random crop keeps this share of the area, and changes the aspect ratio by up to 4:3.",
    )
    flip: Literal["none", "horizontal", "vertical", "both"] = Field(
        "none", description="Mirror half of the images along these axes."
    )


class Train(Section):
    image_size: ImageSize = Field((224, 224), description="The model's input: `N` or `[height, width]`.")
    batch_size: int = Field(32, ge=1, description="Images per optimizer step, over all replicas.")
    norm_batch: CountOrAuto = Field(
        "auto",
        description="Images that share BatchNorm statistics. `auto` is the largest divisor of the batch up "
        "to 32 at 512 px, falling with the area to 8 at 1024 px.",
    )
    epochs: int = Field(10, ge=1, description="Passes over the training samples.")
    optimizer: Name = Field("adamw", description="A timm optimizer.")
    optimizer_args: Arguments = Field({}, description="Passed to the optimizer, such as `{eps: 1e-6}`.")
    lr: float = Field(1e-3, gt=0, description="The learning rate after warm-up.")
    weight_decay: float = Field(0.01, ge=0, description="Not applied to biases and normalisation layers.")
    schedule: Literal["cosine", "constant"] = Field("cosine", description="The rate after warm-up.")
    warmup_epochs: float = Field(0, ge=0, description="The rate rises linearly over these epochs.")
    clip_grad: float | None = Field(None, gt=0, description="The largest norm of the whole gradient.")
    label_smoothing: float = Field(0, ge=0, lt=1, description="The share of the target spread over classes.")
    freeze: Freeze = Field(
        0,
        description="Parameters that stay fixed: a count or a fraction of the leading tensors, module "
        "names, or `backbone`. Frozen BatchNorm layers use and keep their running statistics.",
    )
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

    @model_validator(mode="after")
    def _consistent(self) -> "Train":
        if self.batch_size % self.norm_group:
            divisors = [str(n) for n in range(1, min(self.batch_size, 512) + 1) if self.batch_size % n == 0]
            raise ValueError(
                f"train.norm_batch {self.norm_batch} does not divide train.batch_size {self.batch_size}: "
                f"use one of {', '.join(divisors)}"
            )
        if self.warmup_epochs > self.epochs:
            raise ValueError(f"train.warmup_epochs {self.warmup_epochs:g} exceeds train.epochs {self.epochs}")
        return self


class Hardware(Section):
    backend: Literal["auto", "cuda", "cpu", "xla"] = Field(
        "auto", description="`auto` takes a TPU, then a GPU, then the CPU, and says which."
    )
    precision: Literal["auto", Precision] = Field(
        "auto",
        description="`auto` is bf16 on a TPU and from compute capability 8, fp16 below, and fp32 on the CPU.",
    )
    micro_batch: CountOrAuto = Field("auto", description="Images per forward pass on one replica.")
    workers: CountOrAuto = Field("auto", description="Decoding threads per replica.")
    memory: DeviceMemory = Field(
        "auto", description="Memory per device, such as `4.7GB`; `min` asks for the smallest plan."
    )
    compile: Literal["auto"] | bool = Field(
        "auto", description="`torch.compile` the blocks, which takes minutes. `auto` does not."
    )
    host_memory: HostMemory = Field(
        "auto", description="RAM for all replicas of a machine. `auto` is the cgroup's or machine's limit."
    )
    reads: CountOrAuto = Field("auto", description="Reads under way at once, per replica. `auto` is 32 over a network.")
    cache: Size | None = Field(None, description="Keep up to this much of the data on a local disk, such as `20GB`.")
    cache_dir: Name = Field("~/.cache/dualtrain", description="For that cache, indexes, and copies of runs in buckets.")


class Run(Section):
    dir: Name = Field(
        "runs/default",
        description="The run folder, local or in a bucket. The same command again resumes it.",
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Sets initial weights, order, augmentation and dropout.")
    time_limit: Duration | None = Field(None, description="Save and exit within this time, such as `8h30m`.")
    stop_at_step: int | None = Field(None, ge=1, description="Stop here, with the schedule unchanged.")
    resume_from: Name | None = Field(None, description="An earlier run folder to continue. It is only read.")
    checkpoint_every: Duration = Field("10m", description="Time between checkpoints.")
    keep_checkpoints: int = Field(2, ge=1, description="Recent checkpoints kept, beside the best one.")
    log_every: int = Field(10, ge=1, description="Steps between rows of metrics.jsonl.")


class Recipe(Section):
    data: Data
    model: Model
    augment: Augment = Augment()
    train: Train = Train()
    hardware: Hardware = Hardware()
    run: Run = Run()
