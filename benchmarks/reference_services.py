"""Application factories for the two reference services that `http_load.py` measures."""

import json
import sqlite3
import threading
import uuid

from fastapi import FastAPI
from pydantic import BaseModel


class QuoteRequest(BaseModel):
    market: str
    covariates: dict[str, float]


def create_empty_app():
    """Return an app that only parses the request: the upper bound on the throughput of a FastAPI route."""
    app = FastAPI()

    @app.post("/quote")
    async def create_quote(request: QuoteRequest) -> dict[str, float]:
        return {"price": 1.0}

    return app


def create_vowpal_wabbit_app():
    """Return an app that prices with Vowpal Wabbit's continuous-action bandit and syncs one commit per quote."""
    from vowpalwabbit import Workspace

    bandit = Workspace("--cats 32 --bandwidth 1 --min_value 10 --max_value 40 --quiet")
    connection = sqlite3.connect("reference.db", check_same_thread=False)
    connection.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE quotes (id PRIMARY KEY, x, price)"
    )
    app, lock = FastAPI(), threading.Lock()

    @app.post("/quote")
    def create_quote(request: QuoteRequest) -> dict[str, float | str]:
        features = " ".join(f"{name}:{value}" for name, value in request.covariates.items())
        quote_id = str(uuid.uuid4())
        with lock, connection:
            price = bandit.predict(f"ca | {features}")[0]
            connection.execute("INSERT INTO quotes VALUES (?, ?, ?)", (quote_id, json.dumps(request.covariates), price))
        return {"quote_id": quote_id, "price": price}

    return app
