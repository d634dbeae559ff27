"""timm models as feature pyramids."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from nucensus.errors import InputError, flatten_error_message

DEFAULT_ENCODER = "convnext_tiny.in12k_ft_in1k"
PYRAMID_STRIDES = (4, 8, 16)


def create_timm_model(name: str, *, pretrained: bool, **arguments: Any) -> Any:
    """Call ``timm.create_model``, and raise its failures as an ``InputError`` that names the encoder."""
    if not timm.is_model(name):
        raise InputError(f"encoder {name!r} is not a timm model")
    try:
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:  # The hub client has its own exception types, which vary between its releases.
        cause = flatten_error_message(error)
        if pretrained:
            raise InputError(
                f"the ImageNet weights of encoder {name} cannot be loaded from huggingface.co or its cache; "
                f"connect to the network once, or set network.pretrained = false ({cause:.160})"
            ) from error
        raise InputError(f"encoder {name} cannot be built: {cause}") from error


def is_convnext(name: str) -> bool:
    return name.startswith("convnext")


def count_convnext_blocks(name: str) -> list[int]:
    """Return the number of blocks in each stage of the timm ConvNeXt ``name``."""
    with torch.device("meta"):
        return [len(stage.blocks) for stage in create_timm_model(name, pretrained=False).stages]


class ConvNeXtEncoder(nn.Module):
    """Returns the features after each stage of the timm ConvNeXt ``name``.

    ``max_depths`` keeps at most that many blocks of each stage, and drops the stages that it does not list.
    ``widths`` replaces the four channel counts. ``stem_stride`` 1 gives the papers' "Ext" form.
    """

    def __init__(
        self,
        name: str,
        *,
        pretrained: bool,
        max_depths: Sequence[int] | None = None,
        widths: Sequence[int] | None = None,
        stem_stride: int = 4,
    ) -> None:
        super().__init__()
        if not is_convnext(name):
            raise InputError(f"encoder {name!r} is not a timm ConvNeXt")
        if widths and (len(widths) != 4 or min(widths) < 4):
            raise InputError(f"network.options.widths must be four channel counts of at least 4, got {list(widths)}")
        if widths and pretrained:
            raise InputError("no pretrained weights fit network.options.widths: set network.pretrained = false")
        model = create_timm_model(name, pretrained=pretrained, **({"dims": tuple(widths)} if widths else {}))
        self.stem = model.stem
        if stem_stride == 1:
            for convolution in [layer for layer in self.stem if isinstance(layer, nn.Conv2d)]:
                kernel_size = convolution.kernel_size[0]
                convolution.stride, convolution.padding = (1, 1), (0, 0)
                padding = nn.ZeroPad2d(((kernel_size - 1) // 2, kernel_size // 2) * 2)
                self.stem.insert(list(self.stem).index(convolution), padding)
        self.stages = nn.ModuleList(model.stages[: len(max_depths) if max_depths else None])
        for stage, depth in zip(model.stages, max_depths or (), strict=False):
            stage.blocks = stage.blocks[:depth]
        self.depths = [len(stage.blocks) for stage in model.stages[: len(self.stages)]]
        self.widths: list[int] = [info["num_chs"] for info in model.feature_info[: len(self.stages)]]

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [self.stem(image)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]


class PyramidEncoder(nn.Module):
    """Returns the features of the timm model ``name`` at strides 4, 8 and 16. Later stages are removed."""

    def __init__(self, name: str, *, pretrained: bool) -> None:
        super().__init__()
        arguments = _probe_pyramid(name)
        self.model = create_timm_model(name, pretrained=pretrained, **arguments)
        self.widths: list[int] = self.model.feature_info.channels()

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.model(image)


def _probe_pyramid(name: str) -> dict[str, Any]:
    """Return the arguments of ``timm.create_model`` that give the pyramid. The probe has no weights or pixels."""
    rejection = f"encoder {name} is not supported:"
    with torch.device("meta"):
        full_model = create_timm_model(name, pretrained=False)
        if full_model.pretrained_cfg.get("fixed_input_size"):
            raise InputError(f"{rejection} it takes images of one fixed size, and tiles have many sizes")
        # A getter prunes the stages after the last requested one, which timm's default wrapper does not always do.
        can_prune = hasattr(full_model, "prune_intermediate_layers")
        arguments: dict[str, Any] = {"features_only": True} | ({"feature_cls": "getter"} if can_prune else {})
        feature_info = create_timm_model(name, pretrained=False, **arguments).feature_info
        index_by_stride = {info["reduction"]: index for index, info in enumerate(feature_info.info)}
        if not index_by_stride.keys() >= set(PYRAMID_STRIDES):
            raise InputError(f"{rejection} its features have strides {sorted(index_by_stride)}, not 4, 8 and 16")
        arguments["out_indices"] = tuple(index_by_stride[stride] for stride in PYRAMID_STRIDES)
        model = create_timm_model(name, pretrained=False, **arguments).eval()
        height, width = 48, 80
        try:
            shapes = [tuple(features.shape[1:]) for features in model(torch.empty(1, 3, height, width))]
        except Exception as error:  # timm raises assertion, value and runtime errors for unsupported sizes.
            raise InputError(f"{rejection} a {width} x {height} tile fails: {flatten_error_message(error)}") from error
    strides_and_widths = zip(PYRAMID_STRIDES, model.feature_info.channels(), strict=True)
    expected_shapes = [(channels, height // stride, width // stride) for stride, channels in strides_and_widths]
    if shapes != expected_shapes:
        raise InputError(f"{rejection} expected features of shapes {expected_shapes}, got {shapes}")
    return arguments
