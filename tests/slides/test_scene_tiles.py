import pytest

from slidebench import Tiling
from slidebench.slides.tiles import Decoding, GridTiles
from test_slide_pixels import A, B, series, write_ome


@pytest.mark.parametrize("px", [64, 90, 200])
@pytest.mark.parametrize("at", [None, (192, 7.5)], ids=["side by side", "touching"])
def test_each_scene_is_tiled_as_it_would_be_alone(px, at):
    tiles = GridTiles(
        write_ome(series(A, at=(0, 0)), series(B, at=at)), 0.5, Tiling(px=px, mpp=0.5)
    )
    expected = [
        image[y : y + px, x : x + px].tobytes()
        for image in (A, B)
        for y in range(0, image.shape[0] - px + 1, px)
        for x in range(0, image.shape[1] - px + 1, px)
    ]
    assert [tiles.read(i, Decoding.DIRECT).tobytes() for i in range(tiles.count)] == expected
