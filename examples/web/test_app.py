"""The app's own test, which needs no GPU and no server: python -m pytest test_app.py"""

import io
from unittest import mock

import app
import model
import numpy as np
from fastapi.testclient import TestClient
from PIL import Image

import oakum
import oakum.testing


def test_a_photo_reaches_the_model_and_a_full_card_is_a_503():
    file = io.BytesIO()
    Image.new("RGB", (8, 6), "blue").save(file, "PNG")
    all_pink = np.full((32, 32, 32), list(model.COLOURS).index("pink"))
    with (
        oakum.testing.inline(),
        mock.patch("model.build_table", return_value=all_pink),
        oakum.Service(model.load, devices=["cpu"]) as describe,
        TestClient(app.make_app(describe)) as browser,
    ):
        assert browser.post("/photos", content=file.getvalue()).json()["colours"] == {"pink": 1}
        assert browser.post("/photos", content=b"no photo").status_code == 400
        with mock.patch("model.notable", side_effect=oakum.OutOfMemory("The card is full.")):
            assert browser.post("/photos", content=file.getvalue()).status_code == 503
