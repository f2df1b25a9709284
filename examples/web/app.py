"""A photo service: four web workers over one copy of the model. In this folder:

    oakum serve model:load --socket photos.sock --standby 1 --timeout 10 --wait 5 &
    gunicorn app:app
    curl --data-binary @photo.jpg http://127.0.0.1:8000/photos
"""  # fmt: skip

import asyncio
import io
import logging
import os

import numpy as np
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from PIL import Image
from starlette.requests import ClientDisconnect

import oakum

MAX_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS replaces it.

# The first match counts. The errors' own text quotes the worker's stderr, so it goes only to the log.
STATUSES = (
    (oakum.TooLarge, 413, "The photo is too large for the model."),
    (oakum.Busy | oakum.OutOfMemory, 503, "The model is busy. Try again shortly."),
    (oakum.Unavailable, 503, "The model is not running. Try again shortly."),
    (oakum.DeadlineExceeded, 504, "The model took too long over this photo."),
    (oakum.OakumError, 500, "The model crashed on this photo."),
)

# Nothing is connected yet, so this is safe under --preload. Each web worker connects at its first call.
describe = oakum.connect(os.environ.get("PHOTO_SOCKET", "photos.sock"))
app = FastAPI(title="Photos")
# A small file can decode to hundreds of megabytes. The probes also need a thread of the same pool.
decoders = asyncio.Semaphore(2)


@app.post("/photos")
async def photos(request: Request):
    """The body is the photo's file."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"The file is above {MAX_BYTES >> 20} MiB.")
    async with decoders:
        pixels = await run_in_threadpool(decode, body)
    return await describe.acall(pixels)


@app.get("/ready")
def ready():
    """Whether to send this instance traffic."""
    health = describe.health()
    return JSONResponse({"state": health.state}, 200 if health.ok else 503)


@app.get("/live")
def live():
    """Whether to leave this instance running: a model that is only loading needs no restart."""
    state = describe.health().state
    return JSONResponse({"state": state}, 503 if state in ("failed", "closed") else 200)


@app.exception_handler(oakum.OakumError)
async def explain(request, error):
    status, text = next((status, text) for kind, status, text in STATUSES if isinstance(error, kind))
    logging.getLogger("photos").warning("%d: %s", status, error)
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"error": type(error).__name__, "detail": text}, status, headers)


@app.exception_handler(ClientDisconnect)
async def shrug(request, error):
    return JSONResponse({"detail": "The upload was cut short."}, 400)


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
