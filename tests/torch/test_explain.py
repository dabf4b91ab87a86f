import numpy as np
import pytest
import timm
import torch
from models import cnn, hugging_face, mlp, texts

import rangead

MODELS = {
    "cnn": cnn,
    "vit": lambda: timm.models.VisionTransformer(img_size=32, patch_size=4, embed_dim=24, depth=2, num_heads=2).eval(),
    "swin": lambda: timm.models.SwinTransformer(
        img_size=32, patch_size=2, window_size=4, embed_dim=8, depths=(2,), num_heads=(1,)
    ).eval(),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_heat_map_points_at_the_patch(name):
    def images(rows):
        return torch.rand(rows, 1, 1, 1) + 1 + 0.05 * torch.randn(rows, 3, 32, 32)

    monitor, image = rangead.fit(MODELS[name](), images(100)), images(1)
    image[:, :, 4:12, 20:28] = 5 * torch.randn(3, 8, 8)
    heat = monitor.explain(image)[0].heatmap
    y, x = np.unravel_index(heat.argmax(), heat.shape)
    assert heat.shape == (32, 32) and 3 <= y <= 12 and 19 <= x <= 28


def test_tokens(method):
    monitor, batch = (rangead.fit(hugging_face("bert"), texts(300, high=5), method=method), texts(1, high=5))
    batch["input_ids"][0, 2], batch["attention_mask"][0, -1] = 44, 0
    tokens = monitor.explain(**batch)[0].tokens
    assert tokens.argmax() == 2 and tokens[-1] == 0


def test_columns_layers_and_neurons(method):
    monitor, row = rangead.fit(mlp(), torch.randn(600, 8), method=method), torch.zeros(1, 8)
    row[0, 5] = 12
    (explanation,) = monitor.explain(row)
    assert explanation.is_anomaly and explanation.score == pytest.approx(monitor(row)[1].score.item(), rel=1e-4)
    assert (explanation.columns[0].column, explanation.columns[0].value) == ("x5", 12)
    assert set(explanation.layers) == set(monitor.layers)
    assert explanation.neurons and not any(n.low <= n.value <= n.high for n in explanation.neurons)
