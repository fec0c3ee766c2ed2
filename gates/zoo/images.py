"""Two images, in the layouts that models take. Their sizes differ where a layout allows it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.sizes import IMAGE, PATCH


@dataclass(frozen=True)
class Images:
    inputs: dict[str, Any]
    ratio: float = 1.0  # of the second image's area to the first's


def _first(value: Any) -> int:
    return value[0] if isinstance(value, list | tuple) else value


def layouts(config: Any, accepted: set[str]) -> Iterator[Images]:
    """Those that suit the names in `accepted`, the likeliest first."""
    vision = getattr(config, "vision_config", None) or config
    size, patch = _first(getattr(vision, "image_size", None) or IMAGE), _first(getattr(vision, "patch_size", PATCH))
    frames = getattr(vision, "temporal_patch_size", None) or getattr(vision, "patch_temporal", 1)
    pictures, sizes = torch.randn(2, 3, size, size), torch.full((2, 2), size)
    area = 3 * patch * patch

    if "image_grid_thw" in accepted:
        grid: dict[str, Tensor] = {"image_grid_thw": torch.tensor([[1, 4, 4], [1, 4, 6]])}
        if "image_merge_sizes" in accepted:
            grid["image_merge_sizes"] = torch.tensor([2, 2])
        for shape in [(frames * area,), (area,), (3, patch, patch), (patch, patch, 3), (frames, patch, patch, 3)]:
            yield Images(grid | {"pixel_values": torch.randn(40, *shape)}, 1.5)
        # Where each line of an image ends in a token, the counts are not in proportion to the areas.
        yield Images({"image_grid_thw": torch.tensor(2 * [[1, 4, 4]]), "pixel_values": torch.randn(32, frames * area)})
    elif "image_token_pooling" in accepted:
        pooling = {
            "image_token_pooling": torch.arange(16).view(4, 4).repeat(2, 1),
            "image_num_crops": torch.ones(2).long(),
        }
        grids = torch.tensor(2 * [[2, 2, 0, 0]])
        yield Images(pooling | {"pixel_values": torch.randn(2, 16, area), "image_grids": grids})
    elif "image_position_ids" in accepted:
        places = torch.cartesian_prod(torch.arange(4), torch.arange(6)).flip(1).repeat(2, 1, 1)
        places[0] = torch.cat([torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1), torch.full((8, 2), -1)])
        area = 3 * getattr(vision, "model_patch_size", patch) ** 2
        yield Images({"pixel_values": torch.rand(2, 24, area), "image_position_ids": places}, 1.5)
    elif "spatial_shapes" in accepted:
        seen = (torch.arange(24) < torch.tensor([[16], [24]])).int()
        shapes = {"spatial_shapes": torch.tensor([[4, 4], [4, 6]]), "pixel_attention_mask": seen}
        yield Images(shapes | {"pixel_values": torch.randn(2, 24, area)}, 1.5)
    elif "target_sizes" in accepted:
        strip = torch.randn(1, 3, patch, 2 * 64 * patch)
        yield Images({"pixel_values": strip, "target_sizes": torch.full((2, 2), 8, dtype=torch.int32)})
    elif "aspect_ratio_ids" in accepted:
        tiles = torch.randn(2, 1, vision.max_num_tiles, 3, size, size)
        seen = (torch.arange(vision.max_num_tiles) < torch.tensor([[[1]], [[2]]])).long()
        yield Images({"pixel_values": tiles, "aspect_ratio_ids": torch.tensor([[1], [2]]), "aspect_ratio_mask": seen})
    elif "flattened_patches" in accepted:
        places = 1 + torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(2, 1, 1)
        patches = torch.randn(2, 16, vision.patch_embed_hidden_size)
        yield Images({"flattened_patches": torch.cat([places, patches], -1)})
    elif "image_patches" in accepted:
        yield Images({"image_patches": torch.randn(2, 4, area)})
    elif "pixel_values_images" in accepted:
        yield Images({"pixel_values_images": pictures})
    elif "high_res_pixel_values" in accepted:
        large = config.high_res_vision_config.image_size
        yield Images({"pixel_values": pictures, "high_res_pixel_values": torch.randn(2, 3, large, large)})
    elif "pixel_values" in accepted:
        extras = {"image_sizes": sizes} if "image_sizes" in accepted else {}
        if hasattr(config, "image_grid_pinpoints") and extras:  # the whole image, and its one tile
            yield Images(extras | {"pixel_values": torch.randn(2, 2, 3, size, size)})
        yield Images({"pixel_values": pictures})
        yield Images(extras | {"pixel_values": pictures})
        yield Images({"pixel_values": pictures[:, None]})
        yield Images({"pixel_values": pictures[:, None], "pixel_attention_mask": torch.ones(2, 1, dtype=torch.bool)})
