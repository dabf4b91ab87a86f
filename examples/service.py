"""A guarded model behind FastAPI, with Prometheus metrics.

    uvicorn service:app --app-dir examples

Needs the prometheus extra, fastapi and uvicorn.
"""

from typing import Annotated

import torch
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import BaseModel, Field

import rangead
from rangead.integrations.prometheus import Collector

# Yours would be a trained model, and rangead.load("guard.safetensors", model).
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3)).eval()
monitor = rangead.fit(model, torch.randn(2000, 4))

collector, registry = Collector(monitor, rangead.DriftAlarm(monitor)), CollectorRegistry()
registry.register(collector)
app = FastAPI()


class Request(BaseModel):
    rows: Annotated[list[tuple[float, float, float, float]], Field(min_length=1, max_length=1000)]


@app.post("/predict")
def predict(request: Request) -> dict[str, list]:
    with torch.no_grad():
        logits, report = monitor(torch.tensor(request.rows))
    collector.observe(report)
    return {"class": logits.argmax(dim=1).tolist(), "is_anomaly": report.is_anomaly.tolist()}


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
