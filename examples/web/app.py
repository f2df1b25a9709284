"""A photo service: four web workers decode files for one copy of the model. In this folder:

    oakum serve model:load --socket photos.sock --standby 1 --timeout 10 --wait 5 &
    gunicorn app:app
    curl --data-binary @photo.jpg http://127.0.0.1:8000/photos
"""  # fmt: skip

import asyncio
import contextlib
import io
import os

import numpy as np
from fastapi import FastAPI, HTTPException, Request
from PIL import Image
from starlette.requests import ClientDisconnect

import oakum
import oakum.http

MAX_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS replaces it.


def make_app(describe):
    app = FastAPI(title="Photos")
    # A small file can decode to hundreds of megabytes.
    decoders = asyncio.Semaphore(2)

    @app.post("/photos")
    async def photos(request: Request):
        """The body is the photo's file."""
        body = bytearray()
        with contextlib.suppress(ClientDisconnect):  # What has come is then no whole photo.
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BYTES:
                    raise HTTPException(413, f"The file is above {MAX_BYTES >> 20} MiB.")
        async with decoders:
            pixels = await asyncio.to_thread(decode, body)
        return await describe.acall(pixels)

    app.add_exception_handler(oakum.OakumError, oakum.http.handle_error)
    app.mount("/", oakum.http.App(describe))  # Probes and metrics, and the model on bare pixels.
    return app


def decode(body):
    try:
        with Image.open(io.BytesIO(body), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise HTTPException(413, f"The photo is above {MAX_PIXELS // 10**6} megapixels.")
            if min(image.size) < 3:
                raise HTTPException(422, "The photo is under 3 pixels across, so it has no edges.")
            return np.asarray(to_rgb(image))
    except HTTPException:
        raise
    except Exception:  # A decoder may raise nearly anything on a damaged file.
        text = f"The body is not a whole photo ({', '.join(FORMATS)}). Send the file itself, not a form."
        raise HTTPException(400, text) from None


def to_rgb(image):
    if image.mode.startswith("I;16"):  # Pillow would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise HTTPException(422, "The photo has 32 bits a pixel, so white is unknown. Save it with 8 or 16.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


# Nothing is connected yet, so this is safe under --preload. Each web worker connects at its first call.
app = make_app(oakum.connect(os.environ.get("PHOTO_SOCKET", "photos.sock")))
