"""Of each timm family, the model nearest 25 million parameters. Run this file to choose them again."""

import timm
import torch

MODELS = {
    "byobnet": "gcresnet50t",
    "convnext": "convnext_tiny",
    "cspnet": "cspdarknet53",
    "davit": "davit_tiny",
    "deit": "deit_small_distilled_patch16_224",
    "densenet": "densenet161",
    "dla": "dla102x",
    "dpn": "dpn68",
    "edgenext": "edgenext_base",
    "efficientnet": "tf_efficientnet_cc_b0_8e",
    "efficientvit_mit": "efficientvit_b2",
    "eva": "vit_pe_core_small_patch16_384",
    "fastvit": "fastvit_sa24",
    "focalnet": "focalnet_tiny_srf",
    "ghostnet": "ghostnetv2_160",
    "hgnet": "hgnet_small",
    "hrnet": "hrnet_w18",
    "inception_next": "inception_next_tiny",
    "inception_v3": "inception_v3",
    "maxxvit": "maxxvitv2_nano_rw_256",
    "metaformer": "caformer_s18",
    "mobilenetv3": "mobilenetv4_conv_aa_large",
    "mobilevit": "mobilevitv2_200",
    "nfnet": "nf_resnet50",
    "pvt_v2": "pvt_v2_b2",
    "regnet": "regnetx_064",
    "res2net": "res2net50_14w_8s",
    "resnest": "resnest50d_1s4x24d",
    "resnet": "resnext50_32x4d",
    "resnetv2": "resnetv2_50",
    "rexnet": "rexnetr_200",
    "swin_transformer": "swin_tiny_patch4_window7_224",
    "vision_transformer": "vit_small_patch32_384",
    "vovnet": "ese_vovnet39b",
    "xception": "legacy_xception",
    "xcit": "xcit_small_12_p8_224",
}


def nearest(family: str) -> str:
    """Among those that have pretrained weights."""

    def distance(name: str) -> float:
        with torch.device("meta"):
            return abs(sum(parameter.numel() for parameter in timm.create_model(name).parameters()) - 25e6)

    return min(sorted({name.split(".")[0] for name in timm.list_models(module=family, pretrained=True)}), key=distance)


if __name__ == "__main__":
    for family in MODELS:
        print(f'    "{family}": "{nearest(family)}",', flush=True)
