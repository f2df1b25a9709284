"""The log of ``oakum serve`` and its fronts."""

import logging


def start(level: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s%(of_request)s", level=level)
    logging.getLogger().handlers[0].addFilter(_name_the_request)


def _name_the_request(record: logging.LogRecord) -> bool:
    request_id = getattr(record, "request_id", None)
    record.of_request = f" (request {request_id})" if request_id else ""
    return True
